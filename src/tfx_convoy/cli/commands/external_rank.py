"""Runs `tfx-convoy train` as one rank of the user's own mpirun or srun."""

import os
import sys
from collections.abc import Callable

from tfx_convoy.agent.standby import worker_environment
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import Status, newest_status
from tfx_convoy.storage import outlasting


def train_as_rank(job: JobSpec, rank: int, lead: Callable[[], object]) -> None:
    """Rank 0 calls `lead`, which runs the agent."""
    run = RunDirectory(job.run_dir)
    before = outlasting(lambda: newest_status(run)) if job.cluster else newest_status(run)
    is_done = before and before.state == "finished" and run.finished_result(job)
    if rank:
        if not is_done:
            command = [
                sys.executable,
                "-P",
                "-m",
                "tfx_convoy.training.frontends.module.external_rank",
            ]
            os.execve(sys.executable, command, worker_environment(job))
        return
    try:
        lead()
    except ConvoyError:
        if not is_done:
            _dismiss_unless_joined(run, before)
        raise
    if not is_done:
        _dismiss_unless_joined(run, before)


def _dismiss_unless_joined(run: RunDirectory, before: Status | None) -> None:
    """If no worker has joined the other ranks, they would wait for one for ever."""
    after = newest_status(run)
    if after and after.workers and not (before and before.owner == after.owner):
        return
    from tfx_convoy.training.collectives import mpi
    from tfx_convoy.training.collectives.reducer import broadcast_bytes

    world = mpi.World()
    broadcast_bytes(world, b"")
    world.leave()
