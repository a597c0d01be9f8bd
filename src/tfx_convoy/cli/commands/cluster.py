"""`tfx-convoy join` adds a node to a cluster job, and `cancel` stops one."""

import os
import socket
import sys
from typing import Annotated

from typer import Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.groups import RunDir
from tfx_convoy.errors import InputError, UnsharedError
from tfx_convoy.run.launch import read_launch
from tfx_convoy.run.node_identity import NodeIdentity, own_node
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import FINAL_STATES, newest_status, no_run_in, read_status
from tfx_convoy.system import mpi_launch


def join(
    run_dir: RunDir,
    *,
    launch: Annotated[
        int | None, Option(min=1, help="Which submission. Default: the newest.")
    ] = None,
    node: Annotated[
        int | None, Option(help="This node's number. Default: from TF_CONFIG, srun or mpirun.")
    ] = None,
    host: Annotated[
        str | None, Option(help="The name by which the others reach this node.")
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Only make sure that the job is in sight.")
    ] = False,
) -> None:
    """Be one node of a run that train has submitted. Launchers run this for you."""
    from tfx_convoy.agent.joining import is_over, take_part
    from tfx_convoy.cli.commands.external_rank import train_as_rank
    from tfx_convoy.launchers.secret_env import fetch_secrets

    found = storage.outlasting(lambda: read_launch(storage.absolute(run_dir), launch))
    if found is None or found.job.run_dir != storage.absolute(run_dir):
        raise UnsharedError(
            f"{socket.gethostname()} sees no job that was submitted to {run_dir}; every node must "
            "have the run directory at the path that train was given"
        )
    if check:
        return
    if storage.outlasting(lambda: is_over(found)):
        print("This job is over.")
        return
    job, mpi_rank = found.job, mpi_launch.external_rank()
    assert job.cluster
    os.environ.update(fetch_secrets(job.cluster.secret_env))
    workers = job.distribution.workers
    if job.has_external_ranks and mpi_rank:
        own_node(workers, None, None)
        train_as_rank(job, mpi_rank.rank, lambda: take_part(found, NodeIdentity(0, [])))
    elif job.distribution.strategy == "mpi" and job.cluster.nodes(workers) > 1:
        raise InputError(f"strategy mpi joins nodes through MPI; start {workers} ranks with mpirun")
    else:
        is_on_tpu = job.distribution.strategy == "tpu"
        take_part(found, own_node(job.agents, node, host, is_on_tpu=is_on_tpu))
    if not job.has_external_ranks:
        sys.stdout.flush()
        os._exit(0)  # A store's client may have threads that never end.


def cancel(
    run_dir: RunDir,
    *,
    now: Annotated[bool, Option("--now", help="Do not wait for a last save.")] = False,
) -> None:
    """Make a run on a cluster save and stop. Its train command resumes it."""
    from tfx_convoy.launchers.cluster import live_job

    run = RunDirectory(run_dir)
    job = live_job(run.root)
    if job is None:
        status = newest_status(run)
        if status and not status.launch and read_status(run).state not in FINAL_STATES:
            owner = f"process {status.owner.pid} on {status.owner.host}"
            raise InputError(f"this run is not on a cluster; press Ctrl-C there, or end {owner}")
        if status is None and read_launch(run.root) is None:
            raise no_run_in(run)
        print("No job of this run is on a cluster.")
        return
    job.kill() if now else job.stop()
    *_, last = job.follow()
    saved = run.checkpoints()
    print(f"{job} has {last.state}." + (f" Step {saved[-1].step} is saved." if saved else ""))
