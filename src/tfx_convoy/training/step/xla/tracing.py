"""Has a step traced in a form that XLA can compile and partition."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals, keras_internals
from tfx_convoy.training.patching import replacing, wrapping
from tfx_convoy.training.step.tables import unique_rows

UPDATE = "convoy_update"
"""An optimizer's ops are in this name scope. The rows that they name may lie past a table's end."""


@contextlib.contextmanager
def for_xla(model: Any) -> Iterator[None]:
    """Enter it inside the trace. Loops then get the bounds that XLA needs for their gradients."""

    def update(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(UPDATE), replacing(tf.compat.v2, "unique", unique_rows):
            return own(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(function_internals.xla_context())
        for kind, name in keras_internals.update_methods(keras_internals.library_of(model)):
            stack.enter_context(wrapping(kind, name, update))
        yield
