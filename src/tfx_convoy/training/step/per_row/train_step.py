"""The per-row step: local gradients, one flat exchange, and the update."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import is_known_to_compile
from tfx_convoy.training.step.devices import INDEX, Devices, Lane
from tfx_convoy.training.step.loop import Fetch, OneStep
from tfx_convoy.training.step.per_row.buckets import Buckets
from tfx_convoy.training.step.per_row.exchange import GRADIENTS_KEY, Layout, change_to_merge
from tfx_convoy.training.step.per_row.gradients import LocalGradients
from tfx_convoy.training.step.per_row.sliced_update import SlicedUpdate
from tfx_convoy.training.step.program import OWN_CHOICE_OF_XLA
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.tables import updating_rows

# Below both, a call into XLA costs more than the update's own ops, and slows each restart.
_FEW_VARIABLES, _FEW_NUMBERS = 10, 50_000

Work = tuple[tuple[LocalGradients, int], ...]
"""A lane's: for each of its feeds, the gradients of a batch, and how many batches a step has."""


class _Sums(NamedTuple):
    total: Any
    used_rows: list[Any]
    """This lane's, of the tables that travel apart."""
    statistics_before: list[Any]
    waited: Any
    """The seconds for input."""
    ready_at: Any
    ahead: dict[int, Any]
    are_slices_finite: Any = True


class TrainStep:
    def __init__(
        self,
        state: RunState,
        work: dict[Lane, Work],
        layout: Layout,
        buckets: Buckets,
        sliced: SlicedUpdate,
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
        self._buckets = buckets
        self._sliced = sliced
        self._seeds = seeds
        self._devices = devices
        self._apply = self._compile_apply(notice) if may_compile else self._apply_sums
        self._contributions: dict[LocalGradients, Any] = {}
        for local in dict.fromkeys(own):
            contribute = functools.partial(self._contribute, local)
            if local.must_compile and not may_compile:
                notice(OWN_CHOICE_OF_XLA)
            if local.must_compile or (may_compile and local.suits_xla and not buckets.overlaps):
                contribute = tf.function(contribute, jit_compile=True, autograph=False)
            self._contributions[local] = contribute
        steps = {each: functools.partial(self._one_step, each) for each in work.values()}
        self.by_lane: dict[Lane, OneStep] = {lane: steps[each] for lane, each in work.items()}

    def _compile_apply(self, notice: Callable[[str], None]) -> Any:
        layout = self._layout
        specs = [tf.TensorSpec([layout.size + 3], layout.dtype), INDEX, layout.outside_specs]
        specs.append([tf.TensorSpec(v.shape, v.dtype) for v in layout.statistics])
        is_small = len(self._trained) < _FEW_VARIABLES and layout.size < _FEW_NUMBERS
        is_small &= not layout.outside_specs and self._devices.placement.device_type == "CPU"
        if is_small or layout.gives_slices:  # XLA cannot take a count of rows that varies
            return self._apply_sums

        def apply_sums(*tensors: Any) -> Any:  # XLA can be asked only about flat arguments
            return self._apply_sums(*graphs.shaped_like(specs, tensors))

        compiled = tf.function(apply_sums, jit_compile=True, autograph=False)
        is_known = is_known_to_compile(self._state.model.optimizer, self._trained)
        if is_known or graphs.compiles(compiled, *graphs.tensors_in(specs)):
            return lambda *given: compiled(*graphs.tensors_in(given))
        plain = graphs.trace(self._apply_sums, *specs)
        notice("XLA cannot compile this optimizer, so its update runs uncompiled.")
        return plain

    def _apply_sums(
        self, total: Any, step: Any, outside: dict[int, Any], statistics_before: list[Any]
    ) -> Any:
        flat, (loss, pauses, stops) = total[:-3], tf.unstack(total[-3:])
        sums, trained = self._layout.unpack(flat, outside), self._trained
        optimizer = self._state.model.optimizer
        # As in fit, a weight without a gradient gets None. MultiOptimizer counts on that.
        weights = self._state.model.trainable_weights
        by_weight = dict(zip(map(id, trained), sums, strict=False))
        with (
            keras_internals.learning_rate_times(self._state.rate_factor(step)),
            updating_rows(are_summed=True),
            self._sliced.updating(),
        ):
            optimizer.apply([by_weight.get(id(weight)) for weight in weights], weights)
        changes = zip(self._layout.statistics, statistics_before, sums[len(trained) :], strict=True)
        for variable, before, change in changes:
            variable.assign(before + change)
        # A loss scaler expects overflows, and skips such steps by itself.
        scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        wholes = [
            getattr(x, "values", x) for n, x in outside.items() if n not in self._sliced.places
        ]
        checked = [loss] if scaled else [loss, flat[: self._layout.model_size], *wholes]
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
        loss, gradients = (local.compute_in_line if self._buckets.overlaps else local.compute)(
            batch
        )
        changes = [
            change_to_merge(variable.value, old, local.share, replica, layout.dtype)
            for variable, old in zip(layout.statistics, before, strict=True)
        ]
        # The flags ride with the gradients, so all replicas leave the loop at the same step.
        flat, apart = layout.pack([*gradients, *changes], [loss, pause, stop], replica)
        return flat, apart, {place: gradients[place] for place in self._buckets.specs}, before

    def _one_step(
        self, work: Work, fetches: list[Fetch], replica: Any, step: Any, *flags: Any
    ) -> Any:
        is_one = sum(count for _, count in work) == 1
        sums = (self._sum_one if is_one else self._sum_shards)(work, fetches, replica, step, flags)
        outside = self._layout.gather(sums.used_rows, replica) | sums.ahead
        total, summed = graphs.clocked(sums.total)
        loss, pauses, stops, finite = self._apply(total, step, outside, sums.statistics_before)
        exchanging = summed - sums.ready_at
        if self._sliced.places:
            finite, applied = graphs.clocked(finite & sums.are_slices_finite)
            with tf.control_dependencies([applied]):
                gathered = self._sliced.gather_weights()
            exchanging += graphs.clocked(gathered[-1])[1] - applied
        return loss, sums.waited, exchanging, pauses, stops, finite

    def _sum_one(
        self, work: Work, fetches: list[Fetch], replica: Any, step: Any, flags: Any
    ) -> _Sums:
        layout, buckets = self._layout, self._buckets
        batch, waited = fetches[0](replica)
        flat, apart, large, before = self._contributions[work[0][0]](batch, replica, step, *flags)
        token = buckets.start(large) if large else None
        (flat, token), ready = graphs.clocked((flat, token))
        ahead = buckets.finish(token) if large else {}
        used = layout.with_rows(layout.no_rows(), apart)
        if not self._sliced.places:
            return _Sums(self._sum_buffer(flat), used, before, waited, ready, ahead)
        # Nobody else sees this worker's slices, so its verdict on them rides with the rest.
        own = [tf.math.is_finite(tf.reduce_sum(ahead[place])) for place in self._sliced.places]
        total = self._sum_buffer(tf.concat([flat, [tf.cast(~tf.reduce_all(own), flat.dtype)]], 0))
        return _Sums(total[:-1], used, before, waited, ready, ahead, tf.equal(total[-1], 0))

    def _sum_buffer(self, flat: Any) -> Any:
        size = self._layout.compressed_size
        total = self._devices.sum(flat[size:] if size else flat, GRADIENTS_KEY)
        if size:
            halves = self._devices.sum(tf.cast(flat[:size], self._layout.wire), GRADIENTS_KEY)
            total = tf.concat([tf.cast(halves, flat.dtype), total], 0)
        return tf.ensure_shape(total, flat.shape)

    def _sum_shards(
        self, work: Work, fetches: list[Fetch], shard: Any, step: Any, flags: Any
    ) -> _Sums:
        """One after another, so that only one shard's activations are in memory."""
        layout = self._layout

        def add(local: LocalGradients, fetch: Fetch, shard: Any, waited: Any, used: Any) -> Any:
            batch, seconds = fetch(shard)
            flat, apart, _, before = self._contributions[local](batch, shard, step, *flags)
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
        return _Sums(total, so_far[2], before, so_far[1], ready, {})
