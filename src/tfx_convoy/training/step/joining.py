"""Gives a worker its devices, and connects it to its peers."""

import os
from pathlib import Path

import tensorflow as tf

from tfx_convoy.run.events import Assignment
from tfx_convoy.training.collectives import mpi, sockets
from tfx_convoy.training.collectives.collective import Collective
from tfx_convoy.training.collectives.reducer import Alone, Reducer
from tfx_convoy.training.collectives.shared_memory import SharedMemory
from tfx_convoy.training.process import cluster, hardware
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.devices import Devices


def join(
    assignment: Assignment, agent: AgentClient, world: mpi.World | None
) -> tuple[Devices, Reducer]:
    """Returns once every peer has arrived."""
    rank = assignment.rank
    # AddN starts from the input whose buffer is free, which with more threads depends on timing.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if assignment.job.distribution.is_on_mesh:
        return _join_mesh(assignment, agent)
    placement = hardware.claim_devices(assignment, agent.notice, world)
    if world:
        is_bound = assignment.has_external_ranks and len(os.sched_getaffinity(0)) != os.cpu_count()
        if not is_bound:  # by the user's launcher
            hardware.pin(world.local_rank, world.local_size)
        cluster.set_tf_config(assignment)  # only so that a module can learn its rank
        hardware.switch_threads_sooner()
        return Devices(placement, world.rank, world), world
    if placement.strategy == "multi-worker" and placement.device_type == "CPU":
        hardware.pin(*hardware.place_of(assignment))
    on_cpus = (placement.device_type, placement.devices_per_worker) == ("CPU", 1)
    if placement.workers > 1 and (on_cpus or placement.shards):  # whose sums pass through the host
        cluster.set_tf_config(assignment)  # only so that a module can learn its rank
        hardware.switch_threads_sooner()
        hosts = _join_hosts(assignment)
        hosts.barrier()
        return Devices(placement, rank, hosts), hosts
    if placement.strategy == "multi-worker":
        cluster.start_cluster(assignment)
    workers = Collective.of_workers(placement, rank)
    replicas = workers if placement.shards else Collective.of_replicas(placement, rank)
    return Devices(placement, rank, replicas), workers


def _join_mesh(assignment: Assignment, agent: AgentClient) -> tuple[Devices, Reducer]:
    """The hosts meet first, and so free the port on which JAX's coordinator listens."""
    from tfx_convoy.training.step.xla import joining, mesh  # JAX is an extra.

    hardware.pin(*hardware.place_of(assignment))
    hardware.switch_threads_sooner()
    cluster.set_tf_config(assignment)  # only so that a module can learn its rank
    hosts = _join_hosts(assignment) if assignment.job.distribution.workers > 1 else Alone()
    hosts.barrier()
    placement = joining.start(assignment, agent.notice)
    return Devices(placement, assignment.rank, hosts, mesh.Mesh(placement, hosts)), hosts


def _join_hosts(assignment: Assignment) -> Reducer:
    job, rank, near = assignment.job, assignment.rank, assignment.neighbours
    node = None
    if job.distribution.shared_memory and len(near) > 1:
        node = SharedMemory(Path(assignment.meeting_folder), near.index(rank), len(near))
    if node and job.agents == 1:
        return node
    connections = sockets.connect_all(assignment.addresses, rank, assignment.secret.encode())
    return sockets.NodesFirst(connections, node) if node else sockets.Sockets(connections)
