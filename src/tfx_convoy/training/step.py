"""The training step: local gradients, one flat exchange, a compiled apply; many steps a call."""

import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfx_convoy.core.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.objective import Batch, Objective
from tfx_convoy.training.seeds import Seeds
from tfx_convoy.training.strategy import Strategy

_STATEFUL_RANDOM = {
    "Multinomial",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "RngReadAndSkip",
    "TruncatedNormal",
}


class Stretch(NamedTuple):
    """The outcome of one call, the same on every replica."""

    step: int
    mean_loss: float
    finite: bool
    stop: bool


class TrainStep:
    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        seeds: Seeds,
        strategy: Strategy,
        batch_spec: Any,
        notice: Callable[[str], None],
    ) -> None:
        self._model = model
        self._objective = objective
        self._seeds = seeds
        self.strategy = strategy
        wide = any(weight.dtype == "float64" for weight in model.weights)
        self._dtype = tf.float64 if wide else tf.float32
        self._trained: list[keras.Variable] = []

        gradients = _trace(self._local_gradients, batch_spec)
        ops = graphs.op_types(gradients)
        if unrepeatable := ops & _STATEFUL_RANDOM:
            notice(
                f"The model draws from tf.random ({', '.join(sorted(unrepeatable))}), which a "
                "resume cannot repeat. For the same bits, use keras.random with a SeedGenerator."
            )
        # State that the forward pass updates, such as BatchNorm's, is merged in the same exchange.
        shared = model.non_trainable_weights if strategy.replicas > 1 else []
        self._statistics = graphs.possibly_written(gradients, shared)
        if model.jit_compile and any(op.startswith("Collective") for op in ops):
            notice("jit_compile is off: XLA cannot hold the model's own exchanges between workers.")
        elif model.jit_compile:
            gradients = tf.function(gradients, jit_compile=True, autograph=False)
        self._gradients = gradients
        self._sizes = [math.prod(v.shape) for v in self._trained + self._statistics]
        self._apply = self._compile_apply(notice)
        step = tf.TensorSpec([], tf.int64)
        iterator = tf.data.IteratorSpec(batch_spec)
        self._run = _trace(self._loop, iterator, step, step, tf.TensorSpec([], tf.bool))

    def __call__(self, iterator: Any, step: int, pause_at: int, *, stop: bool) -> Stretch:
        """Train from `step` to the earliest `pause_at` of any replica; one step if any stops."""
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, loss_sum, _, stopped, finite = (x.numpy() for x in self._run(iterator, *arguments))
        return Stretch(
            int(reached), float(loss_sum) / int(reached - step), bool(finite), bool(stopped)
        )

    def _local_gradients(self, batch: Batch) -> tuple[Any, list[Any]]:
        weights = self._model.trainable_weights
        with tf.GradientTape() as tape:
            loss = self._objective.training_loss(batch)
            scaled = self._model.optimizer.scale_loss(loss)
        pairs = zip(weights, tape.gradient(scaled, weights), strict=True)
        found = [(weight, gradient) for weight, gradient in pairs if gradient is not None]
        if not found:
            raise InputError("the loss depends on no trainable weight; check model.compile's loss")
        self._trained = [weight for weight, _ in found]
        return loss, [tf.convert_to_tensor(gradient) for _, gradient in found]

    def _compile_apply(self, notice: Callable[[str], None]) -> Any:
        flat = tf.TensorSpec([sum(self._sizes)], self._dtype)
        before = [tf.TensorSpec(v.shape, v.dtype) for v in self._statistics]
        compiled = tf.function(self._apply_sums, jit_compile=True, autograph=False)
        try:
            compiled.experimental_get_compiler_ir(flat, *before)(stage="hlo_serialized")
        except (ValueError, tf.errors.OpError):
            traceback.print_exc()  # to the log
            plain = _trace(self._apply_sums, flat, *before)
            notice("XLA cannot compile this optimizer, so its update runs uncompiled.")
            return plain
        return compiled

    def _apply_sums(self, flat: Any, *statistics_before: Any) -> Any:
        pieces = tf.split(flat, self._sizes)
        gradients = [
            _shaped_like(v, piece) for v, piece in zip(self._trained, pieces, strict=False)
        ]
        optimizer = self._model.optimizer
        optimizer.apply(gradients, self._trained)
        changes = pieces[len(gradients) :]
        for variable, old, change in zip(self._statistics, statistics_before, changes, strict=True):
            variable.assign(old + _shaped_like(variable, change))
        # A loss scaler expects overflows, and skips such steps by itself.
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return tf.constant(True) if scaled else tf.reduce_all(tf.math.is_finite(flat))

    def _change(self, variable: keras.Variable, before: Any) -> Any:
        factor = {"sum": 1.0, "only_first_replica": float(self.strategy.is_chief)}
        change = tf.cast(variable.value.read_value() - before, self._dtype)
        return change * factor.get(variable.aggregation, self._objective.share)

    def _loop(self, iterator: Any, first_step: Any, pause_at: Any, stop: Any) -> Any:
        def one_step(step: Any, loss_sum: Any, *_: Any) -> tuple[Any, ...]:
            batch = iterator.get_next()
            self._seeds.set_for(step)
            before = [variable.value.read_value() for variable in self._statistics]
            loss, gradients = self._gradients(batch)
            changes = list(map(self._change, self._statistics, before))
            # The flags ride with the gradients, so all replicas leave the loop at the same step.
            parts = [*gradients, *changes, loss, step + 1 >= pause_at, stop]
            flat = tf.concat([tf.reshape(tf.cast(part, self._dtype), [-1]) for part in parts], 0)
            total = tf.ensure_shape(self.strategy.sum(flat), flat.shape)
            loss, pauses, stops = tf.unstack(total[-3:])
            finite = self._apply(total[:-3], *before) & tf.math.is_finite(loss)
            return step + 1, loss_sum + tf.cast(loss, tf.float64), pauses > 0, stops > 0, finite

        return tf.while_loop(
            lambda _step, _loss, paused, stopped, finite: finite & ~(paused | stopped),
            one_step,
            (first_step, tf.constant(0, tf.float64), False, False, True),
            parallel_iterations=1,
        )


def _trace(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _shaped_like(variable: keras.Variable, flat: Any) -> Any:
    whole_numbers = not tf.as_dtype(variable.dtype).is_floating
    return tf.cast(
        tf.reshape(tf.round(flat) if whole_numbers else flat, variable.shape), variable.dtype
    )
