"""Keras training on several workers that survives faults bit for bit, in TFX or alone."""

from typing import TYPE_CHECKING, Any

from tfx_convoy.replica_context import all_gather, is_chief

if TYPE_CHECKING:
    from tfx_convoy.api import train

__all__ = ["all_gather", "is_chief", "train"]


def __getattr__(name: str) -> Any:
    """A model that imports the other names is spared what `train` needs."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tfx_convoy.api import train

    return train
