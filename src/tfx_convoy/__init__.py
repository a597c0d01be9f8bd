"""Keras training on several workers that survives faults bit for bit, in TFX or alone."""

import importlib
from typing import TYPE_CHECKING, Any

from tfx_convoy.replica_context import all_gather, is_chief

if TYPE_CHECKING:
    from tfx_convoy.api import train
    from tfx_convoy.training.step.tables import LazyAdam

__all__ = ["LazyAdam", "all_gather", "is_chief", "train"]

_HOMES = {"LazyAdam": "tfx_convoy.training.step.tables", "train": "tfx_convoy.api"}


def __getattr__(name: str) -> Any:
    """A program is spared what the names need that it does not use."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
