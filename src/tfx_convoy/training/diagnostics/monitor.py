"""What the chief tells of a run as it goes: progress, summaries and a profile."""

import math
import time
from collections.abc import Callable

from tfx_convoy.config.options import Diagnostics
from tfx_convoy.errors import InputError
from tfx_convoy.run.events import Evaluated, Measured, Progress
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries

_SUMMARY_SECONDS = 1.0


class Monitor:
    def __init__(
        self,
        summaries: Summaries,
        profiler: Profiler,
        send: Callable[[Progress | Measured | Evaluated], None],
        last_step: int | None,
    ) -> None:
        self.profiler = profiler
        self._summaries = summaries
        self._send = send
        self.last_step = last_step
        self._last_summary = -math.inf
        self.restart_clock()

    def restart_clock(self) -> None:
        """Call after a pause that should not count against the speed."""
        self._last_report = time.monotonic()

    def trained(
        self,
        step: int,
        steps: int,
        loss: float,
        rate: Callable[[int], float | None],
        batch_size: float | None = None,
    ) -> None:
        now = time.monotonic()
        seconds, self._last_report = now - self._last_report, now
        self._send(
            Progress(
                step=step,
                loss=loss if math.isfinite(loss) else None,
                steps=steps,
                seconds=seconds,
                batch_size=batch_size,
                last_step=self.last_step,
            )
        )
        if now - self._last_summary > _SUMMARY_SECONDS or step == self.last_step:
            self._last_summary = now
            self._summaries.write("train", step, {"loss": loss, "learning_rate": rate(step)})

    def measured(self, step: int, metrics: Metrics) -> None:
        """The training metrics of the epoch so far. The loss has a finer curve of its own."""
        self._send(Measured(step=step, metrics=metrics))
        if others := {name: value for name, value in metrics.items() if name != "loss"}:
            self._summaries.write("train", step, others)

    def evaluated(self, step: int, metrics: Metrics) -> None:
        self._send(Evaluated(step=step, metrics=metrics))
        self._summaries.write("validation", step, metrics)


def check_ranges(
    diagnostics: Diagnostics, step: int, last_step: int, notice: Callable[[str], None]
) -> None:
    for name, steps in diagnostics:
        if steps and steps[0] > last_step:
            raise InputError(f"{name} starts at {steps[0]}, after the last step, {last_step}")
        if steps and steps[1] <= step:
            notice(f"{name} has no effect any more: the run is past step {steps[1]}.")
