"""Puts a table's gradient together from the replicas', with just the entries that one device has.

Keras's optimizers square and clip a sparse gradient entry by entry. So where one lookup serves the
whole batch, as for positions, the replicas' parts of an entry have to be added before that.
"""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from tfx_convoy.training.split.rows import Rows
from tfx_convoy.training.step.tables import summed_rows

Lookup = Literal["by row", "shared", "distinct", "mixed"]
"""Each row has its own entries; or all rows share them; or each id in the batch has one."""

_PASSING_ON = {"Cast", "Identity", "ReadVariableOp", "Reshape"}
_LOOKING_UP = {"GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"}


def kind_of(whole: Any, parts: list[Any]) -> Lookup | None:
    """From a weight's gradient on some rows, and on parts of them. None if it is dense."""
    if not all(isinstance(each, tf.IndexedSlices) for each in [whole, *parts]):
        return None
    ids, *of_parts = (each.indices.numpy() for each in [whole, *parts])
    ordered, joined = np.sort(ids), np.sort(np.concatenate(of_parts))
    if np.array_equal(ordered, joined):
        return "by row"
    if all(np.array_equal(ids, each) for each in of_parts):
        # The few rows may just happen to have the same distinct ids, which `settled` sorts out.
        return "shared"
    return "distinct" if np.array_equal(ordered, np.unique(joined)) else "mixed"


def lookups_of(handle: Any) -> Iterable[Any]:
    """The ops that may look up rows of the variable with this placeholder."""
    for op in handle.consumers():
        if op.type in _PASSING_ON:
            yield from lookups_of(op.outputs[0])
        elif op.type in _LOOKING_UP or "Call" in op.type or "While" in op.type or "If" in op.type:
            yield op


def settled(kind: Lookup, lookups: list[Any]) -> Lookup:
    """The graph shows a `tf.unique`, which a few rows without a repeated id cannot."""
    is_distinct = {op.type in _LOOKING_UP and _comes_from_unique(op.inputs[1]) for op in lookups}
    if True not in is_distinct:
        return kind
    return "distinct" if len(lookups) == 1 else "mixed"


def _comes_from_unique(tensor: Any) -> bool:
    while tensor.op.type in _PASSING_ON:
        tensor = tensor.op.inputs[0]
    return bool(tensor.op.type.startswith("Unique") and tensor.value_index == 0)


def joined(gradient: tf.IndexedSlices, kind: Lookup, rows: Rows) -> tf.IndexedSlices:
    if kind == "shared":
        return tf.IndexedSlices(
            *rows.sum([gradient.values]), gradient.indices, gradient.dense_shape
        )
    gathered = rows.gather_slices(gradient)
    return summed_rows(gathered) if kind == "distinct" else gathered
