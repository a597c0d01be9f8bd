"""What a way of exchanging tensors must offer."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_BROADCAST_BYTES = 16 << 20  # at a time, since a carrier makes several copies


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

    def broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        """Rank 0's array. The others give one of the same shape and type."""
        return np.asarray(self._exactly(array, None if self.rank else 0, 1)[0, ...])

    def barrier(self) -> None:
        self.sum(np.zeros(1, np.int64))

    def sum_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        """Members pair up by `key`, or by order alone. Sums that name one `order` start in turn."""
        import tensorflow as tf  # which a rank that only says goodbye to its peers can spare

        return tf.ensure_shape(tf.numpy_function(self.sum, [tensor], tensor.dtype), tensor.shape)

    def _exactly(self, array: NDArray[Any], own_row: int | None, rows: int) -> NDArray[Any]:
        """Summed as integers with zeros, which is exact for any type."""
        words = np.zeros((rows, array.nbytes // 8 + 1), np.int64)
        if own_row is not None:
            words.view(np.uint8)[own_row, : array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        content = self.sum(words).view(np.uint8)[:, : array.nbytes]
        return np.ascontiguousarray(content).view(array.dtype).reshape(rows, *array.shape)


def broadcast_bytes(reducer: Reducer, data: bytes) -> bytes:
    """Rank 0's, of a length that the others need not know."""
    length = int(reducer.broadcast(np.array(len(data))))
    whole = np.empty(length, np.uint8) if reducer.rank else np.frombuffer(data, np.uint8)
    for start in range(0, length, _BROADCAST_BYTES):
        part = reducer.broadcast(whole[start : start + _BROADCAST_BYTES])
        if reducer.rank:
            whole[start : start + _BROADCAST_BYTES] = part
    return whole.tobytes() if reducer.rank else data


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

    def broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        self.exchanges += 1
        return self._reducer.broadcast(array)
