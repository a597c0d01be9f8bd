"""A worker's connection to its agent: reports and heartbeats out, commands and signals in."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tfx_convoy.config.placement import Placement
from tfx_convoy.run import events
from tfx_convoy.system import threads
from tfx_convoy.system.linux import STOP_SIGNALS

_OURS = os.path.dirname(os.path.dirname(__file__))


def _in_background(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=f"convoy {target.__name__}", daemon=True).start()


def _frames_of_threads() -> dict[int, FrameType]:
    """Before Python 3.11.9, a garbage collection inside this call can lock the interpreter."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()


class AgentClient:
    def __init__(
        self, channel: events.Channel[events.Event], user_files: set[str], early: list[events.Event]
    ) -> None:
        self.send = channel.send
        self.stop_requested = threading.Event()
        self._may_leave = threading.Event()
        self.count_exchanges: Callable[[], int] = lambda: 0
        self.is_reading = False
        """Whether the worker waits for a program's data."""
        self._batches = self._input_nanoseconds = 0
        self.placement: Placement | None = None
        self._channel = channel
        self._user_files = user_files
        self.phase: events.Phase = "starting"
        self._obey(early)
        _in_background(self._listen)
        _in_background(self._beat)

    def catch_stop_signals(self) -> None:
        """Call after joining the cluster, which installs a SIGTERM handler of TensorFlow's.

        A Python handler would wait for the main thread, so a pipe wakes another one.
        """
        reader, writer = os.pipe()
        os.set_blocking(writer, False)

        def handle_by(handler: Any, pipe: int) -> None:
            signal.set_wakeup_fd(pipe)
            for number in STOP_SIGNALS:
                signal.signal(number, handler)

        def await_signal() -> None:
            while os.read(reader, 1)[0] not in STOP_SIGNALS:
                pass
            self.send(events.Preempted())
            self.stop_requested.set()

        handle_by(lambda *_: None, writer)
        # A process pool of the user's ends its members with SIGTERM, which is no preemption.
        os.register_at_fork(after_in_child=lambda: handle_by(signal.SIG_DFL, -1))
        _in_background(await_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def enter(self, phase: events.Phase) -> None:
        """Evaluation enters its phase for each batch, which is its sign of progress."""
        self._batches += phase == "evaluating"
        if phase != self.phase:
            if phase == "compiling":  # The watchdog counts the first step's exchanges from here.
                self.send(self._heartbeat())
            self.phase = phase
            self.send(events.PhaseChanged(phase=phase))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self.is_reading = True
        try:
            yield
        finally:
            self.is_reading = False

    def count_input(self) -> None:
        """For each element that a generator yields, of which one batch may need a million."""
        self._batches += 1

    def placed(self, placement: Placement) -> None:
        self.placement = placement
        self.send(events.Placed(placement=placement))

    def finish(self) -> None:
        """Returns once all have finished: one that left earlier would break its peers' sums."""
        self.enter("done")
        self._may_leave.wait()

    def notice(self, text: str) -> None:
        self.send(events.Notice(text=text))

    def _obey(self, commands: list[events.Event]) -> None:
        for command in commands:
            (self.stop_requested if command.kind == "stop" else self._may_leave).set()

    def _listen(self) -> None:
        while self._channel.is_open:
            self._obey(self._channel.receive())

    def _beat(self) -> None:
        while True:
            self.send(self._heartbeat())
            time.sleep(events.HEARTBEAT_SECONDS)

    def _heartbeat(self) -> events.Heartbeat:
        watched = []
        in_user_code = in_exchange = False
        for thread, top in _frames_of_threads().items():
            stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(top)]
            # A step runs on the main thread and TensorFlow's; one that Python started may idle.
            files = {file for file, _ in stack}
            theirs = stack[-1][0] != threading.__file__ and not files.isdisjoint(self._user_files)
            # A program's own lines are always on the stack, below the calls that it makes to us.
            inner = (
                file for file, _ in stack if file in self._user_files or file.startswith(_OURS)
            )
            in_user_code |= theirs and next(inner) in self._user_files
            if theirs or thread == threading.main_thread().ident:
                watched += stack
                in_exchange |= any(file.startswith(f"{_OURS}/collectives/") for file in files)
        before = self._input_nanoseconds
        self._input_nanoseconds = threads.input_nanoseconds() if self.is_reading else 0
        return events.Heartbeat(
            is_input_busy=self._input_nanoseconds not in (0, before),
            exchanges=self.count_exchanges(),
            batches=self._batches,
            stacks=hash(tuple(watched)),
            in_user_code=in_user_code,
            in_exchange=in_exchange,
        )
