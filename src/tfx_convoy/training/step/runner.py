"""What running a step gives, and to whom it is reported."""

from typing import NamedTuple, Protocol

from tfx_convoy.run.events import Phase


class Reporter(Protocol):
    def enter(self, phase: Phase) -> None:
        """Say what the worker does now, by which the watchdog judges how long it may take."""

    def notice(self, text: str) -> None:
        """Tell the user."""


class StepsResult(NamedTuple):
    """The outcome of one call, the same on every replica."""

    step: int
    mean_loss: float
    finite: bool
    stop: bool
    input_seconds: float
    """These two are this worker's own."""
    exchange_seconds: float
    has_compiled: bool = False
    """Whether the call was a graph's first, whose time says nothing about the next."""
    must_keep: bool = False
    """Whether the state is to be kept now, whatever the keeper has planned."""
    rows: int | None = None
    """The size of a batch, where the job does not say it."""
