"""One replica's endless stream of parsed batches."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training.data.order import DataOrder
from tfx_convoy.training.data.packed import PackedSplit, Records

_HANDOVER_RECORDS = 2048  # each handover from Python to tf.data has a fixed cost
_PREFETCHED_BATCHES = 4


def record_batches(
    data: PackedSplit, order: DataOrder, first_step: int, slots: range
) -> Iterator[Records]:
    """Yield serialized records in arrays of shape (some steps, slots)."""
    read = _remembering(data) if data.records <= order.span else data.read
    enough = max(len(slots), min(_HANDOVER_RECORDS, order.span * len(slots) // order.batch_size))
    pending = np.empty(0, object)
    for ids in order.record_ids(first_step, slots):
        pending = np.concatenate([pending, read(ids)])
        while len(pending) >= enough:
            ready, pending = np.split(pending, [enough - enough % len(slots)])
            yield ready.reshape(-1, len(slots))


def _remembering(data: PackedSplit) -> Callable[[NDArray[np.int64]], Records]:
    """Data that fits in one span is not read again in later epochs."""
    records = np.empty(data.records, object)
    known = np.zeros(data.records, bool)

    def read(ids: NDArray[np.int64]) -> Records:
        new = ids[~known[ids]]
        records[new], known[new] = data.read(new), True
        return records[ids]

    return read


class Feed:
    def __init__(self, parse: Callable[[Any], Any], batch_size: int) -> None:
        self.error: Exception | None = None
        """What the reader raised, which tf.data passes on only as text."""
        self._batches: Iterator[Records] = iter(())
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.threading.private_threadpool_size = 1
        unconverted = tf.autograph.experimental.do_not_convert

        def fetch(_: Any) -> Any:
            records = tf.numpy_function(self._next_records, [], tf.string)
            return tf.ensure_shape(records, [None, batch_size])

        # Not from_generator, which lowers malloc's trim threshold for the whole process.
        self._dataset = (
            tf.data.Dataset.from_tensors(0)
            .repeat()
            .map(unconverted(fetch))
            .prefetch(2)
            .unbatch()
            .map(unconverted(lambda batch: parse(batch)))
            .prefetch(_PREFETCHED_BATCHES)
            .with_options(options)
        )

    @property
    def batch_spec(self) -> Any:
        return self._dataset.element_spec

    def start(self, batches: Iterator[Records]) -> Any:
        self._batches = batches
        return iter(self._dataset)

    def _next_records(self) -> Records:
        try:
            return next(self._batches)
        except Exception as error:
            self.error = error
            raise
