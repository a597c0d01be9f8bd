"""Draws the noise that TensorFlow's CPU kernels would. XLA makes other numbers of the same bits."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
_LEAST_RADIUS = 1e-7


def drawer_for(op: Any) -> Callable[..., Any] | None:
    """Return a function of the op's inputs that stands for it, if it is such a draw."""
    draw = {"StatelessRandomUniformV2": _uniform, "StatelessRandomNormalV2": _normal}.get(op.type)
    if not draw or (dtype := op.outputs[0].dtype) not in _MANTISSA_BITS:
        return None

    def run(shape: Any, key: Any, counter: Any, algorithm: Any) -> Any:
        count = tf.reduce_prod(shape)
        words = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[count + -count % 4], key=key, counter=counter, alg=algorithm, dtype=tf.uint32
        )
        return tf.reshape(tf.cast(draw(words, dtype), dtype)[:count], shape)

    return run


def _uniform(words: Any, dtype: tf.DType) -> Any:
    steps = 1 << _MANTISSA_BITS[dtype]
    return tf.cast(tf.bitwise.bitwise_and(words, tf.cast(steps - 1, tf.uint32)), tf.float32) / steps


def _normal(words: Any, _: tf.DType) -> Any:
    """This is the Box-Muller transform, which makes two numbers of two."""
    first, second = tf.unstack(tf.reshape(_uniform(words, tf.float32), [-1, 2]), 2, axis=1)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, _LEAST_RADIUS)))
    angle = 2 * math.pi * second
    return tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])
