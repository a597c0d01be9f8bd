"""The workers of one attempt start together and end together."""

import select
import signal
import time
from collections.abc import Iterable, Iterator

from tfx_convoy.agent.workers import Worker
from tfx_convoy.run.events import Command, Event, PhaseChanged
from tfx_convoy.system.linux import DUMP_AND_DIE

_LEAVE_SECONDS = 10.0
_STACK_SECONDS = 5.0


def _await_exits(workers: list[Worker], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and None in [worker.reap() for worker in workers]:
        time.sleep(0.01)


class Gang:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self.has_trained = False

    def add(self, workers: Iterable[Worker]) -> None:
        """Add them one by one, so that those before a failed start are still ended."""
        for worker in workers:
            self.workers.append(worker)

    def wait(self, timeout: float) -> None:
        """Wait until a worker may have news."""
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
        """Those ranks end once their stacks are written, so no kill can cut a dump short."""
        hung = [worker for worker in self.workers if worker.rank in ranks]
        for worker in hung:
            worker.signal(DUMP_AND_DIE)
            worker.signal(signal.SIGCONT)  # A stopped process handles no signal.
        _await_exits(hung, _STACK_SECONDS)

    def dismiss(self) -> None:
        """Let all exit by themselves. One that left earlier would break its peers' collectives."""
        self.tell(Command(kind="leave"))
        _await_exits(self.workers, _LEAVE_SECONDS)

    def kill(self) -> None:
        for worker in self.workers:
            worker.signal(signal.SIGKILL)
        for worker in self.workers:
            worker.bury()
