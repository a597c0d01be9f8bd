"""Batches of one size that follow each other, and how their rows get to the workers."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.model import plain_data

Arrays = list[NDArray[Any]]
EVERYONE = -1


class Cut(NamedTuple):
    """The rows that a step needs."""

    rows: tuple[range, ...]
    """They are listed by rank."""
    has_rows: tuple[bool, ...]
    """It tells for each of a batch's tensors whether it is cut."""


@dataclass
class Batches:
    spec: Any
    """It is as the dataset declares it."""
    lengths: tuple[int, ...]
    """For each of the spec's leaves, it has the length of the first axis, or else 0."""
    checksums: list[int]
    owners: list[int]
    """Each batch has been made by one rank, or all of them by EVERYONE."""
    made: list[Arrays | None]
    """It has None for the batches of other workers."""
    differ: bool
    """Whether the workers had read different ones, so that the chief's count."""
    done: int = 0
    _dealt: dict[Cut, list[Any]] = field(default_factory=dict)

    @property
    def left(self) -> int:
        return len(self.checksums) - self.done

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

    def dealt(self, workers: Reducer, cut: Cut) -> list[Any]:
        """Return two tensors for each of a batch's: this worker's values of all, and their shapes.

        It is an exchange the first time.
        """
        if cut not in self._dealt:
            parts = zip(*self._parts(workers, cut), strict=True)
            self._dealt = {cut: [tf.convert_to_tensor(*_joined(each)) for each in parts]}
        return self._dealt[cut]

    def _parts(self, workers: Reducer, cut: Cut) -> list[Arrays]:
        own = [
            x for x, n in zip(self.made, self.owners, strict=True) if x and n in (-1, workers.rank)
        ]
        kept = _packed(own, cut, workers.rank)
        if self.owners[0] == EVERYONE:
            return [kept]
        ranks = range(workers.size)
        taken = exchanged(
            workers, [[] if n == workers.rank else _packed(own, cut, n) for n in ranks]
        )
        return [kept if n == workers.rank else taken[n] for n, _ in itertools.groupby(self.owners)]

    def row_checksums(self, workers: Reducer, place: int) -> NDArray[np.uint64]:
        """Return them for one batch, on every worker. Only the dense tensors count."""
        rows, owner = self.rows, max(0, self.owners[place])
        digests = [hashlib.blake2b(digest_size=8) for _ in range(rows)]
        arrays = iter(self.made[place] or ())
        for spec, length in zip(tf.nest.flatten(self.spec), self.lengths, strict=True):
            found = [*itertools.islice(arrays, len(graphs.tensors_in(spec)))]
            if found and isinstance(spec, tf.TensorSpec) and length == rows:
                for digest, row in zip(digests, found[0].reshape(rows, -1), strict=True):
                    digest.update(b"\0".join(row) if row.dtype.hasobject else row.tobytes())
        own = np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint64)
        return workers.broadcast(own, owner)


def measurer(spec: Any) -> Callable[[Arrays], list[int]]:
    """Return a function that gives a batch's `lengths`."""
    leaves = tf.nest.flatten(spec)
    starts = [0, *itertools.accumulate(len(graphs.tensors_in(leaf)) for leaf in leaves)]

    def of(leaf: Any, start: int) -> Callable[[Arrays], int]:
        if isinstance(leaf, tf.RaggedTensorSpec) and leaf.ragged_rank:
            return lambda arrays: len(arrays[start + 1]) - 1
        if isinstance(leaf, tf.SparseTensorSpec):
            return lambda arrays: int(arrays[start + 2][:1].sum())
        return lambda arrays: len(arrays[start]) if leaf is not None and arrays[start].ndim else 0

    measures = [*map(of, leaves, starts)]
    return lambda arrays: [measure(arrays) for measure in measures]


def _packed(batches: list[Arrays], cut: Cut, rank: int) -> Arrays:
    rows, packed = slice(cut.rows[rank].start, cut.rows[rank].stop), []
    for arrays, is_cut in zip(zip(*batches, strict=True), cut.has_rows, strict=False):
        own = [each[rows] for each in arrays] if is_cut else arrays
        packed += [np.concatenate(own, axis=None), np.array([x.shape for x in own], np.int64)]
    return packed


def _joined(parts: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], tf.DType]:
    whole = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return whole, tf.as_dtype(whole.dtype)


def exchanged(workers: Reducer, for_each: list[Arrays]) -> list[Arrays]:
    """Send each rank its arrays, and return those from each."""
    messages = [plain_data.to_bytes([*map(_as_numbers, arrays)]) for arrays in for_each]
    sizes = workers.all_gather(np.array([*map(len, messages)]))
    rows = np.empty((workers.size, -(-sizes.max() // 8)), np.int64)
    for row, message in zip(rows.view(np.uint8), messages, strict=True):
        row[: len(message)], row[len(message) :] = np.frombuffer(message, np.uint8), 0
    taken = zip(workers.all_to_all(rows).view(np.uint8), sizes[:, workers.rank], strict=True)
    return [[*map(_as_sent, plain_data.from_bytes(row[:n].tobytes()))] for row, n in taken]


def _as_numbers(array: NDArray[Any]) -> Any:
    if not array.dtype.hasobject:
        return array
    return [np.frombuffer(tf.io.serialize_tensor(tf.constant(array, tf.string)).numpy(), np.uint8)]


def _as_sent(value: Any) -> NDArray[Any]:
    is_text = isinstance(value, list)
    return np.asarray(tf.io.parse_tensor(value[0].tobytes(), tf.string) if is_text else value)
