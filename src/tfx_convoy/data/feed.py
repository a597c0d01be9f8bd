"""Gives one lane an endless stream of parsed batches, with the numbers of their records."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.data.layout import layout_for
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit, Records
from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.data.sources.feature_lists import Parsed
from tfx_convoy.system import threads

_HANDOVER_RECORDS = 8192  # Each handover from Python to tf.data has a fixed cost.
_HANDOVER_SPANS = 1 / 4
_PREFETCHED_BATCHES = 4
_MOST_THREADS = 16  # Each holds a batch.
_KEEPS_STATE = re.compile(
    "PyFunc|Assign|ResourceScatter|Rng|Insert|Iterator"
    "|^(?!Stateless).*(Random|Normal|Multinomial|Sample)"
)
_REMEMBERED_BYTES = 64 << 20

Columns = list[NDArray[Any]]
"""They are arrays with a row for each record."""
Read = Callable[[NDArray[np.int64]], Columns]
TrainingBatch = tuple[Any, Any, Any]
"""It has the inputs, the labels, and the sample weights or None, each as the model nests it."""
Kinds = list[tuple[tf.DType, list[int]]]
ToFeatures = Callable[[Sequence[tf.Tensor]], Parsed]


class Batching(Protocol):
    """How records become the batch of a step."""

    spec: FeatureSpec

    @property
    def only_picks(self) -> bool:
        """Tell whether a batch is just some of the features, with nothing computed from them."""

    def for_training(self, features: Parsed) -> TrainingBatch: ...

    def read(self, serialized: tf.Tensor) -> Parsed:
        """Parse records into features."""

    def with_rows_told(self, batch: TrainingBatch, rows: int) -> TrainingBatch:
        """Give the number of rows to those inputs whose trace has lost it."""


def _in_pieces(
    read: Callable[[NDArray[np.int64]], list[Any]], order: DataOrder, first_step: int, slots: range
) -> Iterator[list[Any]]:
    """Yield the records' numbers and what `read` makes of them, for some whole steps at a time."""
    rows = len(slots)
    fitting = min(_HANDOVER_RECORDS, int(_HANDOVER_SPANS * order.span * rows / order.batch_size))
    enough = max(1, fitting // rows) * rows
    pending: list[Any] = []
    for ids in filter(len, order.record_ids(first_step, slots)):
        new = [ids, *read(ids)]
        if pending:
            lacking = enough - len(pending[0])
            pending = [_joined(old, more[:lacking]) for old, more in zip(pending, new, strict=True)]
            if len(pending[0]) < enough:
                continue
            yield pending
            new = [column[lacking:] for column in new]
        while len(new[0]) >= enough:
            yield [column[:enough] for column in new]
            new = [column[enough:] for column in new]
        pending = new if len(new[0]) else []


def _joined(first: Any, second: Any) -> Any:
    return (np if isinstance(first, np.ndarray) else first).concatenate([first, second])


def handovers(read: Read, order: DataOrder, first_step: int, slots: range) -> Iterator[Columns]:
    """Yield the records' numbers and then their columns, shaped (some steps, slots, ...)."""
    for piece in _in_pieces(read, order, first_step, slots):
        yield [column.reshape(-1, len(slots), *column.shape[1:]) for column in piece]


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


class RecordFeed:
    """Numbers of a fixed shape are parsed many steps at a time. Anything else, batch by batch."""

    def __init__(self, features: Batching, slots: range) -> None:
        self.slots = slots
        """They are its rows of the global batch."""
        self.rows = len(slots)
        self.error: Exception | None = None
        """It is what the reader raised, which tf.data passes on only as text."""
        self._streams: list[Iterator[Columns]] = []
        self._features, self._spec = features, features.spec
        self._is_dense = all(
            isinstance(item, tf.io.FixedLenFeature) and item.dtype != tf.string
            for item in self._spec.values()
        )
        self._parsed = self._stages(*self._form_of_records())
        self._first = self._parsed(0)
        element_spec = self._first.element_spec
        self.iterator_spec = tf.data.IteratorSpec(element_spec)
        self.batch_spec = self.split(element_spec)[1]

    def _form_of_records(self) -> tuple[Kinds, ToFeatures]:
        if not self._is_dense:
            return [(tf.string, [self.rows])], lambda arrays: self._features.read(arrays[0])
        kinds = [(item.dtype, [self.rows, *item.shape]) for item in self._spec.values()]
        return kinds, lambda arrays: dict(zip(self._spec, arrays, strict=True))

    def _stages(self, kinds: Kinds, to_features: ToFeatures) -> Callable[[int], tf.data.Dataset]:
        """Return what makes the dataset for a stream, whose steps have arrays of these kinds."""
        kinds, features = [(tf.int64, [self.rows]), *kinds], self._features

        def fetch_steps(stream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            types = [dtype for dtype, _ in kinds]
            arrays = tf.numpy_function(self._next_handover, [stream], types)
            return tuple(map(tf.ensure_shape, arrays, ([None, *shape] for _, shape in kinds)))

        def finish_step(ids: tf.Tensor, *arrays: tf.Tensor) -> Any:
            batch = features.for_training(to_features(arrays))
            batch = batch if self._is_dense else features.with_rows_told(batch, self.rows)
            # `unbatch` takes no None.
            return ids, *keras.tree.map_structure(lambda x: () if x is None else x, batch)

        fetch, finish = map(tf.autograph.experimental.do_not_convert, (fetch_steps, finish_step))
        is_ready = self._is_dense and features.only_picks  # Nothing is left to do for each step.
        cores = min(threads.of_a_worker(), _MOST_THREADS)
        specs = [tf.TensorSpec(shape, dtype) for dtype, shape in kinds]
        if cores > 1 and (is_ready or _needs_order(finish, specs)):
            cores = 1

        def dataset_for(stream: int) -> tf.data.Dataset:
            # `from_generator` would lower malloc's trim threshold for the whole process.
            dataset = tf.data.Dataset.from_tensors(stream).repeat().map(fetch)
            if is_ready:
                dataset = dataset.map(finish).prefetch(2).unbatch()
            else:
                calls = cores if cores > 1 else None
                dataset = dataset.prefetch(2).unbatch().map(finish, num_parallel_calls=calls)
                dataset = dataset.prefetch(_PREFETCHED_BATCHES)
            options = tf.data.Options()
            options.autotune.enabled = False
            options.experimental_optimization.apply_default_optimizations = False
            options.threading.private_threadpool_size = cores
            return dataset.with_options(options)

        return dataset_for

    @staticmethod
    def split(element: Any) -> tuple[Any, Any]:
        """Return the records' numbers, and the batch."""
        ids, *batch = element
        return ids, _with_nones(tuple(batch))

    def columns_of(self, records: Records) -> Columns:
        if not self._is_dense:
            return [records]
        with tf.device("CPU:0"):
            parsed = feature_lists.parse(tf.constant(records, tf.string), self._spec)
        return [parsed[key].numpy() for key in self._spec]

    def start(self, data: PackedSplit, order: DataOrder, first_step: int) -> tf.data.Iterator:
        if data.layout and data.layout == layout_for(self._spec):
            return self._start_on_columns(data, order, first_step)

        def read(ids: NDArray[np.int64]) -> Columns:
            return self.columns_of(data.read(ids))

        if self._is_dense:
            row = sum(math.prod(item.shape) * item.dtype.size for item in self._spec.values())
            fits = row * data.records <= _REMEMBERED_BYTES
        else:
            fits = data.records <= order.span
        reader = _remembering(read, data.records) if fits else read
        return self.iterate(handovers(reader, order, first_step, self.slots))

    def _start_on_columns(
        self, data: PackedSplit, order: DataOrder, first_step: int
    ) -> tf.data.Iterator:
        from tfx_convoy.data.parquet.pages import Layout
        from tfx_convoy.data.tensors import ColumnBatcher

        layout = Layout(data.layout or [])
        tensors = ColumnBatcher(self._spec, layout, self.rows)
        everything = functools.cache(lambda: data.read_rows(np.arange(data.records), layout))

        def read(ids: NDArray[np.int64]) -> list[Any]:
            is_small = data.records <= order.span
            return [everything().take(ids) if is_small else data.read_rows(ids, layout)]

        self._streams.append(
            [ids.reshape(-1, self.rows), *tensors.arrays(rows)]
            for ids, rows in _in_pieces(read, order, first_step, self.slots)
        )
        return iter(self._stages(tensors.kinds, tensors.features)(len(self._streams) - 1))

    def iterate(self, stream: Iterator[Columns]) -> tf.data.Iterator:
        self._streams.append(stream)
        return iter(self._parsed(len(self._streams) - 1) if self._streams[1:] else self._first)

    def _next_handover(self, stream: int) -> Columns:
        try:
            return next(self._streams[stream])
        except Exception as error:
            self.error = self.error or error  # A prefetch asks again, and finds the stream ended.
            raise
