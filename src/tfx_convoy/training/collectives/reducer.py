"""What a way of exchanging tensors must offer."""

import math
import os
import select
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly

SMALL_BYTES = 64 << 10
"""Below this, a second round of an exchange costs more than sharing out its work saves."""
_BROADCAST_BYTES = 16 << 20  # at a time, since a carrier makes several copies
_ALIGNMENT = 64  # TensorFlow takes over an array that has it, and copies any other
_SPIN_SECONDS = 0.02

AddRows = Callable[[Any, NDArray[Any]], None]
"""Adds up rows in an order of its own, into a total that may be the first of them."""


class Reducer(Protocol):
    """One member's end of a group. All members must make the same calls in the same order.

    Only `all_reduce` has to be written. The rest follow from it, and may be made quicker.
    """

    rank: int
    size: int
    is_remote: bool = False
    """Whether it waits for a network, and may be called from a thread that waits in our place."""

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the sum, with the same bits for every member and in every run."""

    def reduce_scatter(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return this member's `own_rows` of the sum."""
        return self.all_reduce(array)[self.own_rows(len(array))]

    def all_gather_rows(self, own: NDArray[Any], rows: int) -> NDArray[Any]:
        """Return the array of which each member gives its `own_rows`."""
        shares = split_evenly(int(rows), self.size)
        padded = np.zeros((max(map(len, shares)), *own.shape[1:]), own.dtype)
        padded[: len(own)] = own
        pairs = zip(self.all_gather(padded), shares, strict=True)
        return np.concatenate([each[: len(share)] for each, share in pairs])

    def shares(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Return views of each member's `own_rows`."""
        return [array[rows.start : rows.stop] for rows in split_evenly(len(array), self.size)]

    def own_rows(self, rows: int) -> slice:
        own = split_evenly(rows, self.size)[self.rank]
        return slice(own.start, own.stop)

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return each member's array, stacked in the order of the ranks."""
        return self._exactly(array, self.rank, self.size)

    def all_to_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Row i goes to rank i. Return what each member has sent here."""
        return self.all_gather(rows)[:, self.rank]

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        """Return that rank's array. The others give one of the same shape and type."""
        return np.asarray(self._exactly(array, 0 if self.rank == root else None, 1)[0, ...])

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1, np.int64))

    def add(self, rows: NDArray[Any], counts: list[int], add: AddRows) -> NDArray[Any]:
        """Add up all members' rows, of which each has its count. `add` gets them by rank.

        Each member adds up a share of the columns, so no more travels than around a ring.
        """
        length, most = rows.shape[1], max(counts)
        width = -(-length // self.size)
        padded = np.zeros((most, self.size * width), rows.dtype)
        padded[: len(rows), :length] = rows
        dealt = self.all_to_all(
            np.ascontiguousarray(padded.reshape(most, self.size, -1).swapaxes(0, 1))
        )
        own = np.concatenate([part[:count] for part, count in zip(dealt, counts, strict=True)])
        add(own, own[0])
        return self.all_gather(own[0]).reshape(-1)[:length]

    def all_reduce_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        """Members pair up by `key`, or by order alone. Sums that name one `order` start in turn."""
        return in_graph(self.all_reduce, tensor, tensor.shape)

    def _exactly(self, array: NDArray[Any], own_row: int | None, rows: int) -> NDArray[Any]:
        """Sum the bytes as integers among zeros, which is exact for any type."""
        words = np.zeros((rows, array.nbytes // 8 + 1), np.int64)
        if own_row is not None:
            words.view(np.uint8)[own_row, : array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        content = self.all_reduce(words).view(np.uint8)[:, : array.nbytes]
        return np.ascontiguousarray(content).view(array.dtype).reshape(rows, *array.shape)


def add_in_order(rows: Any, total: NDArray[Any]) -> None:
    """Numbers of 16 bits are rounded only once, at the end."""
    with np.errstate(all="ignore"):  # a loss scaler expects overflows
        if total.itemsize == 2 and total.dtype.kind not in "iu":
            total[...] = sum(row.astype(np.float32) for row in rows)
            return
        np.add(rows[0], rows[1], out=total)
        for row in rows[2:]:
            total += row


def aligned(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty array that TensorFlow can take over."""
    if (size := math.prod(shape) * dtype.itemsize) < SMALL_BYTES:
        return np.empty(shape, dtype)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def ready_soon(poller: "select.poll") -> list[tuple[int, int]]:
    """A peer is seldom far behind, and a core that has slept is slow to wake and to warm up."""
    deadline = time.perf_counter() + _SPIN_SECONDS
    while not (ready := poller.poll(0)) and time.perf_counter() < deadline:
        os.sched_yield()
    return ready or poller.poll()


def in_graph(function: Callable[[NDArray[Any]], NDArray[Any]], tensor: Any, shape: Any) -> Any:
    import tensorflow as tf  # which a rank that only says goodbye to its peers can spare

    return tf.ensure_shape(tf.numpy_function(function, [tensor], tensor.dtype), shape)


def broadcast_bytes(reducer: Reducer, data: bytes, root: int = 0) -> bytes:
    """Return that rank's bytes, whose length the others need not know."""
    is_root, length = reducer.rank == root, int(reducer.broadcast(np.array(len(data)), root))
    whole = np.frombuffer(data, np.uint8) if is_root else np.empty(length, np.uint8)
    for start in range(0, length, _BROADCAST_BYTES):
        part = reducer.broadcast(whole[start : start + _BROADCAST_BYTES], root)
        if not is_root:
            whole[start : start + _BROADCAST_BYTES] = part
    return data if is_root else whole.tobytes()


class Alone(Reducer):
    rank, size = 0, 1

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def all_reduce_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        return tensor


class Counting(Reducer):
    """In a stall, the watchdog blames the worker that has entered the fewest exchanges."""

    def __init__(self, reducer: Reducer) -> None:
        self.rank, self.size, self.exchanges = reducer.rank, reducer.size, 0
        self._reducer = reducer

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.all_reduce(array)

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.all_gather(array)

    def all_to_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.all_to_all(rows)

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.broadcast(array, root)
