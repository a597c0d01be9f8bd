"""What the training loop needs from a front end."""

from typing import Any, Protocol

from tfx_convoy.training.diagnostics.monitor import Monitor
from tfx_convoy.training.loop.hooks import Hooks
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.step.runner import StepsResult


class Task(Protocol):
    """A model module's run, or one call of `fit`. Every worker gets the same calls and answers."""

    hooks: Hooks
    saver: Saver | None
    monitor: Monitor | None
    """Only the chief has one."""

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int:
        """Return the number of the next batch within its epoch."""

    def begin_epoch(self, step: int) -> bool:
        """Go on to the next epoch, and tell whether there is one."""

    def has_ended_epoch(self, step: int) -> bool: ...

    def run(self, step: int, pause_at: int, *, stop: bool) -> StepsResult:
        """Train in one call, until `pause_at` or the epoch's end at the latest."""

    def logs(self) -> dict[str, Any]:
        """Return what a hook gets after a batch."""

    def end_epoch(self, step: int) -> dict[str, Any]:
        """Evaluate if that is due, and return what a hook gets after the epoch."""

    def is_last(self, step: int) -> bool:
        """Tell whether the step is known to be the last, so that a stop would gain nothing."""
        return False

    def must_save(self, step: int) -> bool:
        return False

    def remembered(self) -> Encoded:
        """Return what a checkpoint must hold beside the variables."""

    def note_save(self, step: int) -> None:
        return

    def learning_rate(self, step: int) -> float | None:
        return None
