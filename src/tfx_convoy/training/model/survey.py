"""Notes what a model's step touches while it is traced. Nothing is run, so no variable changes."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import function_internals, keras_internals
from tfx_convoy.training.patching import wrapping


@dataclass
class Survey:
    traces: list[Any] = field(default_factory=list)
    """The functions that it has traced."""
    step: Any = None
    """The traced training step."""
    captured: list[tf.Variable] = field(default_factory=list)
    """Every variable that a step or `inputs_fn` uses, oldest first, but for the generators'."""
    generators: list[tf.Variable] = field(default_factory=list)
    """The states of the seed generators."""
    layers: list[keras.Layer] = field(default_factory=list)
    """They are in the order of their first calls, which numbers them alike in every process."""
    outermost_calls: dict[int, Any] = field(default_factory=dict)
    """By that number, the specs of the arguments of a layer that the step itself calls."""
    optimizers: list[keras.Optimizer] = field(default_factory=list)
    log_shapes: dict[str, list[int]] = field(default_factory=dict)
    """They are given for a step that makes logs of its own."""


def overrides(model: Any, method: str) -> bool:
    stock = getattr(keras_internals.library_of(model).Model, method)
    return getattr(getattr(model, method), "__func__", None) is not stock


def call_step(model: Any, method: str, data: Any, *, is_strict: bool) -> Any:
    """Call a `train_step` or a `test_step` as `fit` does, but never as a graph of its own."""
    step, is_keras_2 = getattr(model, method), keras_internals.library_of(model) is not keras
    if isinstance(step, tf.types.experimental.PolymorphicFunction) or is_keras_2:
        step = keras_internals.inlined(step)
    if not isinstance(logs := step(data), dict) and is_strict:
        raise InputError(f"{method} returned {type(logs).__name__}; return a dict of metrics")
    return flattened_logs(logs) if isinstance(logs, dict) else None


def flattened_logs(logs: dict[str, Any]) -> dict[str, Any]:
    """Name them as Keras shows them. The compiled metrics' result is a dict of its own."""
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        flat |= flattened_logs(value) if isinstance(value, dict) else {name: value}
    return flat


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """List those that have a learning rate."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


class Surveyor:
    def __init__(self, model: Any) -> None:
        self._library = keras_internals.library_of(model)
        self._survey, self._depth = Survey(), 0
        self._settings: list[tf.Variable] = []
        self._numbers: dict[int, int] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this inside each function that is to be surveyed."""
        self._graph = tf.compat.v1.get_default_graph()
        with (
            wrapping(self._library.layers.Layer, "__call__", self._call),
            keras_internals.learning_rates_from(self._note_optimizer),
        ):
            yield

    def survey_of(self, *traces: Any) -> Survey:
        survey, used = self._survey, (each for trace in traces for each in trace.variables)
        survey.traces = list(traces)
        variables = {id(each.handle): each for each in (*used, *self._settings)}
        age = function_internals.creation_order
        for variable in sorted(variables.values(), key=lambda each: age(each.handle)):
            is_generator = "seed_generator_state" in variable.name
            (survey.generators if is_generator else survey.captured).append(variable)
        return survey

    def _call(self, call: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if any(map(keras.backend.is_keras_tensor, keras.tree.flatten(args))):  # It is being built.
            return call(layer, *args, **kwargs)
        is_ours = tf.compat.v1.get_default_graph() is self._graph
        if is_ours and id(layer) not in self._numbers:
            self._numbers[id(layer)] = len(self._survey.layers)
            self._survey.layers.append(layer)
        if is_ours and not self._depth:
            with contextlib.suppress(TypeError, AttributeError, ValueError):
                specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, args)
                self._survey.outermost_calls.setdefault(self._numbers[id(layer)], specs)
        self._depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            self._depth -= 1

    def _note_optimizer(self, optimizer: keras.Optimizer, rate: Any) -> Any:
        if optimizer not in self._survey.optimizers:
            self._survey.optimizers.append(optimizer)
            # A callback may set one, such as a weight decay.
            held = map(keras_internals.tf_variable, vars(optimizer).values())
            self._settings += [each for each in held if isinstance(each, tf.Variable)]
        return rate
