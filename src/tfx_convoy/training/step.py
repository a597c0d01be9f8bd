"""The training step: local gradients, one flat exchange, a compiled apply; many steps a call."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.exchange import Layout
from tfx_convoy.training.gradients import LocalGradients
from tfx_convoy.training.seeds import Seeds
from tfx_convoy.training.state import RunState
from tfx_convoy.training.strategy import Strategy

_STEP = tf.TensorSpec([], tf.int64)


class Stretch(NamedTuple):
    """The outcome of one call, the same on every replica."""

    step: int
    mean_loss: float
    finite: bool
    stop: bool


class TrainStep:
    def __init__(
        self,
        state: RunState,
        local: LocalGradients,
        layout: Layout,
        seeds: Seeds,
        strategy: Strategy,
        notice: Callable[[str], None],
    ) -> None:
        self._state = state
        self._local = local
        self._layout = layout
        self._seeds = seeds
        self._strategy = strategy
        self._apply = self._compile_apply(notice)
        iterator = tf.data.IteratorSpec(local.batch_spec)
        self._run = graphs.trace(self._loop, iterator, _STEP, _STEP, tf.TensorSpec([], tf.bool))

    def __call__(self, iterator: Any, step: int, pause_at: int, *, stop: bool) -> Stretch:
        """Train from `step` to the earliest `pause_at` of any replica; one step if any stops."""
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, loss_sum, _, stopped, finite = (x.numpy() for x in self._run(iterator, *arguments))
        mean_loss = float(loss_sum) / int(reached - step)
        return Stretch(int(reached), mean_loss, bool(finite), bool(stopped))

    def _compile_apply(self, notice: Callable[[str], None]) -> Any:
        layout = self._layout
        specs = [tf.TensorSpec([layout.size], layout.dtype), _STEP]
        specs += [tf.TensorSpec(v.shape, v.dtype) for v in layout.statistics]
        compiled = tf.function(self._apply_sums, jit_compile=True, autograph=False)
        try:
            compiled.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
        except (ValueError, tf.errors.OpError):
            traceback.print_exc()  # to the log
            plain = graphs.trace(self._apply_sums, *specs)
            notice("XLA cannot compile this optimizer, so its update runs uncompiled.")
            return plain
        return compiled

    def _apply_sums(self, flat: Any, step: Any, *statistics_before: Any) -> Any:
        sums, trained = self._layout.unpack(flat), self._local.variables
        optimizer = self._state.model.optimizer
        with keras_internals.learning_rate_times(optimizer, self._state.rate_factor(step)):
            optimizer.apply(sums[: len(trained)], trained)
        changes = zip(self._layout.statistics, statistics_before, sums[len(trained) :], strict=True)
        for variable, before, change in changes:
            variable.assign(before + change)
        # A loss scaler expects overflows, and skips such steps by itself.
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        return tf.constant(True) if scaled else tf.reduce_all(tf.math.is_finite(flat))

    def _change(self, variable: keras.Variable, before: Any) -> Any:
        factor = {"sum": 1.0, "only_first_replica": float(self._strategy.is_chief)}
        change = tf.cast(variable.value.read_value() - before, self._layout.dtype)
        return change * factor.get(variable.aggregation, self._local.share)

    def _loop(self, iterator: Any, first_step: Any, pause_at: Any, stop: Any) -> Any:
        statistics = self._layout.statistics

        def one_step(step: Any, loss_sum: Any, *_: Any) -> tuple[Any, ...]:
            batch = iterator.get_next()
            self._seeds.set_for(step)
            before = [variable.value.read_value() for variable in statistics]
            loss, gradients = self._local.compute(batch)
            changes = map(self._change, statistics, before)
            # The flags ride with the gradients, so all replicas leave the loop at the same step.
            flat = self._layout.pack([*gradients, *changes], [loss, step + 1 >= pause_at, stop])
            total = tf.ensure_shape(self._strategy.sum(flat), [self._layout.size + 3])
            loss, pauses, stops = tf.unstack(tf.cast(total[-3:], tf.float64))
            finite = self._apply(total[:-3], step, *before) & tf.math.is_finite(loss)
            self._state.count_loss(loss)
            return step + 1, loss_sum + loss, pauses > 0, stops > 0, finite

        return tf.while_loop(
            lambda _step, _loss, paused, stopped, finite: finite & ~(paused | stopped),
            one_step,
            (first_step, tf.constant(0, tf.float64), False, False, True),
            parallel_iterations=1,
        )
