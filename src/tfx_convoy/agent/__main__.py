"""The agent's process: reads a job spec from its input, and prints a line of JSON per status."""

import os
import signal
import sys
import tempfile

from tfx_convoy.agent.admission import admit
from tfx_convoy.agent.ledger import Ledger
from tfx_convoy.agent.publisher import LatestOnly, Publisher
from tfx_convoy.agent.restarts import RestartLoop, StopRequest
from tfx_convoy.core import linux, rundir
from tfx_convoy.core.errors import ConvoyError, StoppedError
from tfx_convoy.core.events import Failure
from tfx_convoy.core.spec import JobSpec
from tfx_convoy.core.status import Status


def _print_status(status: Status) -> None:
    print(status.model_dump_json(), flush=True)


def _run(job: JobSpec, stop: StopRequest, supervisor: LatestOnly[Status]) -> None:
    def tell(notice: str) -> None:
        supervisor.offer(Status(total_steps=job.steps, notices=[notice]))

    run, status = admit(job, tell, stop.raise_if_made)
    if run is None:
        supervisor.offer(status)
        return
    with tempfile.TemporaryDirectory(prefix="tfx-convoy-") as scratch:
        local_folder = run.root if run.is_local else scratch
        ledger = Ledger(job, status, f"{local_folder}/{rundir.LOGS}/term-{run.term}-events.jsonl")
        with Publisher(run, ledger, local_folder, supervisor) as publisher:
            loop = RestartLoop(job, run, ledger, publisher, stop, local_folder, scratch)
            try:
                loop.run()
            except ConvoyError as error:
                ledger.end_with(error)
            finally:
                loop.close()


def main() -> None:
    linux.die_with_parent(int(sys.argv[1]))
    linux.adopt_orphans()
    stop = StopRequest()
    for number in linux.STOP_SIGNALS:
        signal.signal(number, lambda *_: stop.make("asked to stop"))
    job = JobSpec.from_bytes(sys.stdin.buffer.read(), "the job spec")
    supervisor = LatestOnly(_print_status)
    try:
        _run(job, stop, supervisor)
    except ConvoyError as error:
        refusal = Status(total_steps=job.steps, state="failed", failure=Failure.of(error))
        if isinstance(error, StoppedError):
            refusal.state = "stopped"
        supervisor.offer(refusal)
    supervisor.close()
    os._exit(0)  # a store's client may have threads that never end


if __name__ == "__main__":
    main()
