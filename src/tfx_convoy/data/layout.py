"""Decides whether the features of a spec can be packed as columns."""

import tensorflow as tf

from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.run.rundir import PackedColumn


def layout_for(spec: FeatureSpec) -> list[PackedColumn] | None:
    """Return None if some feature needs TensorFlow's own parser, as one with partitions does."""
    columns = {}
    for name, item in spec.items():
        is_fixed = type(item) is tf.io.FixedLenFeature
        width = tf.TensorShape(item.shape).num_elements() if is_fixed else None
        is_ragged = type(item) is tf.io.RaggedFeature and not item.partitions
        if not (width or is_ragged or type(item) is tf.io.VarLenFeature):
            return None
        is_required = is_fixed and item.default_value is None
        key = feature_lists.key_of(name, item)
        columns[key] = PackedColumn(
            name=key, value_type=item.dtype.name, width=width, is_required=is_required
        )
    return [columns[key] for key in sorted(columns)] if len(columns) == len(spec) else None
