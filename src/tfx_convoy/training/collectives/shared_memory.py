"""All-reduces arrays among the workers of one machine, without the copies and waits of a socket.

It does not overlap the backward pass, since it is CPU work with no idle core to hide it on.
"""

import contextlib
import mmap
import os
import select
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.storage import reporting
from tfx_convoy.training.collectives.reducer import (
    SMALL_BYTES,
    AddRows,
    Reducer,
    add_in_order,
    aligned,
    ready_soon,
)

_CHUNK_BYTES = 1 << 20  # small enough to stay in a core's cache between its writing and reading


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
            self._memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8).reshape(2, -1)
            os.close(descriptor)
            self._peers_bells = [_open_pipe(folder / f"bell-{n}") for n in range(workers)]
        self._bell = self._peers_bells.pop(rank)
        self._ringing = select.poll()
        self._ringing.register(self._bell, select.POLLIN)

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        """Added in the order of the ranks, so every worker and every run gets the same bits."""
        return self.add(array.reshape(1, -1), [1] * self.size, add_in_order).reshape(array.shape)

    def add(self, rows: NDArray[Any], counts: list[int], add: AddRows) -> NDArray[Any]:
        total, first = aligned(rows.shape[1:], rows.dtype), sum(counts[: self.rank])
        for columns, slots in self._chunks(total.size, sum(counts), rows.dtype):
            chunk = total[columns]
            slots[first : first + len(rows), : chunk.size] = rows[:, columns]
            self._add_chunk(slots[:, : chunk.size], add, chunk)
        return total

    def reduce_scatter(self, array: NDArray[Any]) -> NDArray[Any]:
        shares = [share.reshape(-1) for share in self.shares(array)]
        total = aligned(array[self.own_rows(len(array))].shape, array.dtype)
        for columns, slots in self._chunks(max(map(len, shares)), self.size**2, array.dtype):
            to_each = slots.reshape(self.size, self.size, -1)
            for rank, share in enumerate(shares):
                if rank != self.rank:
                    to_each[rank, self.rank, : len(share[columns])] = share[columns]
            self._meet()
            own = shares[self.rank][columns]
            rows = [*to_each[self.rank, :, : len(own)]]
            rows[self.rank] = own
            add_in_order(rows, total.reshape(-1)[columns])
        return total

    def all_gather_rows(self, own: NDArray[Any], rows: int) -> NDArray[Any]:
        whole, flat = aligned((int(rows), *own.shape[1:]), own.dtype), own.reshape(-1)
        shares = [share.reshape(-1) for share in self.shares(whole)]
        for columns, slots in self._chunks(max(map(len, shares)), self.size, own.dtype):
            slots[self.rank, : len(flat[columns])] = flat[columns]
            self._meet()
            for slot, share in zip(slots, shares, strict=True):
                share[columns] = slot[: len(share[columns])]
        return whole

    def all_to_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        given = rows.reshape(self.size, -1)
        taken = np.empty_like(given)
        for columns, slots in self._chunks(given.shape[1], self.size**2, rows.dtype):
            to_each = slots.reshape(self.size, self.size, -1)[..., : given[:, columns].shape[1]]
            to_each[:, self.rank] = given[:, columns]
            self._meet()
            taken[:, columns] = to_each[self.rank]
        return taken.reshape(rows.shape)

    def _chunks(self, length: int, count: int, dtype: Any) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Some columns at a time, and so many slots for them."""
        width = self._memory.shape[1] // dtype.itemsize // count
        for start in range(0, length, width):
            self._turn ^= 1
            slots = self._memory[self._turn].view(dtype)[: count * width]
            yield slice(start, start + width), slots.reshape(count, width)

    def _add_chunk(self, slots: NDArray[Any], add: AddRows, total: NDArray[Any]) -> None:
        self._meet()
        if self.size == 2 or total.nbytes < SMALL_BYTES:
            add(slots, total)
            return
        columns = slots[:, self.own_rows(total.size)]
        add(columns, columns[0])
        self._meet()
        total[:] = slots[0]

    def _meet(self) -> None:
        """A ring from a later meeting may stand in for one: its sender has seen everybody come."""
        for bell in self._peers_bells:
            os.write(bell, b"!")
        missing = self.size - 1
        while missing:
            ready_soon(self._ringing)
            missing -= len(os.read(self._bell, missing))


def _open_pipe(path: Path) -> int:
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
