"""Copies a base model's weights, matched by their Keras paths, into a new model."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy import storage
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError, listed
from tfx_convoy.run import rundir
from tfx_convoy.storage import Store
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model.survey import inner_optimizers
from tfx_convoy.training.model.vocabularies import plan_moves


def warm_start(
    model: keras.Model,
    job: JobSpec,
    transform_output: Any = None,
    vocabulary_rows: Mapping[str, str] | None = None,
) -> str:
    """Return a report of what was loaded and what was not."""
    assert job.base_model
    base = Store(job.base_model.url)
    if not base.exists(rundir.SAVED_MODEL):
        raise InputError(f"the base model {base.root} has no saved_model.pb; give a SavedModel")
    moves = plan_moves(model, base, transform_output, vocabulary_rows or {})

    with storage.local_copy(base.url("variables")) as copy:
        reader = tf.train.load_checkpoint(f"{copy}/variables")
        named_keys = keras_internals.saved_variable_keys(reader)
        keys = dict(
            zip(_numbered(name for name, _ in named_keys), (k for _, k in named_keys), strict=True)
        )
        loaded, fresh = 0, []
        for name, weight in zip(
            _numbered(w.path for w in model.weights), model.weights, strict=True
        ):
            value: Any = reader.get_tensor(keys.pop(name)) if name in keys else None
            if value is not None and id(weight) in moves:
                value = moves[id(weight)].apply(value, np.asarray(weight))
            if value is None:
                fresh.append(f"{name} (not in the base)")
            elif np.shape(value) != tuple(weight.shape):
                fresh.append(f"{name} (shape {list(np.shape(value))}, now {list(weight.shape)})")
            else:
                weight.assign(value)
                loaded += 1

    _follow_weights(model)
    unused = [name for name in keys if "seed_generator_state" not in name]
    report = f"{loaded} of {len(model.weights)} weights from {base.root}."
    report += f" Rows moved for: {listed(list(map(str, moves.values())))}." if moves else ""
    report += f" Not loaded: {listed(fresh)}." if fresh else ""
    report += f" Left over in the base: {listed(unused)}." if unused else ""
    if not loaded:
        raise InputError(f"the warm start loaded {report} Give the layers the base model's names.")
    return f"Warm start: loaded {report}"


def _follow_weights(model: keras.Model) -> None:
    """An optimizer whose slots begin as copies of the weights would pull them back to the old."""
    for optimizer in (
        inner_optimizers(model.optimizer) if model.compiled and model.optimizer else ()
    ):
        slots = (each for each in optimizer.variables if each.shape)
        if any(keras.ops.max(slot) != keras.ops.min(slot) for slot in slots):
            fresh = type(optimizer).from_config(optimizer.get_config())
            fresh.build(keras_internals.variables_known_to(optimizer))
            for slot, value in zip(optimizer.variables, fresh.variables, strict=True):
                slot.assign(value)


def _numbered(names: Iterable[str]) -> list[str]:
    """Keras allows two weights to have one path; those are paired in order."""
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return numbered
