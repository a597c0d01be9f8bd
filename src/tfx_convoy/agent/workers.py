"""Lets an agent signal and watch one worker process, here or on another node."""

import abc
import contextlib
import os
import signal
import socket
from pathlib import Path

from tfx_convoy.agent.network.messages import Relayed, Signal
from tfx_convoy.agent.network.peers import Peer
from tfx_convoy.agent.standby import Standby
from tfx_convoy.run.events import Assignment, Channel, Event, Phase, event_parser
from tfx_convoy.system.linux import ProcessStat, process_stat

_SEND_SECONDS = 5.0


class Worker(abc.ABC):
    def __init__(self, rank: int, pid: int, host: str) -> None:
        self.rank = rank
        self.pid = pid
        self.host = host
        self.phase: Phase = "starting"
        self.exit_code: int | None = None

    @abc.abstractmethod
    def connection(self) -> socket.socket | None:
        """Return what becomes readable with news, or None once there can be no more."""

    @abc.abstractmethod
    def receive(self) -> list[Event]:
        """Return what has arrived, and never wait."""

    @abc.abstractmethod
    def send(self, event: Event) -> None: ...

    @abc.abstractmethod
    def signal(self, number: int) -> None: ...

    @abc.abstractmethod
    def stat(self) -> ProcessStat | None: ...

    @abc.abstractmethod
    def reap(self) -> int | None:
        """Return the exit code, once it has ended. All that it said before can then be received."""

    @abc.abstractmethod
    def bury(self) -> None:
        """Clear up after SIGKILL."""


class LocalWorker(Worker):
    def __init__(self, standby: Standby, assignment: Assignment, log: Path) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_SECONDS)
        with theirs:
            super().__init__(assignment.rank, standby.fork(theirs, log), socket.gethostname())
        self._channel = Channel(ours, event_parser())
        self._channel.send(assignment)

    def connection(self) -> socket.socket | None:
        return self._channel.connection if self._channel.is_open else None

    def receive(self) -> list[Event]:
        return self._channel.drain()

    def send(self, event: Event) -> None:
        self._channel.send(event)

    def signal(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)

    def stat(self) -> ProcessStat | None:
        return process_stat(self.pid)

    def reap(self) -> int | None:
        self._wait(os.WNOHANG)
        return self.exit_code

    def bury(self) -> None:
        self._wait(0)

    def _wait(self, flags: int) -> None:
        if self.exit_code is None and os.waitid(
            os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | flags
        ):
            # Until it is reaped the pid cannot be reused, so its group is safe to signal.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class RemoteWorker(Worker):
    """Its pid is 0 until its node has reported."""

    def __init__(self, rank: int, peer: Peer) -> None:
        super().__init__(rank, 0, peer.host)
        self._peer = peer

    def connection(self) -> socket.socket | None:
        return self._peer.channel.connection if self._peer.channel.is_open else None

    def receive(self) -> list[Event]:
        self._peer.listen()
        return self._peer.events.pop(self.rank, [])

    def send(self, event: Event) -> None:
        self._peer.channel.send(Relayed(rank=self.rank, event=event))

    def signal(self, number: int) -> None:
        self._peer.channel.send(Signal(rank=self.rank, number=number))

    def stat(self) -> ProcessStat | None:
        vital = self._peer.vitals.get(self.rank)
        return vital.stat if vital else None

    def reap(self) -> int | None:
        self._peer.listen()
        if self.exit_code is None and (vital := self._peer.vitals.get(self.rank)):
            self.pid, self.exit_code = vital.pid, vital.exit_code
        return self.exit_code

    def bury(self) -> None:
        """Its node may be out of reach, and starts no new worker before the old ones are gone."""
        if self.reap() is None:
            self.exit_code = -signal.SIGKILL
