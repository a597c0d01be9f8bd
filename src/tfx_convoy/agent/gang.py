"""The workers of one attempt. They start together and end together."""

import select
import signal
import time
from collections.abc import Iterable, Iterator

from tfx_convoy.agent.workers import Worker
from tfx_convoy.run.events import Command, Event, PhaseChanged

_LEAVE_SECONDS = 10.0
_STACK_SECONDS = 0.3


class Gang:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.has_trained = False

    def add(self, workers: Iterable[Worker]) -> None:
        """One by one, so that those before a failed start are still ended."""
        for worker in workers:
            self.workers.append(worker)

    def wait(self, timeout: float) -> None:
        """Until a worker may have news."""
        connections = {worker.connection() for worker in self.workers}
        select.select(list(filter(None, connections)), [], [], timeout)

    def receive(self) -> Iterator[tuple[int, Event]]:
        """Yield (rank, event) for all that has arrived."""
        for worker in self.workers:
            for event in worker.receive():
                if isinstance(event, PhaseChanged):
                    worker.phase = event.phase
                    self.has_trained |= event.phase == "training"
                yield worker.rank, event

    def tell(self, command: Command) -> None:
        for worker in self.workers:
            worker.send(command)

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
            worker.bury()
