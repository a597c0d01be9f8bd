"""What an MPI launcher hands to the processes that it starts.

As a program, this is the stand-in that mpiexec starts for each local worker. The workers are forked
from the standby and so restart quickly, and each takes over its stand-in's place in the MPI job.
"""

import json
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

_RANK_AND_SIZE = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has the first, but not the second.
)


class MpiRank(NamedTuple):
    rank: int
    size: int


def external_rank(environment: Mapping[str, str] = os.environ) -> MpiRank | None:
    """Return None unless mpirun or srun started this process or an ancestor, among several."""
    for rank, size in _RANK_AND_SIZE:
        if rank in environment and int(environment.get(size, 0)) > 1:
            return MpiRank(int(environment[rank]), int(environment[size]))
    return None


def launcher_descriptors() -> list[int]:
    """Some launchers talk to MPI through an inherited socket, which a child must get too."""
    return [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []


def take_over_rank(listener: socket.socket) -> socket.socket:
    """Return the line to the stand-in, which lives for as long as that is open."""
    line, _ = listener.accept()
    _, descriptors, _, _ = socket.recv_fds(line, 1, 1)
    os.environ.update(json.loads(line.makefile().readline()))
    for descriptor in descriptors:
        os.environ["PMI_FD"] = str(descriptor)
    return line


def _stand_in() -> None:
    mpi_rank = external_rank()
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(f"rank-{mpi_rank.rank if mpi_rank else 0}")
        socket.send_fds(line, [b"!"], launcher_descriptors())
        line.sendall(json.dumps(dict(os.environ)).encode() + b"\n")
        line.recv(1)


if __name__ == "__main__":
    _stand_in()
