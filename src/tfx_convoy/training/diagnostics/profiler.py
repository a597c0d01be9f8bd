"""A TensorFlow Profiler trace of a range of steps."""

import sys
from collections.abc import Callable

from tfx_convoy.config.options import StepRange

Tracer = tuple[Callable[[str], object], Callable[[], object]]
"""Starts a trace into a folder, and stops it."""


class Profiler:
    def __init__(
        self, folder: str, steps: StepRange | None, notice: Callable[[str], None], tracer: Tracer
    ) -> None:
        self._start, self._stop = tracer
        self._folder = folder
        self._first, self._last = steps or (0, 0)
        self._notice = notice
        self._began_at: int | None = None

    def before(self, step: int) -> int:
        """Call with the steps done. Returns the step at which the next call must pause."""
        if step >= self._last:
            return sys.maxsize
        if step + 1 < self._first:
            return self._first - 1
        if self._began_at is None:
            self._began_at = step + 1
            self._start(self._folder)
        return self._last

    def after(self, step: int) -> None:
        if step >= self._last:
            self.stop(step)

    def stop(self, step: int) -> None:
        if self._began_at:
            self._stop()
            self._notice(f"Steps {self._began_at} to {step} are profiled, among the summaries.")
            self._began_at = None
