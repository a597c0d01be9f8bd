"""Each worker reads the program's data itself, and proves that it has the chief's batch."""

import collections
import hashlib
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import graphs
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.reduce.reducer import Reducer, broadcast_bytes

UNREPEATABLE = (
    "The program's data cannot be repeated, as with noise that has no seed. All workers train on "
    "rank 0's batches, and a resume gets the weights and the optimizer back, but other batches."
)
_NO_MORE = -1


class Batch(NamedTuple):
    spec: Any
    """As the dataset declares it."""
    kind: str
    """Equal for equal specs."""
    tensors: list[Any]
    checksum: int
    is_dealt: bool
    """Whether the workers had read different ones."""

    @property
    def data(self) -> Any:
        return graphs.shaped_like(self.spec, self.tensors)

    @property
    def lengths(self) -> tuple[int | None, ...]:
        """Along the first axis, for each of the spec's leaves."""
        return tuple(map(_length, tf.nest.flatten(self.data)))

    def row_checksums(self) -> NDArray[np.uint64]:
        """Of the dense tensors."""
        rows = rows_among(self.lengths)
        digests = [hashlib.blake2b(digest_size=8) for _ in range(rows)]
        for leaf in tf.nest.flatten(self.data):
            if isinstance(leaf, tf.Tensor) and _length(leaf) == rows:
                for digest, row in zip(digests, leaf.numpy().reshape(rows, -1), strict=True):
                    digest.update(b"\0".join(row) if leaf.dtype == tf.string else row.tobytes())
        return np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)


def rows_among(lengths: tuple[int | None, ...]) -> int:
    counts = collections.Counter(filter(None, lengths))
    return counts.most_common(1)[0][0] if counts else 1


def _length(leaf: Any) -> int | None:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    return leaf.shape[0] if leaf is not None and leaf.shape.rank else None


class Batches:
    def __init__(self, workers: Reducer, agent: AgentClient) -> None:
        self.is_stop_requested = False
        """Of any worker."""
        self.is_keep_late = False
        """By the chief's clock, as of the last batch."""
        self._workers = workers
        self._agent = agent
        self._declared: Any = None

    def next(self, iterator: Any, *, stop: bool, is_keep_late: bool) -> Batch | None:
        """None once the chief's data has ended."""
        if iterator.element_spec is not self._declared:
            self._declared = iterator.element_spec
            self._spec = tf.nest.map_structure(_or_none, self._declared)
            self._kind = repr(self._spec)
        tensors, checksum = [], _NO_MORE
        with self._agent.reading():
            elements = _at_most_one(iterator)
        for element in elements:
            tensors = graphs.tensors_in(tf.nest.map_structure(_or_none, element))
            checksum = _checksum(tensors)
        own = np.array([checksum, stop, is_keep_late], np.int64)
        checksums, stops, lates = self._workers.gather(own).T
        self.is_keep_late = bool(lates[0])
        self.is_stop_requested |= bool(stops.any())
        if checksums[0] == _NO_MORE:
            return None
        if is_dealt := bool((checksums != checksums[0]).any()):
            tensors = self._dealt(tensors)
        return Batch(self._spec, self._kind, tensors, int(checksums[0]), is_dealt)

    def _dealt(self, tensors: list[Any]) -> list[Any]:
        if self._workers.rank == 0:
            self._agent.notice(UNREPEATABLE)
        own = [] if self._workers.rank else [np.frombuffer(_bytes(t), np.uint8) for t in tensors]
        sent = plain_data.from_bytes(broadcast_bytes(self._workers, plain_data.to_bytes(own)))
        pairs = zip(sent, graphs.tensors_in(self._spec), strict=True)
        return [tf.io.parse_tensor(array.tobytes(), spec.dtype) for array, spec in pairs]


def _at_most_one(iterator: Any) -> list[Any]:
    try:
        return [next(iterator)]
    except StopIteration:
        return []


def _or_none(leaf: Any) -> Any:
    """Keras has an absent input travel as an empty Optional."""
    is_absent = isinstance(leaf, tf.experimental.Optional | tf.OptionalSpec)
    return None if is_absent or type(leaf).__name__ == "NoneTensorSpec" else leaf


def _bytes(tensor: Any) -> bytes:
    return bytes(tf.io.serialize_tensor(tensor).numpy())


def _checksum(tensors: list[Any]) -> int:
    checksum = 0
    for tensor in tensors:
        content = _bytes(tensor) if tensor.dtype == tf.string else tensor.numpy().tobytes()
        checksum = zlib.crc32(content, zlib.crc32(str(tuple(tensor.shape)).encode(), checksum))
    return checksum
