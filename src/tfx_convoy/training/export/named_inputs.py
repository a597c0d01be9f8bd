"""The inputs of the signature that takes a tensor for each feature, so that plain JSON works."""

import keyword
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.run import rundir
from tfx_convoy.run.training_record import NAMED_SIGNATURE, NO_VALUE
from tfx_convoy.storage import Store

_ARGUMENT_NAME = re.compile(r"(?!self$|feature__)[a-z][a-z0-9_]*")


class NamedInputs:
    def __init__(self, spec: FeatureSpec, unused: FeatureSpec) -> None:
        """The `unused` are taken, and passed over."""
        self._spec = spec | {key: item for key, item in unused.items() if _fits(item)}
        self.misfits = [key for key, item in spec.items() if not _fits(item)]
        self._defaults = {
            key: row
            for key, item in self._spec.items()
            if _fits(item) and (row := _default_row(item, is_used=key in spec)) is not None
        }
        # TensorFlow takes only names that a Python argument could have, and none with a capital.
        self._stand_ins = {
            key: f"feature__{place}"
            for place, key in enumerate(self._spec)
            if not _ARGUMENT_NAME.fullmatch(key) or keyword.iskeyword(key)
        }
        self._is_exported = False

    def tensor_specs(self) -> list[tf.TensorSpec]:
        self._is_exported = True
        return [
            tf.TensorSpec(_shape(item), item.dtype, self._stand_ins.get(key, key))
            for key, item in self._spec.items()
        ]

    def parse(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """What parsing tf.Examples with these values would give."""
        rows = tf.reduce_max([tf.shape(tensor)[0] for tensor in tensors])
        features = {}
        for (key, item), tensor in zip(self._spec.items(), tensors, strict=True):
            if key in self._defaults:  # which has one row, however many the request has
                whole = tf.broadcast_to(tensor, tf.concat([[rows], tf.shape(tensor)[1:]], 0))
                tensor = tf.ensure_shape(whole, _shape(item))
            features[key] = _parsed(item, tensor)
        return features

    def finish(self, saved: Store) -> None:
        """Give the written signature its features' own names, and its defaults."""
        if not (self._is_exported and (self._stand_ins or self._defaults)):
            return
        model = saved_model_pb2.SavedModel.FromString(saved.read(rundir.SAVED_MODEL))
        signature = model.meta_graphs[0].signature_def[NAMED_SIGNATURE]
        for key, stand_in in self._stand_ins.items():
            signature.inputs[key].CopyFrom(signature.inputs[stand_in])
            del signature.inputs[stand_in]
        for key, row in self._defaults.items():
            signature.defaults[key].CopyFrom(tf.make_tensor_proto(row, self._spec[key].dtype))
        saved.write(rundir.SAVED_MODEL, model.SerializeToString(deterministic=True))


def _fits(item: Any) -> bool:
    if isinstance(item, tf.io.RaggedFeature):
        return not item.partitions
    return not isinstance(item, tf.io.SparseFeature)


def _shape(item: Any) -> list[int | None] | None:
    """A feature with one value is a plain number or text in a request, not a list of one."""
    if isinstance(item, tf.io.FixedLenSequenceFeature):
        return [None, None, *item.shape]
    if isinstance(item, tf.io.FixedLenFeature):
        return [None, *([] if math.prod(item.shape) == 1 else item.shape)]
    # A schema does not tell a list from a column with gaps, so either form is taken.
    return None


def _default_row(item: Any, *, is_used: bool) -> Any:
    """None for a feature that a request must have."""
    kind, shape = item.dtype.as_numpy_dtype, _shape(item)
    if shape is None:
        return np.full([1], NO_VALUE[item.dtype.name], kind)
    if isinstance(item, tf.io.FixedLenSequenceFeature):
        return np.empty([1, 0, *item.shape], kind) if item.allow_missing or not is_used else None
    if (value := item.default_value) is None:
        if is_used:
            return None
        value = np.full(item.shape, b"" if item.dtype == tf.string else 0, kind)
    return np.reshape(np.array(value, kind), [1, *shape[1:]])


def _parsed(item: Any, tensor: Any) -> Any:
    if isinstance(item, tf.io.FixedLenFeature):
        return tf.reshape(tensor, [-1, *item.shape])
    if isinstance(item, tf.io.FixedLenSequenceFeature):
        return tensor
    axes = 2 if feature_lists.is_list(item) else 1
    shape = tf.concat([tf.shape(tensor), [1]], 0)
    sizes = [*(shape[axis] for axis in range(axes)), tf.reduce_prod(shape[axes:])]
    padded = tf.reshape(tensor, sizes)
    none = NO_VALUE[item.dtype.name]
    is_there = ~tf.math.is_nan(padded) if item.dtype.is_floating else tf.not_equal(padded, none)
    values = tf.ragged.boolean_mask(padded, is_there)
    if axes == 2:  # steps after the last that has a value are padding too
        filled = tf.cast(tf.reduce_any(is_there, 2), tf.int32)
        values = tf.ragged.boolean_mask(values, tf.cumsum(filled, 1, reverse=True) > 0)
    if isinstance(item, tf.io.RaggedFeature):
        return values.with_row_splits_dtype(item.row_splits_dtype)
    return values.to_sparse()
