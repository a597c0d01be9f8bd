"""Replaces an attribute for as long as something is traced."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of a module's function, or a class's method, go to `wrapper(original, ...)`."""
    original, is_own = getattr(owner, name), name in vars(owner)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
