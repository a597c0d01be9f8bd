"""What the two programs on TensorFlow have in common."""

from collections.abc import Sequence
from typing import Any

from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.loop import StepLoop
from tfx_convoy.training.step.program import StepProgram, StepsResult


class DeviceProgram(StepProgram):
    _devices: Devices
    _loop: StepLoop

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        return self._loop(iterators, step, pause_at, stop=stop)

    def push_state(self) -> None:
        self._devices.mirrors.refresh()
