"""While a step is traced, has each replica call a layer on its own rows, and gathers the outputs.

Outside those calls every tensor is the same on all replicas, and is what one device would hold.
So any loss, metric or `train_step` works as it is, and only the layers' work is shared out.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import keras
import tensorflow as tf

from tfx_convoy import replica_context
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.split import lookups, noise
from tfx_convoy.training.split.check import Split
from tfx_convoy.training.split.lookups import Lookup
from tfx_convoy.training.split.rows import Rows, batches_in, cut, with_attached
from tfx_convoy.training.step.objective import global_moments
from tfx_convoy.training.step.per_row.exchange import change_to_merge
from tfx_convoy.training.step.tables import LARGE_TABLE, row_updates, summed_rows, updating_rows

Tables = Literal["summed", "sliced"]
"""A table's gradient: with repeated rows added up, or just as one device's."""


class UnsplittableError(Exception):
    """The message says what the step does that a split call cannot take."""


class Splitter:
    def __init__(
        self, rows: Rows, survey: Survey, splits: dict[int, Split], tables: Tables
    ) -> None:
        self.calls = 0
        self._rows = rows
        self._splits = {id(survey.layers[number]): split for number, split in splits.items()}
        self._written = survey.written_in_layers
        self._library = survey.library
        self._tables = tables
        self._by_rows = row_updates(survey.optimizers) if tables == "summed" else {}
        self._graph = tf.compat.v1.get_default_graph()
        self._is_inside = self._is_in_gradient = False
        self._gradients_taken = self._exchanges_inside = 0
        self._local: dict[str, str] = {}
        """The tensors that differ between replicas, with the layer that has made each."""
        self._ours: set[str] = set()
        """The ops that may use those."""
        self._lookups: dict[str, dict[int, Lookup]] = {}
        """For each op of a split call, how that call uses each table, by its handle's id."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with (
            wrapping(self._library.layers.Layer, "__call__", self._call),
            wrapping(tf.GradientTape, "gradient", self._gradient),
            keras_internals.finding_attached_logits(self._library),
            updating_rows(are_summed=self._tables == "summed"),
        ):
            yield
        for op in self._graph.get_operations() if self.calls else ():
            for tensor in () if op.name in self._ours else op.inputs:
                if layer := self._local.get(tensor.name):
                    raise UnsplittableError(
                        f"a tensor from inside {layer} is used outside it; return it as an output"
                    )

    @property
    def _is_in_step(self) -> bool:
        return tf.compat.v1.get_default_graph() is self._graph

    @contextlib.contextmanager
    def _own_ops(self) -> Iterator[Callable[[], list[Any]]]:
        first = len(self._graph.get_operations())
        yield lambda: self._graph.get_operations()[first:]
        self._ours |= {op.name for op in self._graph.get_operations()[first:]}

    def _call(self, call: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        split, rows = self._splits.get(id(layer)), self._rows
        is_due = split and self._is_in_step and not self._is_inside
        if not (split and is_due and (batches := batches_in((args, kwargs), rows.batch_size))):
            return call(layer, *args, **kwargs)
        self.calls += 1
        with self._own_ops() as ops_so_far:
            before = [variable.read_value() for variable in self._written]
            earlier = [loss for each in keras_internals.added_losses(layer) for loss in each]
            args, kwargs = cut((args, kwargs), batches * rows.start, batches * rows.count)
            with self._inside(layer, split, batches):
                outputs = call(layer, *args, **kwargs)
            self._note_local(ops_so_far(), layer)
            weights = [keras_internals.tf_variable(each) for each in layer.trainable_weights]
            kinds = {id(weights[place].handle): kind for place, kind in split.lookups.items()}
            self._lookups |= {op.name: kinds for op in ops_so_far()}
            written = graphs.handles_written(self._graph, ops_so_far())
            pairs = zip(self._written, before, strict=True)
            self._merge([pair for pair in pairs if id(pair[0].handle) in written])
            added = [
                (each, place)
                for each in keras_internals.added_losses(layer)
                for place, loss in enumerate(each)
                if not any(loss is old for old in earlier)
            ]
            return self._join(outputs, split, batches, added)

    @contextlib.contextmanager
    def _inside(self, layer: keras.Layer, split: Split, batches: int) -> Iterator[None]:
        rows, exchanges_before = self._rows, self._exchanges_inside
        nested = UnsplittableError(
            f"{layer.name} uses all_gather or BatchNorm inside a tf.function or a loop; move it out"
        )

        def total(tensor: Any) -> Any:
            if not self._is_in_step:
                raise nested
            self._exchanges_inside += 1
            return rows.sum([tensor])[0]

        def gather(tensors: Any) -> Any:
            def one(tensor: Any) -> Any:
                return total(rows.among_zeros(tensor, tensor.shape[0] // rows.count))

            return keras.tree.map_structure(lambda each: with_attached(one, each), tensors)

        token, self._is_inside = replica_context.gatherer.set(gather), True
        try:
            with (
                noise.for_own_rows(rows, batches),
                keras_internals.moments_from(
                    lambda _, __, *given: global_moments(total, *given), self._library
                ),
            ):
                yield
        finally:
            replica_context.gatherer.reset(token)
            self._is_inside = False
        if split.exchanges and self._exchanges_inside == exchanges_before:  # an old trace has run
            raise nested

    def _note_local(self, ops: list[Any], layer: keras.Layer) -> None:
        tainted = {self._rows.start.name}
        for op in ops:
            if any(tensor.name in tainted for tensor in op.inputs):
                tainted |= {tensor.name for tensor in op.outputs}
        self._local |= dict.fromkeys(tainted - {self._rows.start.name}, layer.name)

    def _merge(self, written: list[tuple[Any, Any]]) -> None:
        """State such as BatchNorm's, which each replica has updated."""
        rows = self._rows
        changes = [
            change_to_merge(v, old, rows.share, rows.replica, _exact_for(v.dtype))
            for v, old in written
        ]
        for (variable, old), change in zip(written, rows.sum(changes), strict=True):
            change = change if old.dtype.is_floating else tf.round(change)
            if old.dtype == tf.bool:
                variable.assign(tf.cast(old, change.dtype) + change > 0)
            else:
                variable.assign(old + tf.cast(change, old.dtype))

    def _join(
        self, outputs: Any, split: Split, batches: int, added: list[tuple[list[Any], int]]
    ) -> Any:
        rows, flat = self._rows, keras.tree.flatten(outputs)
        parts = {
            id(tensor): self._summand(tensor, batches if has_rows else None)
            for output, has_rows in zip(flat, split.has_rows, strict=True)
            for tensor in _sent_for(output)
        }
        losses = [tf.reduce_sum(each[place]) * rows.share for each, place in added]
        totals = iter(rows.sum([*parts.values(), *losses], self._backward()))
        received = {key: next(totals) for key in parts}
        for each, place in added:
            each[place] = next(totals)
        return keras.tree.pack_sequence_as(outputs, [_rebuilt(each, received) for each in flat])

    def _summand(self, tensor: Any, batches: int | None) -> Any:
        """What adds up over the replicas to one device's tensor. Without `batches`, to a mean."""
        rows = self._rows
        if batches:
            own = tf.ensure_shape(tensor, [batches * rows.count, *tensor.shape[1:]])
            return rows.among_zeros(own, batches)
        if tensor.dtype.is_floating:
            return tensor * rows.share
        return tf.where(rows.replica == 0, tensor, tf.zeros_like(tensor))

    def _backward(self) -> Callable[[list[Any]], list[Any]]:
        so_far = self.calls, self._gradients_taken

        def backward(gradients: list[Any]) -> list[Any]:
            if not (self._is_in_gradient and self._is_in_step):
                raise UnsplittableError("it takes a gradient other than by tape.gradient")
            if so_far == (self.calls, self._gradients_taken):
                # All that came later was alike on each replica, but for the seed of its share.
                return [gradient / self._rows.share for gradient in gradients]
            return self._rows.sum(gradients)

        return backward

    def _gradient(
        self,
        gradient: Callable[..., Any],
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_inside or self._is_in_gradient or not self._is_in_step:
            return gradient(tape, target, sources, output_gradients, *args, **kwargs)
        if not self.calls:
            found = gradient(tape, target, sources, output_gradients, *args, **kwargs)
            pairs = zip(tf.nest.flatten(found), tf.nest.flatten(sources), strict=True)
            return tf.nest.pack_sequence_as(found, [self._for_update(*pair) for pair in pairs])
        targets = [tf.convert_to_tensor(each) for each in tf.nest.flatten(target)]
        given = [None] * len(targets) if output_gradients is None else output_gradients
        with self._own_ops():
            seeds = [
                (tf.ones_like(each) if seed is None else seed) * self._rows.share
                for each, seed in zip(targets, tf.nest.flatten(given), strict=True)
            ]
            self._is_in_gradient = True
            found = gradient(tape, targets, sources, seeds, *args, **kwargs)
            self._is_in_gradient = False
            self._gradients_taken += 1
            return tf.nest.pack_sequence_as(found, self._sum_gradients(found, sources))

    def _is_by_rows(self, source: Any) -> bool:
        return id(keras_internals.tf_variable(source)) in self._by_rows

    def _for_update(self, gradient: Any, source: Any) -> Any:
        if self._tables == "sliced" or not isinstance(gradient, tf.IndexedSlices):
            return gradient
        if self._is_by_rows(source):
            return summed_rows(gradient)
        return tf.ensure_shape(_dense(gradient), source.shape)

    def _lookup_of(self, source: Any) -> Lookup:
        """Outside the split calls, each replica makes the lookup that one device would."""
        variable = keras_internals.tf_variable(source)
        if self._tables == "summed" or not isinstance(variable, tf.Variable):
            return "by row"
        key = id(variable.handle)
        handles = [inner for outer, inner in self._graph.captures if id(outer) == key]
        ops = [op for handle in handles for op in lookups.lookups_of(handle)]
        inside = [op for op in ops if op.name in self._lookups]
        kinds = {lookups.settled(self._lookups[op.name].get(key, "mixed"), inside) for op in inside}
        if any(op.name not in self._ours for op in ops):
            kinds.add("shared")
        if len(kinds) != 1 or "mixed" in kinds:
            name = variable.name.removesuffix(":0")
            raise UnsplittableError(f"it looks up {name} both for each row and for the whole batch")
        return kinds.pop()

    def _sum_gradients(self, found: Any, sources: Any) -> list[Any]:
        gradients = tf.nest.flatten(found)
        dense = {}
        for place, (each, source) in enumerate(
            zip(gradients, tf.nest.flatten(sources), strict=True)
        ):
            is_large = (tf.TensorShape(source.shape).num_elements() or 0) >= LARGE_TABLE
            stays_sliced = self._tables == "sliced" or self._is_by_rows(source)
            if isinstance(each, tf.IndexedSlices) and (stays_sliced or is_large):
                whole = lookups.joined(each, self._lookup_of(source), self._rows)
                gradients[place] = self._for_update(whole, source)
            elif each is not None:
                dense[place] = tf.ensure_shape(_dense(each), source.shape)
        for place, total in zip(dense, self._rows.sum(list(dense.values())), strict=True):
            gradients[place] = total
        return list(gradients)


def _sent_for(output: Any) -> list[Any]:
    """Probabilities are made again from their logits, which have to travel anyway."""
    is_sent = output is not None and not keras_internals.activation_of(output)
    return [output] * is_sent + [*keras_internals.attached_to(output).values()]


def _rebuilt(output: Any, received: dict[int, Any]) -> Any:
    if kind := keras_internals.activation_of(output):
        whole = keras_internals.ACTIVATIONS[kind](received[id(output.op.inputs[0])])
    else:
        whole = received.get(id(output))
    attached = keras_internals.attached_to(output)
    return keras_internals.attach(whole, {name: received[id(x)] for name, x in attached.items()})


def _exact_for(dtype: Any) -> Any:
    return tf.float32 if dtype.is_floating and dtype.size <= 4 else tf.float64


def _dense(gradient: Any) -> Any:
    """With a table's repeated rows added up, which makes it the same for any split."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])
