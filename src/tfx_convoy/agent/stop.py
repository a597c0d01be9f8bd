"""Records a request to save and stop, which may come at any moment."""

import signal
from typing import Self

from tfx_convoy.errors import StoppedError
from tfx_convoy.system import linux


class StopRequest:
    """Set from a signal handler or another thread, and acted on by the agent's loop."""

    def __init__(self) -> None:
        self.cause: str | None = None

    @classmethod
    def on_signals(cls, cause: str) -> Self:
        stop = cls()
        for number in linux.STOP_SIGNALS:
            signal.signal(number, lambda *_: stop.make(cause))
        return stop

    def make(self, cause: str) -> None:
        self.cause = self.cause or cause

    def raise_if_made(self) -> None:
        if self.cause:
            raise StoppedError(self.cause)
