"""Works out the small integer tensors of a trace, such as shapes and axes, as far as possible.

They always describe the whole batch. A rule converts one if it hands it to an op on a part.
"""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import function_internals
from tfx_convoy.training.step.partition.placements import Split
from tfx_convoy.training.step.partition.plan import Value

UNKNOWN, SOME_BATCHES = -(2**31), -(2**31) + 1
"""These stand for entries that only a run can tell. The second is a multiple of the batch size."""
SMALL = 64

# For each op that only moves entries about, the inputs that say where to.
_MOVING = {"Cast": [], "Pack": [], "Unpack": [], "Squeeze": [], "ConcatV2": [-1], "Fill": [0]}
_MOVING |= {"Reshape": [1], "ExpandDims": [1], "Transpose": [1], "GatherV2": [1, 2]}
_MOVING |= {"Slice": [1, 2], "StridedSlice": [1, 2, 3], "DynamicStitch": [0, 1]}
_BY_ENTRY = {"AddV2", "Sub", "Mul", "Maximum", "Minimum", "FloorDiv", "FloorMod"}


def is_open(known: NDArray[Any]) -> NDArray[np.bool_]:
    """Tell for each entry whether it is left to the run."""
    return np.asarray((known == UNKNOWN) | (known == SOME_BATCHES))


def dimensions(value: Value) -> NDArray[Any]:
    axis = value.placement.axis if isinstance(value.placement, Split) else None
    fill = (SOME_BATCHES if n == axis else UNKNOWN for n in range(value.rank))
    pairs = zip(value.dims, fill, strict=True)
    return np.array([other if size is None else size for size, other in pairs], np.int64)


def product(factors: NDArray[Any], batch_size: int) -> NDArray[Any]:
    if not is_open(factors).any():
        return np.asarray(factors.prod())
    has_batch = (factors == SOME_BATCHES) | ((factors > 0) & (factors % batch_size == 0))
    return np.asarray(SOME_BATCHES if has_batch.any() else UNKNOWN)


def fold(op: Any, inputs: list[Value], batch_size: int) -> list[NDArray[Any]] | None:
    """Return what is known of a pure op's outputs."""
    kinds = [each.dtype for each in (*inputs, *op.outputs)]
    if not inputs or not all(kind in (tf.int32, tf.int64, tf.bool) for kind in kinds):
        return None
    if any((each.shape.num_elements() or 0) > SMALL for each in op.outputs):
        return None
    given = [entries for each in inputs if (entries := _entries(each)) is not None]
    if len(given) < len(inputs):
        return None
    is_partly = [is_open(each).any() for each in given]
    if not any(is_partly) or (
        op.type in _MOVING
        and tf.bool not in kinds
        and not any(is_partly[n] for n in _MOVING[op.type])
    ):
        return _evaluated(op, given)
    if op.type == "Prod" and given[0].ndim == 1 and given[1].size == 1 and not is_partly[1]:
        return [product(given[0], batch_size).reshape([1] if op.get_attr("keep_dims") else [])]
    if op.type == "Mul" and not (given[0].ndim or given[1].ndim):
        return [product(np.stack(given), batch_size)]
    if op.type == "ConcatOffset" and not is_partly[0]:
        is_joined = np.arange(len(given[1])) == given[0] % len(given[1])
        return [np.where(is_joined, UNKNOWN, 0)] * len(op.outputs)
    if op.type in _BY_ENTRY:
        results = _evaluated(op, [np.where(is_open(each), 1, each) for each in given])
        return results and [np.where(is_open(given[0]) | is_open(given[1]), UNKNOWN, results[0])]
    return None


def _entries(value: Value) -> NDArray[Any] | None:
    if value.known is not None or value.dtype == tf.bool or value.shape is None:
        return value.known
    shape = tf.TensorShape(value.shape)
    is_small = shape.is_fully_defined() and shape.num_elements() <= SMALL
    return np.full(shape.as_list(), UNKNOWN) if is_small else None


def _evaluated(op: Any, given: list[NDArray[Any]]) -> list[NDArray[Any]] | None:
    try:
        results = function_internals.evaluate(op, given)
    except tf.errors.OpError:  # It may stand in a branch that is never taken.
        return None
    return results if all(each.size <= SMALL for each in results) else None
