"""The split check: does a layer give on a few rows in two parts what it gives on them whole?

It runs the real step eagerly on one device. What one part would get from the other, through
`all_gather` or BatchNorm, is taken from the run on the whole.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field

from tfx_convoy import replica_context
from tfx_convoy.documents import Document, Record, unchanged
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.split import noise
from tfx_convoy.training.split.comparison import LayerRun, difference
from tfx_convoy.training.split.lookups import Lookup, kind_of
from tfx_convoy.training.split.rows import batches_in, cut
from tfx_convoy.training.step.per_row.exchange import change_to_merge

_ROWS = 13  # a prime, which no other size in a model is likely to be a multiple of


class Split(Record):
    """How to join the parts of a layer's call that has passed."""

    has_rows: list[bool]
    """For each output. One without is the mean of the parts'."""
    exchanges: bool
    """Whether it asks for the other parts' rows or moments."""
    lookups: dict[int, Lookup] = Field(default_factory=dict)
    """How it uses each table, by the table's place among its trainable weights."""


class SplitPlan(Document):
    """Stored, so that a restart neither waits for the check nor can reach another verdict."""

    migrations = (unchanged,)  # 2 has the lookups

    training: dict[int, Split] = Field(default_factory=dict)
    """By the layer's number in the survey."""
    evaluation: dict[int, Split] = Field(default_factory=dict)
    gathers: bool = False
    couplings: list[str] = Field(default_factory=list)
    """For each layer that has failed, why."""


StepOn = Callable[[int], Any]
"""Runs a step on a batch of this many rows."""


def check_split(
    model: keras.Model, survey: Survey, batch_size: int, train: StepOn, test: StepOn | None = None
) -> SplitPlan:
    """No variable is left changed."""
    for rows in dict.fromkeys([min(_ROWS, batch_size), batch_size]):
        plan = SplitPlan()
        try:
            for step, passed in ((train, plan.training), (test, plan.evaluation)):
                checker = _Checker(model, survey, rows, plan, passed)
                calls = wrapping(survey.library.layers.Layer, "__call__", checker.call)
                if step:
                    with _leaving_no_trace(model, survey), calls:
                        step(rows)
        except Exception as error:  # the model may take only its own batch size
            cause = str(error).strip().partition("\n")[0]
        else:
            return plan
    return SplitPlan(
        couplings=[f"the step cannot be checked, since it fails eagerly: {cause:.200}"]
    )


@contextlib.contextmanager
def _leaving_no_trace(model: keras.Model, survey: Survey) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(graphs.unchanged([*survey.captured, *survey.generators]))
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        stack.enter_context(noise.off())
        # Nothing is learned, so the step's own gradients are never used.
        # The model's own may wrap those with a rate, and have state too, such as a loss scale.
        optimizers = [*survey.optimizers, model.optimizer]
        for kind in {type(each) for each in optimizers if isinstance(each, keras.Optimizer)}:
            stack.enter_context(wrapping(kind, "apply", lambda *_, **__: None))
        yield


class _Checker:
    def __init__(
        self,
        model: keras.Model,
        survey: Survey,
        rows: int,
        plan: SplitPlan,
        passed: dict[int, Split],
    ) -> None:
        self._model, self._library = model, survey.library
        self._numbers = {id(layer): number for number, layer in enumerate(survey.layers)}
        self._written, self._generators = survey.written_in_layers, survey.generators
        self._rows = rows
        self._plan = plan
        self._passed = passed
        self._failed: set[int] = set()
        self._run: LayerRun | None = None
        self._depth = 0
        self._is_settled = False

    def call(self, call: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if self._run:
            outputs = call(layer, *args, **kwargs)
            self._run.inner.append((layer, keras.tree.flatten(outputs)))
            return outputs
        number, batches = self._numbers.get(id(layer)), batches_in((args, kwargs), self._rows)
        # Inside a layer that has failed, only a whole tower is worth an exchange.
        is_worth_it = layer.weights and (not self._depth or isinstance(layer, self._library.Model))
        was_settled = self._is_settled
        if number is not None and is_worth_it and not was_settled:
            self._judge(number, layer, lambda a, k: call(layer, *a, **k), (args, kwargs), batches)
            self._is_settled = number in self._passed
        self._depth += 1
        try:
            return call(layer, *args, **kwargs)
        finally:
            self._depth, self._is_settled = self._depth - 1, was_settled

    def _judge(
        self, number: int, layer: keras.Layer, call: Any, arguments: Any, batches: int | None
    ) -> None:
        if not batches:
            if not self._depth and layer is self._model:
                self._fail(
                    number, f"the inputs of {layer.name} do not all have a row for each record"
                )
            return
        count = batches * self._rows
        parts = [range(count // 3 + 1), range(count // 3 + 1, count)]

        def run_on(rows: range, whole: LayerRun | None) -> LayerRun:
            with graphs.unchanged([*self._written, *self._generators]):
                return self._run_on(layer, call, arguments, rows, whole)

        whole = run_on(range(count), None)
        try:
            runs = [run_on(part, whole) for part in parts]
        except Exception as error:
            cause = _stateful_in(layer) or f"{layer.name} fails on a part of the batch"
            self._fail(number, f"{cause} ({type(error).__name__})")
            return
        if found := difference(layer, whole, runs, self._written):
            self._fail(number, found)
            return
        pairs = zip(whole.outputs, runs[0].outputs, strict=True)
        has_rows = [a is not None and a.shape != b.shape for a, b in pairs]
        gradients = zip(*(run.weight_gradients for run in [whole, *runs]), strict=True)
        kinds = enumerate(kind_of(first, rest) for first, *rest in gradients)
        lookups = {place: kind for place, kind in kinds if kind}
        split = Split(has_rows=has_rows, exchanges=bool(whole.exchanged), lookups=lookups)
        known = self._passed.get(number, split)
        if known.has_rows != has_rows:
            self._fail(number, f"{layer.name} has other outputs in each call")
        elif number not in self._failed:
            # Only a layer that exchanges in every call can be held to that.
            exchanges = known.exchanges & split.exchanges
            for place, kind in known.lookups.items():
                lookups[place] = kind if lookups.get(place, kind) == kind else "mixed"
            self._passed[number] = Split(has_rows=has_rows, exchanges=exchanges, lookups=lookups)

    def _fail(self, number: int, cause: str) -> None:
        self._failed.add(number)
        self._passed.pop(number, None)
        if cause not in self._plan.couplings:
            self._plan.couplings.append(cause)

    def _run_on(
        self, layer: keras.Layer, call: Any, arguments: Any, rows: range, whole: LayerRun | None
    ) -> LayerRun:
        count = batches_in(arguments, 1) or self._rows
        run = self._run = LayerRun(share=len(rows) / count)

        def exchanged(own: Any) -> Any:
            run.exchanged.append(whole.exchanged[len(run.exchanged)] if whole else own)
            return keras.tree.map_structure(tf.stop_gradient, run.exchanged[-1])

        def gather(tensor: Any) -> Any:
            self._plan.gathers = True
            return exchanged(tensor)

        inputs = [x for x in keras.tree.flatten(arguments) if _is_real(x)]
        before = [variable.read_value() for variable in self._written]
        earlier = [list(each) for each in keras_internals.added_losses(layer)]
        token = replica_context.gatherer.set(gather)
        try:
            with (
                keras_internals.moments_from(lambda _, own, *__: exchanged(own()), self._library),
                tf.GradientTape() as tape,
            ):
                tape.watch(inputs)
                run.outputs = keras.tree.flatten(call(*cut(arguments, rows.start, len(rows))))
                lists = keras_internals.added_losses(layer)
                old = {id(loss) for each in earlier for loss in each}
                run.losses = [tf.reduce_sum(x) for each in lists for x in each if id(x) not in old]
                target = _target(run, rows, whole)
            sources = [*inputs, *map(keras_internals.tf_variable, layer.trainable_weights)]
            gradients = tape.gradient(target, sources, unconnected_gradients="zero")
            run.weight_gradients = gradients[len(inputs) :]
            run.gradients = [*map(tf.convert_to_tensor, gradients)]
            run.changes = [
                change_to_merge(variable, value, run.share, rows.start, tf.float64)
                for variable, value in zip(self._written, before, strict=True)
            ]
        finally:
            replica_context.gatherer.reset(token)
            self._run = None
            for each, losses in zip(keras_internals.added_losses(layer), earlier, strict=True):
                each[:] = losses
        return run


def _is_real(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype.is_floating


def _target(run: LayerRun, rows: range, whole: LayerRun | None) -> Any:
    """A number that depends on every output, and of which the parts' add up to the whole's."""
    target = run.share * sum((tf.cast(loss, tf.float32) for loss in run.losses), tf.zeros([]))
    for output, like in zip(run.outputs, (whole or run).outputs, strict=True):
        if _is_real(output):
            weights = np.random.default_rng(0).normal(size=like.shape) / max(1, np.size(like))
            own = weights * run.share if output.shape == like.shape else weights[rows]
            if np.shape(own) == output.shape:
                target += tf.reduce_sum(tf.cast(output, tf.float32) * np.float32(own))
    return target


def _stateful_in(layer: keras.Layer) -> str | None:
    layers = keras_internals.layers_of(layer)
    names = (each.name for each in layers if getattr(each, "stateful", False))
    return next((f"the layer {name} is stateful" for name in names), None)
