"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument

Command = Callable[..., Any]
RunDir = Annotated[str, Argument(metavar="DIR", help="The run directory.")]


def first_from(make: Command) -> Callable[[Command], Command]:
    """Give a command the flags of `make`, whose result becomes its first argument."""
    flags = inspect.signature(make).parameters

    def decorate(command: Command) -> Command:
        first, *rest = inspect.signature(command).parameters.values()

        @functools.wraps(command)
        def with_flags(**given: Any) -> Any:
            made = make(**{name: given.pop(name) for name in flags})
            return command(**given, **{first.name: made})

        whole = [*rest, *flags.values()]
        with_flags.__signature__ = inspect.Signature(whole)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in whole}
        return with_flags

    return decorate
