"""Spells out Keras 2's fused BatchNorm, so that an all-reduce can come between its parts."""

import functools
import math
from typing import Any

import tensorflow as tf

from tfx_convoy.training import graphs


def lowered(op: Any) -> Any:
    """Return a graph that does what the op does, or None."""
    if not (
        op.type.startswith("FusedBatchNorm")
        and op.type.endswith("V3")
        and op.get_attr("is_training")
    ):
        return None
    if op.inputs[0].shape.rank is None:
        return None
    factor = op.get_attr("exponential_avg_factor") if op.type == "FusedBatchNormV3" else None
    specs = tuple(tf.TensorSpec(each.shape, each.dtype) for each in op.inputs)
    channels = op.get_attr("data_format").index(b"C")
    return _traced(specs, channels, op.get_attr("epsilon"), factor).graph


@functools.cache
def _traced(
    specs: tuple[tf.TensorSpec, ...], channels: int, epsilon: float, factor: float | None
) -> Any:
    rank = specs[0].shape.rank
    axes = [axis for axis in range(rank) if axis != channels]

    def spread(vector: Any) -> Any:
        return tf.reshape(vector, [-1, *[1] * (rank - channels - 1)])

    def count(images: Any) -> Any:
        return tf.cast(math.prod(tf.shape(images)[axis] for axis in axes), tf.float32)

    def forward(images: Any, scale: Any, offset: Any, *moving: Any) -> Any:
        x = tf.cast(images, tf.float32)
        mean = tf.reduce_mean(x, axes)
        centered = x - spread(mean)
        variance = tf.reduce_mean(tf.square(centered), axes)
        y = centered * spread(scale * tf.math.rsqrt(variance + epsilon)) + spread(offset)
        running = [mean, variance * count(x) / tf.maximum(count(x) - 1, 1)]
        if factor is not None and factor != 1:
            running = [
                (1 - factor) * old + factor * new for old, new in zip(moving, running, strict=True)
            ]
        return tf.cast(y, images.dtype), *running, mean, variance, tf.zeros([])

    def backward(given: Any, images: Any, scale: Any, mean: Any, variance: Any, _: Any) -> Any:
        dy, centered = tf.cast(given, tf.float32), tf.cast(images, tf.float32) - spread(mean)
        total, weighted = tf.reduce_sum(dy, axes), tf.reduce_sum(dy * centered, axes)
        inverse = tf.math.rsqrt(variance + epsilon)
        dx = dy - spread(total / count(dy)) - centered * spread(weighted / count(dy) * inverse**2)
        dx = tf.cast(dx * spread(scale * inverse), images.dtype)
        return dx, weighted * inverse, total, tf.zeros(0), tf.zeros(0)

    return graphs.trace(backward if factor is None else forward, *specs)
