"""Traces a model's own `train_step` or `test_step` on a whole batch, as one device would run it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import Surveyor, call_step, inner_optimizers, overrides
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step import noise
from tfx_convoy.training.step.partition import markers
from tfx_convoy.training.step.per_replica import PerReplica
from tfx_convoy.training.step.tables import row_updates, summed_rows, updating_rows

Method = Literal["train_step", "test_step"]


def rows_in(spec: Any, rows: int) -> list[bool]:
    """Tell for each of a batch's tensors whether it is a dense one with all the rows."""
    return [
        isinstance(leaf, tf.TensorSpec) and leaf.shape.rank is not None and leaf.shape[:1] == [rows]
        for leaf in tf.nest.flatten(spec)
        for _ in graphs.tensors_in(leaf)
    ]


@dataclass(frozen=True)
class TracedStep:
    function: Any
    """Takes the batch's tensors, a factor for the learning rate, and the replica's number.

    It returns the loss, whether that and the gradients are finite, and the values of the logs.
    """
    spec: Any
    rows: int
    log_names: list[str]

    @property
    def has_rows(self) -> list[bool]:
        return rows_in(self.spec, self.rows)

    def of_batch(self, *, takes_number: bool = False) -> Any:
        """Return the function with no factor for the learning rate, by default as replica 0."""

        def step(*tensors: Any) -> Any:
            *batch, number = tensors if takes_number else (*tensors, tf.constant(0))
            return self.function(*batch, tf.constant(1.0), number)

        number = [tf.TensorSpec([], tf.int32)] if takes_number else []
        return graphs.trace(step, *graphs.tensors_in(self.spec), *number)


@dataclass
class Tracer:
    model: Any
    method: Method = "train_step"
    is_module: bool = False
    """A module's optimizer gets each of a table's rows once, and its loss is that of one step."""
    patches: Sequence[Callable[[], AbstractContextManager[Any]]] = ()
    parse: Callable[[Any], Any] | None = None
    """If given, the step takes records, of which this makes its inputs, labels and weights."""
    sliced: list[Any] = field(default_factory=list)
    """The weights of whose gradients a worker gets only a slice."""

    def trace(
        self,
        spec: Any,
        rows: int,
        surveyor: Surveyor | None = None,
        replica: Callable[..., Any] | None = None,
    ) -> TracedStep:
        """`replica` makes a `PerReplica` from its number, and lists the variables for that."""
        names: list[str] = []

        def step(*tensors: Any) -> list[Any]:
            *batch, factor, number = tensors
            self._gradients, self._losses = dict[int, Any](), list[Any]()
            self._graph = tf.compat.v1.get_default_graph()
            data = graphs.shaped_like(spec, batch)
            if self.parse:
                with markers.maps_of_rows():
                    data = keras.utils.pack_x_y_sample_weight(*self.parse(data))
            with contextlib.ExitStack() as stack:
                for patch in (*self.patches, *([surveyor.watching] if surveyor else ())):
                    stack.enter_context(patch())
                stack.enter_context(noise.from_the_runs_seed(number if replica else None))
                stack.enter_context(wrapping(tf.GradientTape, "gradient", self._gradient))
                stack.enter_context(updating_rows(are_summed=self.is_module))
                if self.is_module:
                    stack.enter_context(keras_internals.learning_rate_times(factor))
                    stack.enter_context(
                        keras_internals.noting_loss(self.model, self._losses.append)
                    )
                    stack.enter_context(wrapping(keras.Optimizer, "apply", _with_rows_summed))
                logs = self._per_replica(data, *replica(number)) if replica else self._call(data)
            loss = self._loss(logs)
            is_finite = self._is_finite(loss)
            if replica:
                is_finite = tf.equal(markers.sum_over_replicas(tf.cast(~is_finite, tf.float32)), 0)
            names[:] = logs
            return [loss, is_finite, *logs.values()]

        extras = tf.TensorSpec([], tf.float32), tf.TensorSpec([], tf.int32)
        graphs.STEPS.add(function := graphs.trace(step, *graphs.tensors_in(spec), *extras))
        return TracedStep(function, spec, rows, names)

    def _call(self, data: Any) -> dict[str, Any]:
        logs = call_step(self.model, self.method, data, is_strict=self.is_module)
        return {name: tf.convert_to_tensor(value) for name, value in numbers_in(logs).items()}

    def _per_replica(self, data: Any, replica: PerReplica, variables: list[Any]) -> Any:
        return replica.run(self._call, data, variables)

    def _gradient(
        self,
        own: Callable[..., Any],
        tape: Any,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        found = own(tape, target, sources, *args, **kwargs)
        if tf.compat.v1.get_default_graph() is not self._graph:
            return found
        pairs = zip(tf.nest.flatten(found), tf.nest.flatten(sources), strict=True)
        return tf.nest.pack_sequence_as(found, [self._marked(*pair) for pair in pairs])

    def _marked(self, gradient: Any, source: Any) -> Any:
        if not isinstance(variable := keras_internals.tf_variable(source), tf.Variable):
            return gradient
        if isinstance(gradient, tf.IndexedSlices):
            known = (
                self.is_module and self.model.optimizer and not overrides(self.model, "train_step")
            )
            if not known or id(variable) in row_updates([self.model.optimizer]):
                values, indices = map(markers.gradient, (gradient.values, gradient.indices))
                self._gradients[id(source)] = values
                return tf.IndexedSlices(values, indices, gradient.dense_shape)
            gradient = _dense(gradient, variable)  # Its replicas' parts may then be all-reduced.
        if isinstance(gradient, tf.Tensor):
            gradient = self._gradients[id(source)] = markers.gradient(gradient)
        return gradient

    def _loss(self, logs: dict[str, Any]) -> Any:
        is_seen = self._losses and not overrides(self.model, self.method)
        return tf.reduce_mean(tf.cast(self._losses[-1] if is_seen else loss_in(logs), tf.float32))

    def _is_finite(self, loss: Any) -> Any:
        # No worker sees all of a sliced gradient, but the sum of its entries shows a NaN too.
        checked = self._gradients | {
            id(each): tf.reduce_sum(self._gradients[id(each)].op.inputs[0]) for each in self.sliced
        }
        # A loss scaler expects overflows, and a step of the user's may deal with them too.
        is_scaled = hasattr(self.model.optimizer, "inner_optimizer")
        others = [] if is_scaled or overrides(self.model, self.method) else checked.values()
        verdicts = (tf.reduce_all(tf.math.is_finite(each)) for each in (loss, *others))
        return functools.reduce(tf.logical_and, verdicts)


def _dense(gradient: tf.IndexedSlices, variable: Any) -> Any:
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])


def _with_rows_summed(
    own: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    weights = trainable_variables or keras_internals.variables_known_to(optimizer)
    grads = list(grads)
    if any(isinstance(each, tf.IndexedSlices) for each in grads):
        if not optimizer.built and inner_optimizers(optimizer) == [optimizer]:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
        by_rows = row_updates([optimizer])
        for place, (gradient, weight) in enumerate(zip(grads, weights, strict=True)):
            if isinstance(gradient, tf.IndexedSlices):
                is_by_rows = id(keras_internals.tf_variable(weight)) in by_rows
                grads[place] = summed_rows(gradient) if is_by_rows else _dense(gradient, weight)
    return own(optimizer, grads, trainable_variables)


def numbers_in(logs: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (logs or {}).items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    try:
        return bool(tf.convert_to_tensor(value).dtype != tf.string)
    except (TypeError, ValueError):
        return False


def loss_in(logs: dict[str, Any]) -> Any:
    """Take `loss` or `total_loss`, or else the sum of the logs with loss in their name."""
    named = sorted(key for key in logs if key in ("loss", "total_loss"))[:1]
    named = named or [key for key in logs if "loss" in key]
    return sum(tf.reduce_mean(tf.cast(logs[key], tf.float32)) for key in named)
