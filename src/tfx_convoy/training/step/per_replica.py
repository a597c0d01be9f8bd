"""Gives a step the meaning that it has under a real `tf.distribute` strategy.

It runs on each replica's rows, and its optimizer adds up the gradients. A program that was written
for a strategy may count on that, as by dividing its loss by the number of replicas.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy import replica_context
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.patching import replacing, wrapping
from tfx_convoy.training.step.partition.markers import sum_over_replicas


class PerReplica:
    """It serves one trace, which all replicas with that many rows share."""

    def __init__(self, model: Any, slots: list[range], rows: int, number: Any) -> None:
        self._model, self._slots, self._rows, self.number = model, slots, rows, number
        self._graph = tf.compat.v1.get_default_graph()
        self._update_ops: set[Any] = set()
        self._is_updating = False

    def run(self, step: Callable[[Any], Any], batch: Any, variables: list[tf.Variable]) -> Any:
        """Return the logs. `variables` are those that the step may write from its own rows."""
        before = [variable.read_value() for variable in variables]
        with self._as_replica():
            logs = step(tf.nest.map_structure(self._own_rows, batch))
        others = (op for op in self._graph.get_operations() if op not in self._update_ops)
        written = graphs.handles_written(self._graph, others)
        for variable, old in zip(variables, before, strict=True):
            if id(variable.handle) in written:
                self._aggregate(variable, old)
        metrics = self._model.get_metrics_result()
        return {k: metrics[k] if k in metrics else self._of_first(v) for k, v in logs.items()}

    def _own_rows(self, leaf: Any) -> Any:
        if leaf is None or leaf.shape[:1] != [self._slots[-1].stop]:
            return leaf
        first = tf.gather([each.start for each in self._slots], self.number)
        if isinstance(leaf, tf.SparseTensor):
            begin = tf.cast([first, *[0] * (leaf.shape.rank - 1)], tf.int64)
            return tf.sparse.slice(leaf, begin, tf.concat([[self._rows], leaf.dense_shape[1:]], 0))
        own = leaf[first : first + self._rows]
        is_dense = isinstance(own, tf.Tensor)
        return tf.ensure_shape(own, [self._rows, *leaf.shape[1:]]) if is_dense else own

    def _of_first(self, value: Any) -> Any:
        return sum_over_replicas(tf.where(tf.equal(self.number, 0), value, tf.zeros_like(value)))

    def _aggregate(self, variable: tf.Variable, before: Any) -> None:
        now, kinds = variable.read_value(), tf.VariableAggregation
        if variable.aggregation == kinds.SUM:
            variable.assign(before + sum_over_replicas(now - before))
        elif variable.aggregation != kinds.ONLY_FIRST_REPLICA and now.dtype.is_floating:
            variable.assign(before + sum_over_replicas(now - before) / len(self._slots))
        else:
            variable.assign(self._of_first(now))

    def _all_gather(self, tensor: Any, axis: int = 0) -> Any:
        tensor = tf.experimental.numpy.swapaxes(tensor, 0, axis) if axis else tensor
        count = tf.shape(tensor)[0]
        if graphs.is_for_xla():  # It must know the sizes, and a mesh's replicas all have the same.
            first, total = self.number * count, len(self._slots) * count
        else:
            counts = sum_over_replicas(tf.scatter_nd([[self.number]], [count], [len(self._slots)]))
            first, total = tf.reduce_sum(counts[: self.number]), tf.reduce_sum(counts)
        places = first + tf.range(count)
        whole = sum_over_replicas(tf.math.unsorted_segment_sum(tensor, places, total))
        return tf.experimental.numpy.swapaxes(whole, 0, axis) if axis else whole

    def _all_reduce(self, value: Any, *, is_mean: bool = False) -> Any:
        if isinstance(value, tf.IndexedSlices):
            values, indices = map(self._all_gather, (value.values, value.indices))
            return tf.IndexedSlices(
                values / len(self._slots) if is_mean else values, indices, value.dense_shape
            )
        total = None if value is None else sum_over_replicas(value)
        return total / len(self._slots) if is_mean and total is not None else total

    @contextlib.contextmanager
    def _as_replica(self) -> Iterator[None]:
        library = keras_internals.library_of(self._model)

        def all_reduce(_: Any, kind: Any, value: Any, options: Any = None) -> Any:
            if self._is_updating and library is keras:
                return value
            is_mean = str(kind).upper().endswith("MEAN")
            return tf.nest.map_structure(lambda x: self._all_reduce(x, is_mean=is_mean), value)

        def all_gather(_: Any, value: Any, axis: int, options: Any = None) -> Any:
            return tf.nest.map_structure(lambda each: self._all_gather(each, axis), value)

        def update(
            own: Callable[..., Any], optimizer: Any, grads: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if library is keras and not self._is_updating:
                # Keras 3 would clip first, and a loss scaler would decide on each replica alone.
                grads = [*map(self._all_reduce, grads)]
            first = len(self._graph.get_operations())
            with replacing(self, "_is_updating", True):
                result = own(optimizer, grads, *args, **kwargs)
            self._update_ops.update(self._graph.get_operations()[first:])
            return result

        strategy, context = tf.distribute.get_strategy(), tf.distribute.get_replica_context()
        with contextlib.ExitStack() as stack:
            for owner, name, value in (
                (type(strategy), "num_replicas_in_sync", len(self._slots)),
                (type(context), "replica_id_in_sync_group", self.number),
                (type(context), "all_reduce", all_reduce),
                (type(context), "all_gather", all_gather),
                (replica_context, "gather", lambda x: all_gather(None, x, 0)),
            ):
                stack.enter_context(replacing(owner, name, value))
            for kind, name in keras_internals.update_methods(library):
                stack.enter_context(wrapping(kind, name, update))
            yield
