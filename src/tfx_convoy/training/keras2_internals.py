"""Every use of a private API of Keras 2 alone. test_keras_internals.py pins each one."""

import contextlib
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfx_convoy.replica_context import all_gather
from tfx_convoy.training.patching import wrapping


def count_step(model: Any) -> None:
    """By which TensorBoard's callback numbers a batch's summaries."""
    model._train_counter.assign_add(1)


def count_the_end_of_data(model: Any, variables: list[tf.Variable]) -> None:
    """Keras 2 finds that end by a step that fails, and its optimizers count that one too."""
    for variable in () if model.jit_compile else variables:
        if variable.name == "iteration:0":
            variable.assign_add(1)


@contextlib.contextmanager
def moments_from(moments: Callable[..., Any], tf_keras: ModuleType) -> Iterator[None]:
    """As `keras_internals.moments_from`. For images, Keras 2 has one op for the whole layer."""

    def replaced(
        own: Any, layer: Any, inputs: Any, axes: list[int], keep_dims: bool, mask: Any = None
    ) -> Any:
        found = moments(layer, lambda: own(layer, inputs, axes, False, mask), inputs, mask, axes)
        return [_spread(each, inputs, axes) for each in found] if keep_dims else found

    def fused(own: Callable[..., Any], inputs: Any, scale: Any, offset: Any, **given: Any) -> Any:
        if not given["is_training"]:
            return own(inputs, scale, offset, **given)
        x = tf.cast(inputs, scale.dtype)
        axes = [n for n in range(x.shape.rank) if n != given["data_format"].index("C")]
        mean, variance = moments(None, lambda: tf.nn.moments(x, axes), x, None, axes)
        parts = (_spread(each, x, axes) for each in (mean, variance, offset, scale))
        outputs = tf.cast(tf.nn.batch_normalization(x, *parts, given["epsilon"]), inputs.dtype)
        rows = all_gather(tf.zeros(x.shape[:1])).shape[0]
        count = tf.cast(rows * math.prod(tf.shape(x)[axis] for axis in axes[1:]), x.dtype)
        variance *= count / tf.maximum(count - 1, 1)  # the op's moving variance is unbiased
        if (rate := given.get("exponential_avg_factor")) is not None:
            mean = (1 - rate) * given["mean"] + rate * mean
            variance = (1 - rate) * given["variance"] + rate * variance
        return outputs, mean, variance

    with (
        wrapping(tf_keras.layers.BatchNormalization, "_moments", replaced),
        wrapping(tf.compat.v1.nn, "fused_batch_norm", fused),
    ):
        yield


def _spread(values: Any, like: Any, axes: list[int]) -> Any:
    sizes = [1 if axis in axes else size for axis, size in enumerate(like.shape)]
    return tf.reshape(values, sizes)
