"""Horovod's method: a process for each device, and one fused all-reduce through MPI."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run.events import Assignment
from tfx_convoy.system import linux, mpi_launch
from tfx_convoy.training.collectives.reducer import Reducer, aligned, broadcast_bytes

_LAUNCHERS_OWN = ("HYDRA_", "OMPI_COMM_", "PMI_", "PMIX_", "SLURM_")
_kept_open: list[Any] = []


class World(Reducer):
    """Making one starts MPI, and returns once every rank has arrived."""

    def __init__(self) -> None:
        if "SLURM_STEP_ID" in os.environ and any(importlib.metadata.distributions(name="mpich")):
            # The wheel's UCX addresses can be too long for the 1,024 bytes that Slurm reads.
            os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"mpi4py cannot start: {reason}; install tfx-convoy[mpi]") from None
        self._mpi, self._all = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._all.Get_rank(), self._all.Get_size()
        neighbours = self._all.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = neighbours.Get_rank(), neighbours.Get_size()
        self.is_remote = self.local_size < self.size
        self._add_halves: dict[Any, Any] = {}

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        total, mpi, kind = aligned(array.shape, array.dtype), self._mpi, array.dtype
        if kind.name in ("float16", "bfloat16"):  # which MPI has no sum for
            if kind not in self._add_halves:
                self._add_halves[kind] = mpi.Op.Create(functools.partial(_add, kind), commute=True)
            self._all.Allreduce(
                array.view(np.uint16), total.view(np.uint16), self._add_halves[kind]
            )
        else:
            self._all.Allreduce(array, total)
        return total

    def reduce_scatter(self, array: NDArray[Any]) -> NDArray[Any]:
        total = aligned(array[self.own_rows(len(array))].shape, array.dtype)
        self._all.Reduce_scatter(array, total, self._share_sizes(array))
        return total

    def all_gather_rows(self, own: NDArray[Any], rows: int) -> NDArray[Any]:
        whole = aligned((int(rows), *own.shape[1:]), own.dtype)
        self._all.Allgatherv(own, [whole, self._share_sizes(whole)])
        return whole

    def _share_sizes(self, array: NDArray[Any]) -> list[int]:
        return [share.size for share in self.shares(array)]

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        content = bytearray(self.size * array.nbytes)
        self._all.Allgather(array.tobytes(), content)
        return np.frombuffer(content, array.dtype).reshape(self.size, *array.shape)

    def all_to_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        dealt = aligned(rows.shape, rows.dtype)
        self._all.Alltoall(rows, dealt)
        return dealt

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        """Not mpi4py's bcast, which pickles."""
        content = bytearray(array.tobytes())
        self._all.Bcast(content, root)
        return np.frombuffer(content, array.dtype).reshape(array.shape)

    def leave(self) -> None:
        """Waits for all. A launcher takes a rank that ends without this for a failure."""
        self._all.Barrier()
        self._mpi.Finalize()

    def exit(self) -> None:
        """MPICH tells its launcher that it has left only from a C exit handler."""
        ctypes.CDLL(None).exit(0)

    def check_size(self, expected: int) -> None:
        if self.size != expected:
            raise InputError(
                f"{expected} ranks were started, but MPI sees {self.size}: the launcher belongs to "
                "another MPI than mpi4py's; use that one's mpirun, or srun --mpi=pmi2"
            )


def _add(kind: Any, source: Any, target: Any, _: Any) -> None:
    with np.errstate(all="ignore"):
        total = np.frombuffer(target, kind)
        total += np.frombuffer(source, kind)


def join(assignment: Assignment) -> World:
    """For a worker that the agent has started."""
    size = assignment.job.distribution.workers
    if not assignment.has_external_ranks:
        # What a launcher of a single program, or a Slurm allocation, has left would mislead MPI.
        for name in [name for name in os.environ if name.startswith(_LAUNCHERS_OWN)]:
            del os.environ[name]
        _take_over_rank(assignment, size)
    world = World()
    world.check_size(size)
    if assignment.has_external_ranks:
        broadcast_bytes(world, assignment.model_dump_json().encode())
    return world


def _take_over_rank(assignment: Assignment, size: int) -> None:
    folder = Path(assignment.meeting_folder)
    folder.mkdir(exist_ok=True)
    # By a relative name, since a socket's path has room for only 107 bytes.
    with contextlib.chdir(folder), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"rank-{assignment.rank}")
        listener.listen()
        Path(f"ready-{assignment.rank}").touch()
        if assignment.rank == 0:
            while len(list(folder.glob("ready-*"))) < size:
                time.sleep(0.005)
            launcher = _start_launcher(size)
            while not select.select([listener], [], [], 0.1)[0]:
                if launcher.poll() is not None:
                    ending = linux.describe_exit(launcher.returncode)
                    raise ConvoyError(f"mpiexec {ending}; see rank 0's log in the run directory")
        _kept_open.append(mpi_launch.take_over_rank(listener))


def _start_launcher(size: int) -> "subprocess.Popen[bytes]":
    beside_python = os.path.dirname(sys.executable)
    program = shutil.which("mpiexec", path=beside_python) or shutil.which("mpiexec")
    if program is None:
        raise InputError("strategy mpi finds no mpiexec; install tfx-convoy[mpi], or load an MPI")
    command = [program, "-n", str(size), sys.executable, "-I", "-S", mpi_launch.__file__]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)
