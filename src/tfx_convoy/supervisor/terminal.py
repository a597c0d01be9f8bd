"""The user's terminal, kept apart from what libraries print."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from rich.console import Console

_terminal: contextvars.ContextVar[IO[str] | None] = contextvars.ContextVar("terminal", default=None)


def console() -> Console:
    """Return one that prints text as it is, since a bracket in a user's file name is not markup."""
    file = _terminal.get() or sys.stdout
    return Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextlib.contextmanager
def noise_diverted() -> Iterator[Callable[[IO[Any]], None]]:
    """Yield a function that sends this process's output, and its children's, to a file.

    `console` still reaches the terminal.
    """

    def divert(*targets: int) -> None:
        for stream, descriptor, target in zip(
            (sys.stdout, sys.stderr), (1, 2), targets, strict=True
        ):
            stream.flush()
            os.dup2(target, descriptor)

    encoding = sys.stdout.encoding
    with open(os.dup(1), "w", encoding=encoding) as terminal, open(os.dup(2), "w") as errors:
        token = _terminal.set(terminal)
        try:
            yield lambda log: divert(log.fileno(), log.fileno())
        finally:
            divert(terminal.fileno(), errors.fileno())
            _terminal.reset(token)
