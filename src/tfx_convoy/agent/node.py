"""Manages one node's standby, its folders, and the workers that it forks."""

import contextlib
import os
import random
import shutil
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from tfx_convoy import storage
from tfx_convoy.agent.network.exposure import opens_unguarded_ports
from tfx_convoy.agent.network.messages import Attempt
from tfx_convoy.agent.standby import Standby
from tfx_convoy.agent.workers import LocalWorker
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.system import linux
from tfx_convoy.system.scratch import Scratch, scratch_folder

# They lie below the ephemeral range, where a client could take one first.
_PORTS = range(15000, 30000)


def free_ports(count: int, share: int = 0, shares: int = 1) -> list[int]:
    """Agents that may be on one machine pick from different shares of the ports."""
    candidates, ports = _PORTS[share::shares], []
    for port in random.sample(candidates, len(candidates)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class Node:
    def __init__(self, job: JobSpec, number: int, scratch: Scratch, memory: list[int]) -> None:
        self._job = job
        self.number = number
        self._scratch = scratch
        self._memory = memory
        self.local_folder = job.run_dir if storage.is_on_disk(job.run_dir) else scratch.folder
        """Logs and summaries go here: to the run directory, or to a stand-in for it."""
        self.standby_log = ""
        """It lies within that folder, and must be named before a standby starts."""
        self._standby: Standby | None = None
        self._refusal: str | None = None
        self._meeting_folder = f"{scratch.folder}/meeting"
        self.has_own_strategy = False
        self._decide_on_network()

    def _decide_on_network(self) -> None:
        job = self._job
        is_closed = job.cluster and job.cluster.closes_ports
        is_open = opens_unguarded_ports(job, has_own_strategy=self.has_own_strategy)
        self._should_hide = job.distribution.private_network and not is_closed and is_open
        self._isolate = self._should_hide and job.is_local and job.agents == 1

    def allow_own_strategy(self) -> None:
        """A real strategy opens ports, so its workers may need a standby in a private network."""
        was_isolated, self.has_own_strategy = self._isolate, True
        self._decide_on_network()
        if self._isolate != was_isolated:
            self.close()
            self._standby = None

    @property
    def open_ports_notice(self) -> str | None:
        """Return it once the node is prepared, since it is not known before."""
        if not self._should_hide or (self._isolate and not self._refusal):
            return None
        reason = "the workers must reach an object store"
        if self._job.agents > 1:
            reason = "the nodes must reach each other"
        elif self._refusal:
            reason = f"the kernel refused a private network: {self._refusal}"
        return (
            f"The workers' ports are open to other hosts, because {reason}. Close them with a "
            "firewall: those of TensorFlow, JAX and MPI have no authentication."
        )

    def warm_up(self) -> Standby:
        """Return at once, while the standby imports TensorFlow."""
        if not (self._standby and self._standby.is_running()):
            self.close()
            log = Path(self.local_folder, self.standby_log)
            self._standby = Standby(
                self._job, log, self._scratch, self._memory, private_network=self._isolate
            )
            self._refusal = None
        return self._standby

    def prepare(self, tick: Callable[[], None]) -> None:
        standby = self.warm_up()
        if self._refusal is None:
            # The deadline is about peers, and a short one must not cut off TensorFlow's import.
            timeout = max(600, self._job.recovery.startup_timeout_seconds)
            self._refusal = standby.wait_until_ready(timeout, tick)
        shutil.rmtree(self._meeting_folder, ignore_errors=True)

    def ports(self) -> list[int]:
        return free_ports(len(self._job.ranks_of(self.number)), self.number, self._job.agents)

    def start(self, attempt: Attempt) -> Iterator[LocalWorker]:
        assert self._standby
        job = self._job.on_agents(len(attempt.nodes))
        ranks = job.ranks_of(attempt.nodes.index(self.number))
        for rank in ranks[:1] if job.has_external_ranks else ranks:
            assignment = Assignment(
                job=job,
                rank=rank,
                addresses=attempt.addresses,
                secret=attempt.secret,
                term=attempt.term,
                attempt=attempt.number,
                checkpoints=attempt.checkpoints,
                local_folder=self.local_folder,
                scratch_folder=self._scratch.folder,
                meeting_folder=self._meeting_folder,
                private_network=self._isolate and not self._refusal,
                seconds_between_faults=attempt.seconds_between_faults,
                has_external_ranks=job.has_external_ranks,
                absent_workers=self._job.distribution.workers - job.distribution.workers,
                memory=self._memory,
                mismatch_step=attempt.mismatch_step,
                has_own_strategy=attempt.has_own_strategy,
            )
            log = Path(rundir.rank_log(self.local_folder, attempt.term, rank))
            yield LocalWorker(self._standby, assignment, log)

    def close(self) -> None:
        if self._standby:
            self._standby.close()


@contextlib.contextmanager
def opened_node(job: JobSpec, number: int) -> Iterator[Node]:
    """Its memory has no name, so the kernel frees it whenever the agent ends."""
    # The faults of external ranks end the agent.
    keeps = job.checkpoints.in_memory and not job.has_external_ranks
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        memory = [linux.memory_file("tfx-convoy-state") for _ in range(2 if keeps else 0)]
        for descriptor in memory:
            stack.callback(os.close, descriptor)
        yield stack.enter_context(contextlib.closing(Node(job, number, scratch, memory)))
