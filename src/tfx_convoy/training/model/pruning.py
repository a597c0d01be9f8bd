"""Finds the features that a function depends on, so that nobody has to supply the others."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.training import graphs


class Pruned:
    """A function of parsed features, which gets blanks for those that it makes nothing of."""

    def __init__(self, function: Callable[[dict[str, Any]], Any], spec: FeatureSpec) -> None:
        self._function = function
        records = tf.TensorSpec([None], tf.string)
        try:
            parse = graphs.trace(lambda some: feature_lists.parse(some, spec), records)
            types = tf.nest.map_structure(tf.type_spec_from_value, parse.structured_outputs)
            used = graphs.inputs_used(graphs.trace(function, types)) or set(spec)
        except Exception:  # it may need a known number of rows. Any real error will come again.
            types, used = {}, set(spec)
        self.spec = {key: item for key, item in spec.items() if key in used}
        self._keys, self._types = list(spec), types

    def __call__(self, features: dict[str, Any]) -> Any:
        used = {key: features[key] for key in self.spec}
        filled = with_blanks(used, self._types)
        return self._function({key: filled[key] for key in self._keys})


def with_blanks(features: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
    """With a zero or an empty text in each row, for each of `types` that is not there."""
    if not (absent := [key for key in types if key not in features]):
        return features
    first = next(iter(features.values()))
    rows = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]
    return features | {key: _blank(types[key], tf.cast(rows, tf.int64)) for key in absent}


def _blank(spec: Any, rows: Any) -> Any:
    values = tf.zeros([rows, *(size or 1 for size in spec.shape[1:])], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(
            values, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
        )
    if isinstance(spec, tf.SparseTensorSpec):
        first_places = tf.pad(tf.range(rows)[:, None], [[0, 0], [0, spec.shape.rank - 1]])
        return tf.SparseTensor(
            first_places, tf.zeros([rows], spec.dtype), tf.shape(values, tf.int64)
        )
    return values
