"""Has XLA fuse an optimizer's update, which otherwise passes over each weight a dozen times."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training.model.survey import is_known_to_compile
from tfx_convoy.training.patching import wrapping

_FEW_NUMBERS = 50_000  # below this, the call into XLA costs more than it saves


def fused() -> contextlib.AbstractContextManager[None]:
    """Only where all that it would compile is Keras's own, and so is known to compile."""

    def apply(
        own: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
    ) -> Any:
        weights = trainable_variables
        if weights is None or not _is_worth_fusing(optimizer, grads, weights):
            return own(optimizer, grads, weights)

        def update(gradients: list[Any]) -> None:
            own(optimizer, gradients, weights)

        return tf.function(update, jit_compile=True, autograph=False)(list(grads))

    return wrapping(keras.Optimizer, "apply", apply)


def _is_worth_fusing(optimizer: Any, gradients: Any, weights: Any) -> bool:
    return bool(
        is_known_to_compile(optimizer, weights)
        and optimizer.built
        and all(isinstance(each, tf.Tensor) for each in gradients)
        and sum(weight.shape.num_elements() for weight in weights) >= _FEW_NUMBERS
    )
