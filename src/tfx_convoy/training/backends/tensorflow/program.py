"""What the two programs on TensorFlow have in common."""

from collections.abc import Callable, Sequence
from typing import Any

from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.loop import Feeds, StepLoop
from tfx_convoy.training.step.program import Reporter, StepProgram, StepsResult


class DeviceProgram(StepProgram):
    _devices: Devices
    _loop: StepLoop

    def _take_loop(
        self, kept: KeptLoop, reporter: Reporter, feeds: Feeds, trace: Callable[[], StepLoop]
    ) -> None:
        """`feeds` are those of a worker with one lane."""
        reporter.enter("waiting")
        loops = kept.load()
        reporter.enter("building")
        self._loop = StepLoop(loops, feeds, self._devices) if loops else trace()
        if not loops:
            kept.keep(self._loop.loops)
        self.feeds = self._loop.feeds

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        return self._loop(iterators, step, pause_at, stop=stop)

    def push_state(self) -> None:
        self._devices.mirrors.refresh()
