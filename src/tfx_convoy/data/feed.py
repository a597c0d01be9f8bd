"""One lane's endless stream of parsed batches, each with the numbers of its records."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit, Records
from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.system import threads

_HANDOVER_RECORDS = 8192  # each handover from Python to tf.data has a fixed cost
_HANDOVER_SPANS = 1 / 4
_PREFETCHED_BATCHES = 4
_MOST_THREADS = 16  # Each holds a batch.
_KEEPS_STATE = re.compile(
    "PyFunc|Assign|ResourceScatter|Rng|Insert|Iterator"
    "|^(?!Stateless).*(Random|Normal|Multinomial|Sample)"
)
_REMEMBERED_BYTES = 64 << 20

Columns = list[NDArray[Any]]
"""Arrays with a row for each record."""
Read = Callable[[NDArray[np.int64]], Columns]


class Batching(Protocol):
    """How records become the batch of a step."""

    spec: FeatureSpec

    @property
    def only_picks(self) -> bool:
        """Whether a batch is just some of the features, with nothing computed from them."""

    def for_training(self, features: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Inputs, labels, and sample weights or None."""

    def parse_for_training(self, serialized: Any) -> tuple[Any, Any, Any]:
        """The same, from records."""


def handovers(read: Read, order: DataOrder, first_step: int, slots: range) -> Iterator[Columns]:
    """Yield the records' numbers and then their columns, shaped (some steps, slots, ...)."""
    rows = len(slots)
    fitting = min(_HANDOVER_RECORDS, int(_HANDOVER_SPANS * order.span * rows / order.batch_size))
    enough = max(1, fitting // rows) * rows
    pending: Columns = []
    for ids in order.record_ids(first_step, slots):
        new = [ids, *read(ids)]
        pending = (
            [np.concatenate(pair) for pair in zip(pending, new, strict=True)] if pending else new
        )
        while len(pending[0]) >= enough:
            yield [column[:enough].reshape(-1, rows, *column.shape[1:]) for column in pending]
            pending = [column[enough:] for column in pending]


def _with_nones(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _with_nones(inner) for key, inner in part.items()}
    if type(part) is tuple:
        return tuple(map(_with_nones, part)) or None
    return part


def _remembering(read: Read, records: int) -> Read:
    """Later epochs then neither read nor parse."""
    known = np.zeros(records, bool)
    kept: Columns = []

    def recall(ids: NDArray[np.int64]) -> Columns:
        new = ids[~known[ids]]
        if len(new) or not kept:
            columns = read(new)
            kept[:] = kept or [np.empty((records, *c.shape[1:]), c.dtype) for c in columns]
            for column, values in zip(kept, columns, strict=True):
                column[new] = values
            known[new] = True
        return [column.take(ids, axis=0) for column in kept]

    return recall


def _needs_order(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> bool:
    """Tell whether one batch may depend on those before it, as through noise or Python."""
    graph = tf.function(function, autograph=False).get_concrete_function(*specs).graph
    described = graph.as_graph_def()
    bodies = [described.node, *(each.node_def for each in described.library.function)]
    return any(_KEEPS_STATE.search(node.op) for body in bodies for node in body)


class Feed:
    """Numbers of a fixed shape are parsed many steps at a time. Anything else, batch by batch."""

    def __init__(self, features: Batching, slots: range) -> None:
        self.slots = slots
        """Its rows of the global batch."""
        self.rows = len(slots)
        self.error: Exception | None = None
        """What the reader raised, which tf.data passes on only as text."""
        self._streams: list[Iterator[Columns]] = []
        self._spec = spec = features.spec
        self._is_dense = all(
            isinstance(item, tf.io.FixedLenFeature) and item.dtype != tf.string
            for item in spec.values()
        )
        kinds = [(item.dtype, item.shape) for item in spec.values()] if self._is_dense else []
        kinds = [(tf.int64, []), *(kinds or [(tf.string, [])])]

        def fetch(stream: Any) -> tuple[Any, ...]:
            columns = tf.numpy_function(
                self._next_handover, [stream], [dtype for dtype, _ in kinds]
            )
            shapes = ([None, self.rows, *shape] for _, shape in kinds)
            return tuple(map(tf.ensure_shape, columns, shapes))

        def finish(ids: Any, *columns: Any) -> Any:
            if self._is_dense:
                batch = features.for_training(dict(zip(spec, columns, strict=True)))
            else:
                batch = features.parse_for_training(columns[0])
            # unbatch takes no None
            return ids, *keras.tree.map_structure(lambda x: () if x is None else x, batch)

        self._fetch, self._finish = map(tf.autograph.experimental.do_not_convert, (fetch, finish))
        self._is_ready = self._is_dense and features.only_picks
        self._threads = min(threads.of_a_worker(), _MOST_THREADS)
        specs = [tf.TensorSpec([self.rows, *shape], dtype) for dtype, shape in kinds]
        if self._threads > 1 and (self._is_ready or _needs_order(finish, specs)):
            self._threads = 1
        self._first = self._dataset(0)
        element_spec = self._first.element_spec
        self.iterator_spec = tf.data.IteratorSpec(element_spec)
        self.batch_spec = self.split(element_spec)[1]

    def _dataset(self, stream: int) -> Any:
        # Not from_generator, which lowers malloc's trim threshold for the whole process.
        dataset = tf.data.Dataset.from_tensors(stream).repeat().map(self._fetch)
        if self._is_ready:  # nothing is left to do for each step
            dataset = dataset.map(self._finish).prefetch(2).unbatch()
        else:
            calls = self._threads if self._threads > 1 else None
            dataset = dataset.prefetch(2).unbatch().map(self._finish, num_parallel_calls=calls)
            dataset = dataset.prefetch(_PREFETCHED_BATCHES)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.threading.private_threadpool_size = self._threads
        return dataset.with_options(options)

    @staticmethod
    def split(element: Any) -> tuple[Any, Any]:
        """The records' numbers, and the batch."""
        ids, *batch = element
        return ids, _with_nones(tuple(batch))

    def columns_of(self, records: Records) -> Columns:
        if not self._is_dense:
            return [records]
        with tf.device("CPU:0"):
            parsed = feature_lists.parse(tf.constant(records, tf.string), self._spec)
        return [parsed[key].numpy() for key in self._spec]

    def start(self, data: PackedSplit, order: DataOrder, first_step: int) -> Any:
        def read(ids: NDArray[np.int64]) -> Columns:
            return self.columns_of(data.read(ids))

        if self._is_dense:
            row = sum(math.prod(item.shape) * item.dtype.size for item in self._spec.values())
            fits = row * data.records <= _REMEMBERED_BYTES
        else:
            fits = data.records <= order.span
        reader = _remembering(read, data.records) if fits else read
        return self.iterate(handovers(reader, order, first_step, self.slots))

    def iterate(self, stream: Iterator[Columns]) -> Any:
        self._streams.append(stream)
        return iter(self._dataset(len(self._streams) - 1) if self._streams[1:] else self._first)

    def _next_handover(self, stream: int) -> Columns:
        try:
            return next(self._streams[stream])
        except Exception as error:
            self.error = self.error or error  # a prefetch asks again, and finds the stream ended
            raise
