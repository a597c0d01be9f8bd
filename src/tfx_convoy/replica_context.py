"""What a user's code may ask about the other workers. Importing it loads nothing."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

TensorT = TypeVar("TensorT")

gatherer: contextvars.ContextVar[Callable[[Any], Any] | None] = contextvars.ContextVar(
    "gatherer", default=None
)
"""Set while a layer runs on only a part of the batch."""
rank = 0
"""Set in each worker."""


def is_chief() -> bool:
    """True on one worker of a run, and outside a run."""
    return rank == 0


def all_gather(x: TensorT) -> TensorT:
    """The global batch's rows of `x`, in order and differentiable.

    Wherever `x` has them all already, as on one device or outside a run, it is `x` itself.
    """
    gather = gatherer.get()
    return gather(x) if gather else x
