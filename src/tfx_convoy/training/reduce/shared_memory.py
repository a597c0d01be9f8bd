"""Sums arrays over the workers of one machine, without the copies and waits of a socket."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly
from tfx_convoy.storage import reporting
from tfx_convoy.training.reduce.reducer import Adder, AddRows, Reducer, in_graph

_CHUNK_BYTES = 1 << 20  # small enough to stay in a core's cache between its writing and reading
_SHARED_WORK_BYTES = 64 << 10  # below this, a second meeting costs more than sharing the work saves
_ALIGNMENT = 64  # TensorFlow takes over an array that has it, and copies any other


class SharedMemory(Reducer):
    """Making one is not collective."""

    def __init__(self, folder: Path, rank: int, workers: int) -> None:
        self.rank = rank
        self.size = workers
        self._turn = 0
        # Two sets of slots, used in turn, so that a quick worker can go on to the next chunk.
        size = 2 * workers * _CHUNK_BYTES
        with reporting("write", str(folder)):
            folder.mkdir(exist_ok=True)
            descriptor = os.open(folder / "slots", os.O_RDWR | os.O_CREAT, 0o600)
            os.posix_fallocate(descriptor, 0, size)
            self._memory = mmap.mmap(descriptor, size)
            os.close(descriptor)
            self._bells = [_open_pipe(folder / f"bell-{other}") for other in range(workers)]

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        """Added in the order of the ranks, so every worker and every run gets the same bits."""
        return self.add(array.reshape(1, -1), [1] * self.size, _add_rows).reshape(array.shape)

    def adder(self, counts: list[int], add: AddRows) -> Adder:
        return lambda own: self.add(own, counts, add)

    def add_in_graph(self, rows: Any, counts: list[int], adder: Adder, key: int) -> Any:
        return in_graph(adder, rows, rows.shape[1:])

    def add(self, rows: NDArray[Any], counts: list[int], add: AddRows) -> NDArray[Any]:
        total, first, count = aligned_like(rows[0]), sum(counts[: self.rank]), sum(counts)
        halves = np.frombuffer(self._memory, rows.dtype).reshape(2, -1)
        width = halves.shape[1] // count
        for start in range(0, total.size, width):
            chunk = total[start : start + width]
            self._turn ^= 1
            slots = halves[self._turn, : count * width].reshape(count, width)[:, : chunk.size]
            slots[first : first + len(rows)] = rows[:, start : start + width]
            self._add_chunk(slots, add, chunk)
        return total

    def _add_chunk(self, slots: NDArray[Any], add: AddRows, total: NDArray[Any]) -> None:
        self._meet()
        if self.size == 2 or total.nbytes < _SHARED_WORK_BYTES:
            add(slots, total)
            return
        own = split_evenly(total.size, self.size)[self.rank]
        columns = slots[:, own.start : own.stop]
        add(columns, columns[0])
        self._meet()
        total[:] = slots[0]

    def _meet(self) -> None:
        """A ring from a later meeting may stand in for one: its sender has seen everybody come."""
        for other, bell in enumerate(self._bells):
            if other != self.rank:
                os.write(bell, b"!")
        missing = self.size - 1
        while missing:
            missing -= len(os.read(self._bells[self.rank], missing))


def _add_rows(rows: NDArray[Any], total: NDArray[Any]) -> None:
    with np.errstate(all="ignore"):  # a loss scaler expects overflows
        np.add(rows[0], rows[1], out=total)
        for row in rows[2:]:
            total += row


def _open_pipe(path: Path) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)


def aligned_like(array: NDArray[Any]) -> NDArray[Any]:
    if array.nbytes < _SHARED_WORK_BYTES:
        return np.empty_like(array)
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
