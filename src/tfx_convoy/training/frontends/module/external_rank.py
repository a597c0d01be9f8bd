"""A rank other than 0 under the user's own mpirun or srun.

Rank 0 runs the supervisor and the agent as usual. The others have neither: each is a bare worker,
which learns its assignment through MPI.
"""

import contextlib
import importlib
import os
import socket
import tempfile
import threading
import traceback

from tfx_convoy.errors import ConvoyError, RelaunchError
from tfx_convoy.run import events, rundir
from tfx_convoy.system import imports, mpi_launch
from tfx_convoy.system.scratch import scratch_folder
from tfx_convoy.training.collectives import mpi
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.process.agent_client import AgentClient


def _import_quietly(terminal: int) -> None:
    """There is no log yet, and the user would get TensorFlow's greetings once for each rank."""
    with open(os.devnull, "wb") as nowhere, imports.uncollected():
        os.dup2(nowhere.fileno(), 2)
        try:
            importlib.import_module("tfx_convoy.training.frontends.module.worker")
        finally:
            os.dup2(terminal, 2)


def _work() -> None:
    world = mpi.World()
    mpi_rank = mpi_launch.external_rank()
    assert mpi_rank
    world.check_size(mpi_rank.size)
    if text := broadcast_bytes(world, b""):  # there is none if rank 0 has refused the job
        _train(events.Assignment.model_validate_json(text), world)
    world.leave()
    world.exit()


def _train(given: events.Assignment, world: mpi.World) -> None:
    from tfx_convoy.training.frontends.module import worker
    from tfx_convoy.training.process import failures

    with contextlib.suppress(OSError):  # on an object store, the folder is rank 0's alone
        log = rundir.rank_log(given.local_folder, given.term, world.rank)
        with open(log, "ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
    ours, unheard = socket.socketpair()
    threading.Thread(target=_discard, args=[unheard], daemon=True).start()
    agent = AgentClient(events.Channel(ours, events.event_parser()), given.job.module.paths, [])
    with scratch_folder() as (scratch, _):
        tempfile.tempdir = scratch
        assignment = given.model_copy(update={"rank": world.rank, "scratch_folder": scratch})
        try:
            worker.train(assignment, agent, world)
        except Exception as error:
            traceback.print_exc()
            failure = failures.describe(error, assignment, agent.placement)
            if given.job.cluster and failure.restartable:
                raise RelaunchError(failure.message) from error
            raise failure.as_error() from error


def _discard(connection: socket.socket) -> None:
    while connection.recv(1 << 16):
        pass


if __name__ == "__main__":
    terminal = os.dup(2)
    _import_quietly(terminal)
    try:
        _work()
    except ConvoyError as error:
        os.write(terminal, f"tfx-convoy: error: {error}\n".encode())
        os._exit(error.exit_code)  # without leaving MPI, which makes the launcher end every rank
