"""The training step: local gradients, one flat exchange, the update; many steps a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.data.feed import Feed
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.step.devices import INDEX, Devices, ReplicaStep
from tfx_convoy.training.step.exchange import Layout
from tfx_convoy.training.step.gradients import LocalGradients
from tfx_convoy.training.step.program import StepsResult
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState

_GRADIENTS_KEY = 0
# Below both, a call into XLA costs more than the update's own ops, and slows each restart.
_FEW_VARIABLES, _FEW_NUMBERS = 10, 50_000


class TrainStep:
    def __init__(
        self,
        state: RunState,
        own: list[LocalGradients],
        layout: Layout,
        seeds: Seeds,
        devices: Devices,
        feeds: list[Feed],
        notice: Callable[[str], None],
        *,
        may_compile: bool,
        audit: AuditLog | None,
    ) -> None:
        self._audit = audit
        self._state = state
        self._trained = own[0].variables
        self._layout = layout
        self._seeds = seeds
        self._devices = devices
        self._apply = self._compile_apply(notice)
        steps = {}
        for local, feed in dict(zip(own, feeds, strict=True)).items():
            contribute = functools.partial(self._contribute, local)
            if local.must_compile or (may_compile and local.suits_xla):
                contribute = tf.function(contribute, jit_compile=True, autograph=False)
            run = functools.partial(self._one_step, contribute)
            steps[local] = ReplicaStep(self._fetch, run, feed.iterator_spec, feed.batch_spec)
        self._run = devices.trace_steps([steps[local] for local in own], self._loop)

    def __call__(
        self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool
    ) -> StepsResult:
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, sums, _, stopped, finite = (x.numpy() for x in self._run(iterators, *arguments))
        loss_sum, *seconds = sums.tolist()
        mean_loss = loss_sum / int(reached - step)
        return StepsResult(int(reached), mean_loss, bool(finite), bool(stopped), *seconds)

    def _compile_apply(self, notice: Callable[[str], None]) -> Any:
        layout = self._layout
        specs = [tf.TensorSpec([layout.size + 3], layout.dtype), INDEX]
        specs += [tf.TensorSpec(v.shape, v.dtype) for v in layout.statistics]
        is_small = len(self._trained) < _FEW_VARIABLES and layout.size < _FEW_NUMBERS
        if is_small and self._devices.placement.device_type == "CPU":
            return self._apply_sums
        compiled = tf.function(self._apply_sums, jit_compile=True, autograph=False)
        if graphs.compiles(compiled, *specs):
            return compiled
        plain = graphs.trace(self._apply_sums, *specs)
        notice("XLA cannot compile this optimizer, so its update runs uncompiled.")
        return plain

    def _apply_sums(self, total: Any, step: Any, *statistics_before: Any) -> Any:
        flat, (loss, pauses, stops) = total[:-3], tf.unstack(total[-3:])
        sums, trained = self._layout.unpack(flat), self._trained
        optimizer = self._state.model.optimizer
        with keras_internals.learning_rate_times(optimizer, self._state.rate_factor(step)):
            optimizer.apply(sums[: len(trained)], trained)
        changes = zip(self._layout.statistics, statistics_before, sums[len(trained) :], strict=True)
        for variable, before, change in changes:
            variable.assign(before + change)
        # A loss scaler expects overflows, and skips such steps by itself.
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        finite = tf.reduce_all(tf.math.is_finite(loss if scaled else total))
        return loss, pauses > 0, stops > 0, finite

    def _fetch(self, iterator: Any, replica: Any, step: Any) -> tuple[Any, Any]:
        _, asked = graphs.clocked(step)
        with tf.control_dependencies([asked]):
            ids, batch = Feed.split(iterator.get_next())
        batch, arrived = graphs.clocked(batch)
        if audit := self._audit:
            first, last = audit.steps

            def note() -> None:
                tf.numpy_function(audit.note, [step + 1, replica, ids], [])

            tf.cond((first <= step + 1) & (step + 1 <= last), note, lambda: None)
        return batch, arrived - asked

    def _contribute(
        self, local: LocalGradients, batch: Any, replica: Any, step: Any, pause: Any, stop: Any
    ) -> tuple[Any, ...]:
        layout = self._layout

        def change(variable: keras.Variable, before: Any) -> Any:
            factor = {"sum": 1.0, "only_first_replica": tf.cast(replica == 0, layout.dtype)}
            difference = tf.cast(variable.value.read_value() - before, layout.dtype)
            return difference * factor.get(variable.aggregation, local.share)

        self._seeds.set_for(step, replica)
        before = [variable.value.read_value() for variable in layout.statistics]
        loss, gradients = local.compute(batch)
        changes = map(change, layout.statistics, before)
        # The flags ride with the gradients, so all replicas leave the loop at the same step.
        return layout.pack([*gradients, *changes], [loss, pause, stop], replica), before

    def _one_step(self, contribute: Any, batch: Any, replica: Any, step: Any, *flags: Any) -> Any:
        flat, before = contribute(batch, replica, step, *flags)
        devices, size = self._devices, self._layout.compressed_size
        flat, ready = devices.clocked(flat)
        total = devices.sum(flat[size:] if size else flat, _GRADIENTS_KEY)
        if size:
            halves = devices.sum(tf.cast(flat[:size], tf.float16), _GRADIENTS_KEY)
            total = tf.concat([tf.cast(halves, flat.dtype), total], 0)
        total, summed = devices.clocked(tf.ensure_shape(total, flat.shape))
        loss, *verdicts = self._apply(total, step, *before)
        return loss, summed - ready, *verdicts

    def _loop(self, advance: Callable[..., Any], first_step: Any, pause_at: Any, stop: Any) -> Any:
        def one_step(step: Any, sums: Any, *_: Any) -> tuple[Any, ...]:
            waited, loss, exchanged, *flags = advance(step, step + 1 >= pause_at, stop)
            loss, *seconds = (tf.cast(x, tf.float64) for x in (loss, waited, exchanged))
            self._state.count_loss(loss)
            return step + 1, sums + [loss, *seconds], *flags  # noqa: RUF005

        return tf.while_loop(
            lambda _step, _loss, paused, stopped, finite: finite & ~(paused | stopped),
            one_step,
            (first_step, tf.zeros(3, tf.float64), False, False, True),
            parallel_iterations=1,
        )
