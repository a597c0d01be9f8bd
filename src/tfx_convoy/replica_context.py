"""What a user's code may ask about the other workers. Importing it loads nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

TensorT = TypeVar("TensorT")

gather: Callable[[Any], Any] | None = None
"""It is set while a step is traced on only one replica's rows."""
rank = 0
"""Set in each worker."""


def is_chief() -> bool:
    """Return True on one worker of a run, and outside a run."""
    return rank == 0


def all_gather(x: TensorT) -> TensorT:
    """Return the global batch's rows of `x`, in order and differentiable.

    Wherever `x` has them all already, as on one device or outside a run, it is `x` itself.
    """
    return gather(x) if gather else x
