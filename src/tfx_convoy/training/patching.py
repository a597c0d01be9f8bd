"""Replaces a library's function or method for a while."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    if not hasattr(owner, name):
        raise AttributeError(f"{owner!r} has no {name} to replace; this version is not supported")
    is_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def wrapping(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Calls of a module's function, or a class's method, go to `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # AutoGraph then leaves it alone. do_not_convert would also turn that off for all that it calls.
    vars(wrapped)["autograph_info__"] = None
    return replacing(owner, name, wrapped)
