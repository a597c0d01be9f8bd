"""BatchNorm over each shard's own rows, which lets shards run one after another."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step.partition import markers


def within_shards(batch_size: int) -> AbstractContextManager[None]:
    """The moving statistics are the mean of the shards', each counted by its rows."""

    def call(
        own: Callable[..., Any], layer: Any, inputs: Any, training: Any = None, mask: Any = None
    ) -> Any:
        is_plain = training and layer.trainable and not (layer.synchronized or layer.renorm)
        if not (is_plain and inputs.shape[0] == batch_size):
            return own(layer, inputs, training, mask)
        x = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
        channels = layer.axis % x.shape.rank
        axes = [axis for axis in range(1, x.shape.rank) if axis != channels]
        counted = tf.ones_like(x) * (1 if mask is None else tf.cast(mask, x.dtype)[..., None])

        def total(values: Any) -> Any:
            return markers.sum_within_replica(tf.reduce_sum(values, axes, keepdims=True))

        def spread(weight: Any) -> Any:
            return tf.reshape(tf.cast(weight, x.dtype), [-1, *[1] * (x.shape.rank - channels - 1)])

        count = total(counted)
        mean = tf.math.divide_no_nan(total(x * counted), count)
        variance = tf.math.divide_no_nan(total(tf.square(x - mean) * counted), count)
        for moving, now in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            overall = tf.cast(tf.reduce_mean(now, [0, *axes]), moving.dtype)
            moving.assign(moving * layer.momentum + overall * (1 - layer.momentum))
        offset = spread(layer.beta) if layer.center else None
        scale = spread(layer.gamma) if layer.scale else None
        outputs = tf.nn.batch_normalization(x, mean, variance, offset, scale, layer.epsilon)
        return tf.cast(outputs, layer.compute_dtype)

    return wrapping(keras.layers.BatchNormalization, "call", call)
