"""A worker's line to its agent: reports and heartbeats out, commands and signals in."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from tfx_convoy.core import events
from tfx_convoy.core.linux import STOP_SIGNALS


class Link:
    def __init__(
        self, channel: events.Channel, user_files: set[str], early: list[events.Event]
    ) -> None:
        self.send = channel.send
        self.stop_requested = threading.Event()
        self.may_leave = threading.Event()
        self.count_exchanges: Callable[[], int] = lambda: 0
        self.batches_evaluated = 0
        self._channel = channel
        self._user_files = user_files
        self._phase: events.Phase = "starting"
        self._obey(early)
        for target in (self._listen, self._beat, self._await_signal):
            threading.Thread(target=target, name=f"convoy{target.__name__}", daemon=True).start()

    def enter(self, phase: events.Phase) -> None:
        if phase != self._phase:
            self._phase = phase
            self.send(events.PhaseChanged(phase=phase))

    def notice(self, text: str) -> None:
        self.send(events.Notice(text=text))

    def _obey(self, commands: list[events.Event]) -> None:
        for command in commands:
            (self.stop_requested if command.kind == "stop" else self.may_leave).set()

    def _listen(self) -> None:
        while (commands := self._channel.receive()) is not None:
            self._obey(commands)

    def _await_signal(self) -> None:
        signal.sigwait(STOP_SIGNALS)
        self.send(events.Preempted())
        self.stop_requested.set()

    def _beat(self) -> None:
        while True:
            self.send(self._heartbeat())
            time.sleep(events.HEARTBEAT_SECONDS)

    def _heartbeat(self) -> events.Heartbeat:
        watched = []
        in_user_code = False
        for thread, top in sys._current_frames().items():
            stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(top)]
            theirs = any(file in self._user_files for file, _ in stack)
            in_user_code |= theirs
            if theirs or thread == threading.main_thread().ident:
                watched += stack
        return events.Heartbeat(
            exchanges=self.count_exchanges(),
            batches=self.batches_evaluated,
            stacks=hash(tuple(watched)),
            in_user_code=in_user_code,
        )
