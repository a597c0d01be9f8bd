"""What a way of exchanging tensors must offer."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_BROADCAST_BYTES = 16 << 20  # at a time, since a carrier makes several copies

AddRows = Callable[[NDArray[Any], NDArray[Any]], None]
"""Adds up rows in an order of its own, into a total that may be the first of them."""
Adder = Callable[[NDArray[Any]], NDArray[Any]]


class Reducer(Protocol):
    """One member's end of a group. All members must make the same calls in the same order.

    Only `sum` has to be written. The rest follow from it, and may be replaced by something quicker.
    """

    rank: int
    size: int

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        """With the same bits for every member, and in every run."""

    def gather(self, array: NDArray[Any]) -> NDArray[Any]:
        """Each member's array, stacked in the order of the ranks."""
        return self._exactly(array, self.rank, self.size)

    def deal(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Row i goes to rank i. Return what each member has sent here."""
        return self.gather(rows)[:, self.rank]

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        """That rank's array. The others give one of the same shape and type."""
        return np.asarray(self._exactly(array, 0 if self.rank == root else None, 1)[0, ...])

    def barrier(self) -> None:
        self.sum(np.zeros(1, np.int64))

    def sum_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        """Members pair up by `key`, or by order alone. Sums that name one `order` start in turn."""
        return in_graph(self.sum, tensor, tensor.shape)

    def gather_in_graph(self, vector: Any, key: int) -> Any:
        return in_graph(self.gather, vector, [self.size, *vector.shape])

    def deal_in_graph(self, rows: Any, key: int) -> Any:
        return in_graph(self.deal, rows, rows.shape)

    def adder(self, counts: list[int], add: AddRows) -> Adder:
        """The part of `add_in_graph` that is Python's. `add` gets all members' rows, by rank."""

        def add_own_columns(dealt: NDArray[Any]) -> NDArray[Any]:
            parts = zip(dealt.reshape(self.size, max(counts), -1), counts, strict=True)
            own = np.concatenate([part[:count] for part, count in parts])
            add(own, own[0])
            return np.asarray(own[0])

        return add_own_columns

    def add_in_graph(self, rows: Any, counts: list[int], adder: Adder, key: int) -> Any:
        """The total of all members' rows, of which each has its count.

        Each member adds up a share of the columns, so no more travels than around a ring.
        """
        import tensorflow as tf

        most, known = max(counts), rows.shape[1]
        length = tf.shape(rows)[1] if known is None else known
        width = -(-length // self.size)
        padded = tf.pad(rows, [[0, most - counts[self.rank]], [0, width * self.size - length]])
        by_rank = tf.transpose(tf.reshape(padded, [most, self.size, width]), [1, 0, 2])
        dealt = self.deal_in_graph(tf.reshape(by_rank, [self.size, most * width]), key)
        own = in_graph(adder, dealt, [None if known is None else width])
        return tf.reshape(self.gather_in_graph(own, key), [-1])[:length]

    def _exactly(self, array: NDArray[Any], own_row: int | None, rows: int) -> NDArray[Any]:
        """Summed as integers with zeros, which is exact for any type."""
        words = np.zeros((rows, array.nbytes // 8 + 1), np.int64)
        if own_row is not None:
            words.view(np.uint8)[own_row, : array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        content = self.sum(words).view(np.uint8)[:, : array.nbytes]
        return np.ascontiguousarray(content).view(array.dtype).reshape(rows, *array.shape)


def in_graph(function: Callable[[NDArray[Any]], NDArray[Any]], tensor: Any, shape: Any) -> Any:
    import tensorflow as tf  # which a rank that only says goodbye to its peers can spare

    return tf.ensure_shape(tf.numpy_function(function, [tensor], tensor.dtype), shape)


def broadcast_bytes(reducer: Reducer, data: bytes, root: int = 0) -> bytes:
    """That rank's, of a length that the others need not know."""
    is_root, length = reducer.rank == root, int(reducer.broadcast(np.array(len(data)), root))
    whole = np.frombuffer(data, np.uint8) if is_root else np.empty(length, np.uint8)
    for start in range(0, length, _BROADCAST_BYTES):
        part = reducer.broadcast(whole[start : start + _BROADCAST_BYTES], root)
        if not is_root:
            whole[start : start + _BROADCAST_BYTES] = part
    return data if is_root else whole.tobytes()


class Alone(Reducer):
    rank, size = 0, 1

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def sum_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        return tensor


class Counting(Reducer):
    """In a stall, the watchdog blames the worker that has entered the fewest exchanges."""

    def __init__(self, reducer: Reducer) -> None:
        self.rank, self.size, self.exchanges = reducer.rank, reducer.size, 0
        self._reducer = reducer

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.sum(array)

    def gather(self, array: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.gather(array)

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.broadcast(array, root)
