"""Each worker reads a program's data itself, and proves that it has the chief's batch."""

import collections
import hashlib
import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.process.agent_client import AgentClient

UNREPEATABLE = (
    "The program's data cannot be repeated, as with noise that has no seed. All workers train on "
    "rank 0's batches, and a resume gets the weights and the optimizer back, but other batches."
)
_NO_MORE = -1


class Batch(NamedTuple):
    spec: Any
    """It is as the dataset declares it."""
    tensors: list[Any]
    checksum: int
    is_dealt: bool
    """Whether the workers had read different ones."""

    @property
    def data(self) -> Any:
        return graphs.shaped_like(self.spec, self.tensors)

    @property
    def lengths(self) -> tuple[int | None, ...]:
        """Return the length of the first axis, for each of the spec's leaves."""
        return tuple(map(_length, tf.nest.flatten(self.data)))

    @property
    def rows(self) -> int:
        counts = collections.Counter(filter(None, self.lengths))
        return counts.most_common(1)[0][0] if counts else 1

    @property
    def spec_with_rows(self) -> Any:
        """Return the spec, with the number of rows in each tensor that has so many."""
        rows = self.rows

        def fixed(spec: Any) -> Any:
            if isinstance(spec, tf.RaggedTensorSpec):
                shape = [rows, *spec.shape[1:]]
                return tf.RaggedTensorSpec(
                    shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype
                )
            return type(spec)([rows, *spec.shape[1:]], spec.dtype)

        leaves = zip(tf.nest.flatten(self.spec), self.lengths, strict=True)
        specs = [fixed(spec) if n == rows and spec.shape.rank else spec for spec, n in leaves]
        return tf.nest.pack_sequence_as(self.spec, specs)

    def row_checksums(self) -> NDArray[np.uint64]:
        """Only the dense tensors count."""
        rows = self.rows
        digests = [hashlib.blake2b(digest_size=8) for _ in range(rows)]
        for leaf in tf.nest.flatten(self.data):
            if isinstance(leaf, tf.Tensor) and _length(leaf) == rows:
                for digest, row in zip(digests, leaf.numpy().reshape(rows, -1), strict=True):
                    digest.update(b"\0".join(row) if leaf.dtype == tf.string else row.tobytes())
        return np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)


def _length(leaf: Any) -> int | None:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    return leaf.shape[0] if leaf is not None and leaf.shape.rank else None


class Wishes(NamedTuple):
    """What a worker would like the next call to do. All get the same answer."""

    steps: int = 1
    stop: bool = False
    keep: bool = False


class Batches:
    def __init__(self, workers: Reducer, agent: AgentClient) -> None:
        self.read_ahead: list[Any] | None = None
        """The tensors of a batch that a call has read, and could not train on."""
        self.joins = False
        """Whether each worker reads a share of its own, so that a batch is all of theirs."""
        self._workers, self._agent = workers, agent
        self._declared: Any = None

    def next(self, iterator: Any, wishes: Wishes) -> tuple[Batch | None, Wishes]:
        """There is no batch once the chief's data has ended."""
        if iterator.element_spec is not self._declared:
            self._declared = iterator.element_spec
            self._spec = tf.nest.map_structure(_or_none, self._declared)
            self._spec_of_any_size = tf.nest.map_structure(_of_any_size, self._spec)
        tensors, self.read_ahead = self.read_ahead, None
        if tensors is None:
            with self._agent.reading():
                element = next(iterator, self)
            tensors = None if element is self else flat_batch(element)
        own = _NO_MORE if tensors is None else checksum(*(x.numpy() for x in comparable(tensors)))
        checksums, steps, stops, keeps = self._workers.all_gather(
            np.array([own, *wishes], np.int64)
        ).T
        agreed = Wishes(int(steps.min()), bool(stops.any()), bool(keeps[0]))
        if checksums[0] == _NO_MORE:
            return None, agreed
        batch = Batch(
            self._spec, tensors or [], int(checksums[0]), bool((checksums != checksums[0]).any())
        )
        if batch.is_dealt:
            batch = batch._replace(tensors=self._of_rank(0, batch.tensors))
            self._own = tensors, np.flatnonzero(checksums != _NO_MORE).tolist()
        return self.joined(batch) if self.joins and batch.is_dealt else batch, agreed

    def joined(self, batch: Batch) -> Batch:
        """Return the rows that all workers have just read, of which `batch` has the chief's."""
        own, ranks = self._own
        others = (graphs.shaped_like(batch.spec, self._of_rank(n, own or [])) for n in ranks[1:])
        join = lambda *parts: None if parts[0] is None else tf.concat(parts, 0)  # noqa: E731
        tensors = graphs.tensors_in(tf.nest.map_structure(join, batch.data, *others))
        return batch._replace(spec=self._spec_of_any_size, tensors=tensors)

    def _of_rank(self, rank: int, tensors: list[Any]) -> list[Any]:
        given = tensors if self._workers.rank == rank else []
        own = [np.frombuffer(tf.io.serialize_tensor(each).numpy(), np.uint8) for each in given]
        sent = plain_data.from_bytes(broadcast_bytes(self._workers, plain_data.to_bytes(own), rank))
        pairs = zip(sent, graphs.tensors_in(self._spec), strict=True)
        return [tf.io.parse_tensor(array.tobytes(), spec.dtype) for array, spec in pairs]


def _of_any_size(spec: Any) -> Any:
    is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) if is_dense else spec


def flat_batch(element: Any) -> list[Any]:
    return graphs.tensors_in(tf.nest.map_structure(_or_none, element))


def _or_none(leaf: Any) -> Any:
    """Keras has an absent input travel as an empty Optional."""
    is_absent = isinstance(leaf, tf.experimental.Optional | tf.OptionalSpec)
    return None if is_absent or type(leaf).__name__ == "NoneTensorSpec" else leaf


def comparable(tensors: list[Any]) -> list[Any]:
    """Return what `checksum` takes: numbers as they are, and text as its shape and its bytes."""
    parts = (
        [tf.zeros(tf.shape(x), tf.bool), tf.io.serialize_tensor(x)] if x.dtype == tf.string else [x]
        for x in tensors
    )
    return [each for part in parts for each in part]


def checksum(*arrays: Any) -> int:
    total, contents = 0, list[tuple[Any, Any]]()
    for array in arrays:
        if isinstance(array, bytes):
            contents[-1] = contents[-1][0], array
        else:
            contents.append((array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
    for shape, content in contents:
        total = zlib.crc32(content, zlib.crc32(str(shape).encode(), total))
    return total


def chained(history: int, latest: int) -> int:
    """Add a batch's checksum to that of all the batches before it."""
    return zlib.crc32(latest.to_bytes(4), history)
