"""What the component hands to its executor, beyond the stock Trainer's parameters."""

from typing import Any, Literal

from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.config.options import Checkpoints, Count, Diagnostics, Distribution, Name, Recovery
from tfx_convoy.documents import Document, Settings


class RunStorage(Settings):
    """Where run directories live. No folder that TFX provides survives a retry."""

    root: Name | None = None
    """By default `runs`, beside the Trainer's outputs in the pipeline root."""
    after_success: Literal["delete", "keep"] = "delete"


class TrainerOptions(Settings, Document):
    recipe: dict[str, Any]
    """Recipe's settings. Whether they are needed is known only once the module is."""
    legacy_keras: bool | None = None
    epochs: Count | None = None
    distribution: Distribution
    checkpoints: Checkpoints
    recovery: Recovery
    run_storage: RunStorage
    diagnostics: Diagnostics = Diagnostics()
    launcher: AnyCluster | None = None
