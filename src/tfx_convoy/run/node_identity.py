"""Learns from the scheduler's environment which of a job's nodes this process is."""

import json
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

from tfx_convoy.errors import InputError
from tfx_convoy.system import mpi_launch, tpu

_PRIMARY_ROLES = ("chief", "master")


class NodeIdentity(NamedTuple):
    number: int
    hosts: list[str]
    """They are names by which the other nodes may reach it, the likeliest first."""


def own_node(
    count: int,
    number: int | None,
    host: str | None,
    environment: Mapping[str, str] = os.environ,
    *,
    is_on_tpu: bool = False,
) -> NodeIdentity:
    """`number` and `host` are the user's word, which wins."""
    started, name = count, environment.get("SLURMD_NODENAME")
    if number is not None:
        pass
    elif "JOB_COMPLETION_INDEX" in environment:
        number = int(environment["JOB_COMPLETION_INDEX"])
    elif mpi_rank := mpi_launch.external_rank(environment):
        number, started = mpi_rank
    elif count == 1:  # Vertex AI and TFJob set no TF_CONFIG for it.
        number = 0
    elif is_on_tpu:  # To Vertex AI a whole slice is one replica.
        number, addresses = tpu.place_in_slice(environment)
        started, name = len(addresses), addresses[0] if number == 0 else None
    elif "TF_CONFIG" in environment:
        number, started, name = _from_tf_config(environment["TF_CONFIG"])
    else:
        raise InputError(
            f"nothing says which of the {count} nodes this is: there is no TF_CONFIG, and neither "
            f"srun nor mpirun started it; give --node, from 0 to {count - 1}"
        )
    if started != count or not 0 <= number < count:
        found = f"{started} were started" if started != count else f"this is number {number}"
        raise InputError(
            f"the job has {count} nodes, counted from 0, and {found}; "
            "start one for every workers_per_node of its --workers"
        )
    hosts = [host] if host else [name, socket.gethostname()]
    return NodeIdentity(number, list(dict.fromkeys(filter(None, hosts))))


def _from_tf_config(text: str) -> tuple[int, int, str]:
    try:
        config = json.loads(text)
        cluster, task = config["cluster"], (config["task"]["type"], config["task"]["index"])
        roles = (*_PRIMARY_ROLES, "worker")
        tasks = [(role, index) for role in roles for index in range(len(cluster.get(role, [])))]
        address: str = cluster[task[0]][task[1]]
        return tasks.index(task), len(tasks), address.rpartition(":")[0].strip("[]")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"TF_CONFIG does not make this a chief, master or worker of its cluster: {text}"
        ) from None
