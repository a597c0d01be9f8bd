"""The per-row step: local gradients, one flat exchange, and the update."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import is_known_to_compile
from tfx_convoy.training.step.devices import INDEX, Devices, Lane
from tfx_convoy.training.step.exchange import GRADIENTS_KEY, Layout, change_to_merge
from tfx_convoy.training.step.gradients import LocalGradients
from tfx_convoy.training.step.loop import Fetch, OneStep
from tfx_convoy.training.step.program import OWN_CHOICE_OF_XLA
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.tables import updating_rows

# Below both, a call into XLA costs more than the update's own ops, and slows each restart.
_FEW_VARIABLES, _FEW_NUMBERS = 10, 50_000

Work = tuple[tuple[LocalGradients, int], ...]
"""A lane's: for each of its feeds, the gradients of a batch, and how many batches a step has."""


class TrainStep:
    def __init__(
        self,
        state: RunState,
        work: dict[Lane, Work],
        layout: Layout,
        seeds: Seeds,
        devices: Devices,
        notice: Callable[[str], None],
        *,
        may_compile: bool,
    ) -> None:
        self._state = state
        own = [local for each in work.values() for local, _ in each]
        self._trained = own[0].variables
        self._layout = layout
        self._seeds = seeds
        self._devices = devices
        self._apply = self._compile_apply(notice) if may_compile else self._apply_sums
        self._contributions: dict[LocalGradients, Any] = {}
        for local in dict.fromkeys(own):
            contribute = functools.partial(self._contribute, local)
            if local.must_compile and not may_compile:
                notice(OWN_CHOICE_OF_XLA)
            if local.must_compile or (may_compile and local.suits_xla):
                contribute = tf.function(contribute, jit_compile=True, autograph=False)
            self._contributions[local] = contribute
        steps = {each: functools.partial(self._one_step, each) for each in work.values()}
        self.by_lane: dict[Lane, OneStep] = {lane: steps[each] for lane, each in work.items()}

    def _compile_apply(self, notice: Callable[[str], None]) -> Any:
        layout = self._layout
        specs = [tf.TensorSpec([layout.size + 3], layout.dtype), INDEX, *layout.gathered_specs]
        specs += [tf.TensorSpec(v.shape, v.dtype) for v in layout.statistics]
        is_small = len(self._trained) < _FEW_VARIABLES and layout.size < _FEW_NUMBERS
        is_small &= not layout.gathered_specs and self._devices.placement.device_type == "CPU"
        if is_small or layout.gives_slices:  # XLA cannot take a count of rows that varies
            return self._apply_sums
        compiled = tf.function(self._apply_sums, jit_compile=True, autograph=False)
        is_known = is_known_to_compile(self._state.model.optimizer, self._trained)
        if is_known or graphs.compiles(compiled, *specs):
            return compiled
        plain = graphs.trace(self._apply_sums, *specs)
        notice("XLA cannot compile this optimizer, so its update runs uncompiled.")
        return plain

    def _apply_sums(self, total: Any, step: Any, *rest: Any) -> Any:
        """The rest is the tables that were gathered, and then the statistics before the step."""
        count = len(rest) - len(self._layout.statistics)
        gathered, statistics_before = list(rest[:count]), rest[count:]
        flat, (loss, pauses, stops) = total[:-3], tf.unstack(total[-3:])
        sums, trained = self._layout.unpack(flat, gathered), self._trained
        optimizer = self._state.model.optimizer
        # As in fit, a weight without a gradient gets None. MultiOptimizer counts on that.
        weights = self._state.model.trainable_weights
        by_weight = dict(zip(map(id, trained), sums, strict=False))
        with (
            keras_internals.learning_rate_times(self._state.rate_factor(step)),
            updating_rows(are_summed=True),
        ):
            optimizer.apply([by_weight.get(id(weight)) for weight in weights], weights)
        changes = zip(self._layout.statistics, statistics_before, sums[len(trained) :], strict=True)
        for variable, before, change in changes:
            variable.assign(before + change)
        # A loss scaler expects overflows, and skips such steps by itself.
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        tables = [getattr(gradient, "values", gradient) for gradient in gathered]
        checked = [loss] if scaled else [loss, flat[: self._layout.model_size], *tables]
        finite = functools.reduce(
            tf.logical_and, (tf.reduce_all(tf.math.is_finite(each)) for each in checked)
        )
        return loss, pauses > 0, stops > 0, finite

    def _contribute(
        self, local: LocalGradients, batch: Any, replica: Any, step: Any, pause: Any, stop: Any
    ) -> tuple[Any, ...]:
        layout = self._layout
        self._seeds.set_for(step, replica)
        before = [variable.value.read_value() for variable in layout.statistics]
        loss, gradients = local.compute(batch)
        changes = [
            change_to_merge(variable.value, old, local.share, replica, layout.dtype)
            for variable, old in zip(layout.statistics, before, strict=True)
        ]
        # The flags ride with the gradients, so all replicas leave the loop at the same step.
        return *layout.pack([*gradients, *changes], [loss, pause, stop], replica), before

    def _one_step(
        self, work: Work, fetches: list[Fetch], replica: Any, step: Any, *flags: Any
    ) -> Any:
        is_one = sum(count for _, count in work) == 1
        total, used, before, waited, ready = (self._sum_one if is_one else self._sum_shards)(
            work, fetches, replica, step, flags
        )
        gathered = self._layout.gather(used, replica)
        total, summed = graphs.clocked(total)
        loss, *verdicts = self._apply(total, step, *gathered, *before)
        return loss, waited, summed - ready, *verdicts

    def _sum_one(
        self, work: Work, fetches: list[Fetch], replica: Any, step: Any, flags: Any
    ) -> Any:
        devices, layout, size = self._devices, self._layout, self._layout.compressed_size
        batch, waited = fetches[0](replica)
        flat, apart, before = self._contributions[work[0][0]](batch, replica, step, *flags)
        flat, ready = graphs.clocked(flat)
        total = devices.sum(flat[size:] if size else flat, GRADIENTS_KEY)
        if size:
            halves = devices.sum(tf.cast(flat[:size], tf.float16), GRADIENTS_KEY)
            total = tf.concat([tf.cast(halves, flat.dtype), total], 0)
        used = layout.with_rows(layout.no_rows(), apart)
        return tf.ensure_shape(total, flat.shape), used, before, waited, ready

    def _sum_shards(
        self, work: Work, fetches: list[Fetch], shard: Any, step: Any, flags: Any
    ) -> Any:
        """One after another, so that only one shard's activations are in memory."""
        layout = self._layout

        def add(local: LocalGradients, fetch: Fetch, shard: Any, waited: Any, used: Any) -> Any:
            batch, seconds = fetch(shard)
            flat, apart, before = self._contributions[local](batch, shard, step, *flags)
            for variable, value in zip(layout.statistics, before, strict=True):
                variable.assign(value)
            with tf.control_dependencies([self._devices.add(flat, shard)]):
                return shard + 1, waited + seconds, layout.with_rows(used, apart)

        so_far = shard, tf.zeros([], tf.float64), layout.no_rows()
        growing = tf.nest.map_structure(lambda x: tf.TensorShape([None, *x.shape[1:]]), so_far[2])
        for (local, count), fetch in zip(work, fetches, strict=True):
            so_far = tf.while_loop(
                lambda shard, *_, end=so_far[0] + count: shard < end,
                functools.partial(add, local, fetch),
                so_far,
                shape_invariants=(tf.TensorShape([]), tf.TensorShape([]), growing),
                parallel_iterations=1,
            )
        end, ready = graphs.clocked(so_far[0])
        with tf.control_dependencies([end]):
            total = self._devices.total(
                tf.TensorSpec([layout.size + 3], layout.dtype), GRADIENTS_KEY
            )
        before = [variable.value.read_value() for variable in layout.statistics]
        return total, so_far[2], before, so_far[1], ready
