"""Makes what a program exports by itself fit for TF Serving, also on a CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.patching import wrapping


@contextlib.contextmanager
def servable_exports() -> Iterator[None]:
    """Signatures are traced before any save, so every trace outside Keras's loops counts."""
    depth = 0

    def loop(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            return own(*args, **kwargs)
        finally:
            depth -= 1

    with contextlib.ExitStack() as patches:
        for name in ("fit", "evaluate", "predict"):
            patches.enter_context(wrapping(keras.Model, name, loop))
        if not keras_internals.is_on_jax():  # Its exports are JAX's own work.
            is_export = lambda: not depth and tf.inside_function()  # noqa: E731
            patches.enter_context(keras_internals.without_gpu_kernels(is_export))
            patches.enter_context(keras_internals.saving_for_sessions())
        yield
