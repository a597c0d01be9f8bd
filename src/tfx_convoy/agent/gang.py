"""The worker processes of one attempt. They start together and end together."""

import contextlib
import os
import random
import select
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tfx_convoy.agent.standby import Standby
from tfx_convoy.core.events import Assignment, Channel, Command, Event, Phase, PhaseChanged

_PORTS = range(15000, 30000)  # below the ephemeral range, where a client could take one first
_SEND_SECONDS = 5.0
_LEAVE_SECONDS = 10.0
_STACK_SECONDS = 0.3


def free_addresses(count: int) -> list[str]:
    addresses: list[str] = []
    for port in random.sample(_PORTS, len(_PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            addresses.append(f"127.0.0.1:{port}")
        if len(addresses) == count:
            break
    return addresses


@dataclass
class Worker:
    rank: int
    pid: int
    channel: Channel
    log: Path
    phase: Phase = "starting"
    connected: bool = True
    exit_code: int | None = None

    def reap(self, *, wait: bool = False) -> int | None:
        if self.exit_code is None:
            flags = os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG)
            if os.waitid(os.P_PID, self.pid, flags):
                # Until it is reaped the pid cannot be reused, so its group is safe to signal.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self.exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.exit_code

    def signal(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)


class Gang:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.has_trained = False

    def add(self, standby: Standby, assignment: Assignment, log: Path) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(_SEND_SECONDS)
        with theirs:
            pid = standby.fork(theirs, log)
        self.workers.append(Worker(assignment.rank, pid, Channel(ours), log))
        self.workers[-1].channel.send(assignment)

    def receive(self, timeout: float) -> Iterator[tuple[int, Event]]:
        """Yield (rank, event) for all that has arrived, waiting up to `timeout` for the first."""
        while True:
            connected = {w.channel.connection: w for w in self.workers if w.connected}
            readable, _, _ = select.select(list(connected), [], [], timeout)
            if not readable:
                return
            timeout = 0
            for connection in readable:
                worker = connected[connection]
                received = worker.channel.receive()
                worker.connected = received is not None
                for event in received or ():
                    if isinstance(event, PhaseChanged):
                        worker.phase = event.phase
                        self.has_trained |= event.phase == "training"
                    yield worker.rank, event

    def tell(self, command: Command) -> None:
        for worker in self.workers:
            worker.channel.send(command)

    def log_stacks(self, ranks: list[int]) -> None:
        """Also kills the other ranks, so that a thawed worker cannot carry on training."""
        for worker in self.workers:
            if worker.rank in ranks:
                worker.signal(signal.SIGUSR1)
                worker.signal(signal.SIGCONT)  # a stopped process handles no signal
        for worker in self.workers:
            if worker.rank not in ranks:
                worker.signal(signal.SIGKILL)
        time.sleep(_STACK_SECONDS)

    def dismiss(self) -> None:
        """Let all exit by themselves. One that left earlier would break its peers' collectives."""
        self.tell(Command(kind="leave"))
        deadline = time.monotonic() + _LEAVE_SECONDS
        while time.monotonic() < deadline and None in [w.reap() for w in self.workers]:
            time.sleep(0.01)

    def kill(self) -> None:
        for worker in self.workers:
            worker.signal(signal.SIGKILL)
        for worker in self.workers:
            worker.reap(wait=True)

    def close(self) -> None:
        self.kill()
        for worker in self.workers:
            worker.channel.connection.close()
