"""The leading node's agent owns the run directory, and decides on restarts.

With `min_workers`, an attempt names the nodes that take part, and its workers get the job as if it
had only those. The exclusive claim of a term elects the leader, so no other consensus is needed.
"""

import contextlib
import functools
import time
from collections.abc import Callable

from tfx_convoy.agent.network.peers import Peers
from tfx_convoy.agent.node import Node
from tfx_convoy.agent.publisher import Publisher
from tfx_convoy.agent.recorder import StatusRecorder
from tfx_convoy.agent.restarts import RestartLoop
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.agent.watchdog import Clock
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, StoppedError
from tfx_convoy.run import ledger, rundir
from tfx_convoy.run.admission import admit
from tfx_convoy.run.events import Failure
from tfx_convoy.run.status import WARNING, Status
from tfx_convoy.storage import outlasting


def _folders_for_programs(job: JobSpec) -> list[str]:
    """Return those in which the run has other code write, under names of that code's choosing."""
    if job.run_fn:
        return [rundir.WORK, rundir.TENSORBOARD, rundir.BESIDE_MODEL, rundir.MODEL]
    return [rundir.TENSORBOARD, rundir.MODEL] if job.recipe else []


def lead(
    job: JobSpec,
    stop: StopRequest,
    report: Callable[[Status], None],
    node: Node,
    peers: Peers,
    launch_name: str | None = None,
    on_admitted: Callable[[], None] = lambda: None,
    clock: Clock = time.monotonic,
) -> Status:
    """Run the job, and return its final status. `report` must not block.

    `clock` times the watchdog's limits.
    """

    def tell(notice: str) -> None:
        report(Status(total_steps=job.steps, notices=[notice]))

    admission = functools.partial(admit, job, tell, stop.raise_if_made, launch_name)
    try:
        run, status = outlasting(admission) if launch_name else admission()
    except ConvoyError as error:
        state = "stopped" if isinstance(error, StoppedError) else "failed"
        return Status(total_steps=job.steps, state=state, failure=Failure.of(error))
    if run is None:
        return status
    assert run.term
    node.standby_log = rundir.log_file(run.term, "standby")
    event_log = f"{node.local_folder}/{rundir.LOGS}/term-{run.term}-events.jsonl"
    recorder = StatusRecorder(job, status, event_log)
    if run.is_local and not run.is_on_disk:
        recorder.notice(
            f"{WARNING}The run directory is in a mounted bucket, whose caches can hide one "
            "node's files from another, and let two commands own it. Name it by its URL, "
            "gs:// or s3://."
        )
    # The ledger closes last, when the summaries have been uploaded.
    with (
        contextlib.ExitStack() as stack,
        Publisher(run, recorder, node.local_folder, report) as publisher,
    ):
        try:
            stack.enter_context(ledger.recording(run, _folders_for_programs(job)))
            on_admitted()
            RestartLoop(job, run, recorder, publisher, stop, node, peers, clock).run()
        except ConvoyError as error:
            recorder.end_with(error)
    return recorder.status
