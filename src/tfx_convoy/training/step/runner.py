"""What a task needs from whatever runs its steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.events import Phase
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.step.state import RunState

BatchHook = Callable[[int, Callable[[], dict[str, Any]] | None], None]
"""Called with a test batch's number: before it with None, and after it with a way to its logs."""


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


def rows_to_evaluate(job: JobSpec, data: PackedSplit) -> int:
    return min(data.records, (job.eval_steps or data.records) * job.training.global_batch_size)


class StepRunner(Protocol):
    """One worker's traced step. All workers must make the same calls, the building included."""

    state: RunState
    """All that a step changes."""
    feeds: list[Feed]

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        """Train from `step` to the earliest `pause_at` of any worker; one step if any stops.

        There is an iterator for each feed.
        """

    def evaluate(self, data: PackedSplit, step: int, hook: BatchHook | None = None) -> Metrics: ...

    def try_evaluation(self, data: PackedSplit) -> None:
        """Raise now what `evaluate` would raise later, as far as tracing can tell."""
        return

    def seed_for(self, step: int) -> None:
        """Set the random generators for what runs outside a step."""
        return

    def explain_divergence(self) -> None:
        """After a NaN, tell the user of any cause that is peculiar to this runner."""
        return

    def push_state(self) -> None:
        """Call after a change to `state` that no step made, if the devices have copies of it."""
        return
