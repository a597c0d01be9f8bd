"""Lets several commands share a group of flags, which one function declares."""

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

        return with_parameters(with_flags, [*rest, *flags.values()])

    return decorate


def with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Typer makes the flags from these."""
    parameters = sorted(parameters, key=lambda each: each.kind)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command
