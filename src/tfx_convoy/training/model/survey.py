"""Traces the model's step once on a global batch, which builds it, and notes what it touches.

Nothing is run, so no variable changes.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import function_internals, graphs, keras_internals
from tfx_convoy.training.model import per_row
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.patching import wrapping

_OVERRIDABLE = ("train_step", "compute_loss", "compute_metrics")


@dataclass
class Survey:
    library: ModuleType = keras
    traced: Any = None
    """The function that it has traced. On a mesh, that only parses the records."""
    captured: list[tf.Variable] = field(default_factory=list)
    """Every variable that a step or `inputs_fn` uses, oldest first, but for the generators'."""
    tensors: list[Any] = field(default_factory=list)
    """All that it takes from outside, oldest first: variables' handles, tables, large constants."""
    written_in_layers: list[tf.Variable] = field(default_factory=list)
    """The variables that a layer's call may change, but for trainable weights."""
    generators: list[tf.Variable] = field(default_factory=list)
    """The states of the seed generators."""
    layers: list[keras.Layer] = field(default_factory=list)
    """In the order of their first calls, which numbers them alike in every process."""
    outermost_calls: dict[int, Any] = field(default_factory=dict)
    """By that number, the specs of the arguments of a layer that the step itself calls."""
    optimizers: list[keras.Optimizer] = field(default_factory=list)
    log_shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of a step that makes logs of its own."""
    needs_whole_batch: str | None = None
    """Why no replica can compute its part of the loss and the metrics alone."""


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def run_step(step: Callable[[Any], Any], batch: tuple[Any, Any, Any]) -> Any:
    return call_step(step, keras.utils.pack_x_y_sample_weight(*batch))


def call_step(step: Callable[[Any], Any], data: Any, library: ModuleType = keras) -> Any:
    """Call a `train_step` or a `test_step` as `fit` does, but never as a graph of its own."""
    is_traced_by_keras_2 = library is not keras and not tf.executing_eagerly()
    if isinstance(step, tf.types.experimental.PolymorphicFunction) or is_traced_by_keras_2:
        step = keras_internals.inlined(step)
    logs = step(data)
    return _flattened(logs) if isinstance(logs, dict) else logs


def _flattened(logs: dict[str, Any]) -> dict[str, Any]:
    """As Keras shows them. The compiled metrics' result is a dict of its own."""
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        flat |= _flattened(value) if isinstance(value, dict) else {name: value}
    return flat


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that have a learning rate."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def is_known_to_compile(optimizer: keras.Optimizer, weights: list[Any]) -> bool:
    """Whether all of the update is Keras's own code, which XLA takes."""
    parts = optimizer, keras_internals.rate_setting(optimizer)
    return (
        all(type(part).__module__.startswith("keras.") for part in parts)
        and inner_optimizers(optimizer) == [optimizer]
        and not any(getattr(weight, "constraint", None) for weight in weights)
    )


def _build_optimizer(model: keras.Model) -> None:
    with tf.init_scope():
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)


def survey_model(model: keras.Model, features: Features, rows: int, *, evaluates: bool) -> Survey:
    is_whole = all(layer.built for layer in keras_internals.layers_of(model))
    if is_whole and model.trainable_weights and not overrides(model, "train_step"):
        _build_optimizer(model)  # a trace that makes variables is done twice
    surveyor = _RecordSurveyor(model, features, evaluates=evaluates)
    survey = surveyor.watch(surveyor.visit, tf.TensorSpec([rows], tf.string))
    own = [state.value for state in keras_internals.seed_states(model)]
    survey.generators = list({id(each): each for each in own + survey.generators}.values())
    weights = {id(weight.value) for weight in model.weights}
    for variable in survey.written_in_layers:
        if id(variable) not in weights or variable.dtype == tf.bool:
            surveyor.needs_whole_batch(f"a layer updates {variable.name.removesuffix(':0')}")
    return survey


class Surveyor:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._library = keras_internals.library_of(model)
        self._depth = 0

    def watch(self, visit: Callable[..., Any], *specs: Any) -> Survey:
        def watched(*arguments: Any) -> None:
            # TensorFlow calls it again if the first call has made variables.
            self.survey, self.written = Survey(self._library), set[int]()
            self.settings, self._numbers = list[Any](), dict[int, int]()
            self._graph = tf.compat.v1.get_default_graph()
            with (
                wrapping(self._library.layers.Layer, "__call__", self._call),
                keras_internals.learning_rates_from(self._note_optimizer),
            ):
                visit(*arguments)

        traced = graphs.trace(watched, *specs)
        survey = self.survey
        survey.traced = traced
        variables = {id(each.handle): each for each in (*traced.variables, *self.settings)}
        age = function_internals.creation_order
        survey.tensors = sorted(traced.captured_inputs, key=age)
        for variable in sorted(variables.values(), key=lambda each: age(each.handle)):
            is_generator = "seed_generator_state" in variable.name
            (survey.generators if is_generator else survey.captured).append(variable)
        weights = (weight for layer in survey.layers for weight in layer.trainable_weights)
        written = self.written - {id(keras_internals.tf_variable(w).handle) for w in weights}
        survey.written_in_layers = [v for v in survey.captured if id(v.handle) in written]
        return survey

    def needs_whole_batch(self, reason: str) -> None:
        self.survey.needs_whole_batch = self.survey.needs_whole_batch or reason

    def _call(self, call: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if any(map(keras.backend.is_keras_tensor, keras.tree.flatten(args))):  # it is being built
            return call(layer, *args, **kwargs)
        graph = self._graph
        is_ours = tf.compat.v1.get_default_graph() is graph
        is_outermost = is_ours and not self._depth
        if is_ours and id(layer) not in self._numbers:
            self._numbers[id(layer)] = len(self.survey.layers)
            self.survey.layers.append(layer)
        if getattr(layer, "stateful", False):
            self.needs_whole_batch(f"the layer {layer.name} is stateful")
        first = len(graph.get_operations()) if is_outermost else 0
        self._depth += 1
        try:
            outputs = call(layer, *args, **kwargs)
        finally:
            self._depth -= 1
        if is_outermost:
            self.written |= graphs.handles_written(graph, graph.get_operations()[first:])
            with contextlib.suppress(TypeError, AttributeError, ValueError):
                specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, args)
                self.survey.outermost_calls.setdefault(self._numbers[id(layer)], specs)
        return outputs

    def _note_optimizer(self, optimizer: keras.Optimizer, rate: Any) -> Any:
        if optimizer not in self.survey.optimizers:
            self.survey.optimizers.append(optimizer)
            # Such as a weight decay that a callback sets.
            for value in vars(optimizer).values():
                value = value.value if isinstance(value, keras.Variable) else value
                self.settings += [value] * isinstance(value, tf.Variable)
        return rate


class _RecordSurveyor(Surveyor):
    """For a model module, where the outcome decides what kind of step is run."""

    def __init__(self, model: keras.Model, features: Features, *, evaluates: bool) -> None:
        super().__init__(model)
        self._features = features
        self._evaluates = evaluates

    def visit(self, records: Any) -> None:
        model = self._model
        batch = self._features.parse_for_training(records)
        for method in (method for method in _OVERRIDABLE if overrides(model, method)):
            self.needs_whole_batch(f"the model has its own {method}")
        for tensor in tf.nest.flatten(batch):
            if isinstance(tensor, tf.Tensor) and not tensor.shape.is_fully_defined():
                self.needs_whole_batch("the rows are padded to the longest in the batch")
        if not overrides(model, "train_step"):
            self._visit_keras_step(*batch)
        is_foreign = not all(
            type(each).__module__.startswith("keras.") for each in self.survey.optimizers
        )
        if overrides(model, "train_step") or overrides(model, "compute_metrics") or is_foreign:
            self._note_logs(run_step(model.train_step, batch))
        if self._evaluates and (self.survey.needs_whole_batch or overrides(model, "test_step")):
            self._visit_test_step(self._features.parse(records))

    def _visit_keras_step(self, x: Any, y: Any, weights: Any) -> None:
        """All but the gradients and the update, which take long to trace."""
        model = self._model
        if y is None and model.loss is not None and not overrides(model, "compute_loss"):
            raise InputError(
                "the model is compiled with a loss, which needs a label; "
                "give label_key (--label-key)"
            )
        outputs = keras_internals.call_model(model, x, training=True)
        keras_internals.compute_loss(model, x, y, outputs, weights, training=True)
        model.compute_metrics(x, y, outputs, weights)
        if not model.trainable_weights:
            raise InputError("the model has no trainable weights; unfreeze at least one layer")
        _build_optimizer(model)
        for optimizer in inner_optimizers(model.optimizer):
            self._note_optimizer(optimizer, optimizer.learning_rate)
        for weight in (weight for weight in model.trainable_weights if weight.constraint):
            weight.constraint(weight)
        if not self.survey.needs_whole_batch:
            self._judge_losses_and_metrics(x, y, outputs, weights)

    def _judge_losses_and_metrics(self, x: Any, y: Any, outputs: Any, weights: Any) -> None:
        def judging(loss: keras.Loss, *_: Any) -> Any:
            def judge(*given: Any) -> Any:
                if not per_row.loss_adds_up(loss, *given):
                    self.needs_whole_batch(f"the loss {loss.name} may not add up over the rows")
                return loss(*given)

            return judge

        undo = keras_internals.wrap_compiled_losses(self._model, judging)
        keras_internals.compute_loss(self._model, x, y, outputs, weights, training=True)
        undo()
        tensors = [each for each in tf.nest.flatten(outputs) if each is not None]
        for metric in keras_internals.compiled_metrics(self._model):
            is_fit = all(isinstance(t, tf.Tensor) and t.shape.rank for t in tensors)
            is_fit = is_fit and all(t.shape.is_fully_defined() for t in tensors)
            if not (is_fit and per_row.metric_adds_up(metric, tensors)):
                self.needs_whole_batch(f"the metric {metric.name} may not add up over the rows")

    def _visit_test_step(self, batch: Any) -> None:
        model = self._model
        if not (overrides(model, "test_step") or overrides(model, "call")):
            raise InputError(
                "there is eval data, but the model has neither test_step nor call; "
                "define test_step, or leave out --eval"
            )
        run_step(model.test_step, batch)

    def _note_logs(self, logs: Any) -> None:
        if not any(overrides(self._model, each) for each in ("train_step", "compute_metrics")):
            return
        if not isinstance(logs, dict):
            raise InputError(f"train_step returned {type(logs).__name__}; return a dict of metrics")
        for name, value in logs.items():
            with contextlib.suppress(TypeError, ValueError):  # which fit would only pass on
                tensor = tf.convert_to_tensor(value)
                if tensor.dtype != tf.string and tensor.shape.is_fully_defined():
                    self.survey.log_shapes[name] = list(tensor.shape)
