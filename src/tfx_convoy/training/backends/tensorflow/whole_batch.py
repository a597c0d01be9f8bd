"""For any other model: its own `train_step` and `test_step` on the global batch, layers split."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.backends.tensorflow.program import DeviceProgram
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import overrides, run_step
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.split.rows import Rows
from tfx_convoy.training.split.tracing import Splits, SplitTracing, loss_in, numbers_in
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.evaluation import batches_of, plain, rows_to_evaluate
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.loop import Fetch, StepLoop, auditing, trace_loops
from tfx_convoy.training.step.program import BatchHook, Reporter
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState, as_logs


class Tracing(SplitTracing):
    """What a training and a test step share."""

    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
    ) -> None:
        super().__init__(job, user_model.survey, devices, workers, reporter, "summed")
        self.user_model = user_model
        self.seeds = Seeds(user_model.generators, job.training.seed, 1)


class TestSteps:
    """Evaluates as Keras does: batch by batch, in the order of the files."""

    def __init__(self, tracing: Tracing, splits: Splits) -> None:
        self._tracing = tracing
        self._splits = splits
        self._traced: dict[int, Callable[..., Any]] = {}

    def trace(self, data: PackedSplit) -> None:
        tracing = self._tracing
        rows, size = rows_to_evaluate(tracing.job, data), tracing.job.training.global_batch_size
        for count in sorted({min(rows, size), rows % size} - {0} - self._traced.keys()):
            tracing.reporter.enter("building")
            splits = self._splits if count >= tracing.devices.replicas else {}
            trace = functools.partial(self._trace, count)
            self._traced[count] = tracing.split_if_possible(trace, splits, CANNOT_EVALUATE)

    def _trace(self, count: int, splits: Splits) -> Callable[..., Any]:
        tracing, built = self._tracing, self._tracing.user_model

        def test(rows_of: Callable[[Any], Rows], replica: Any, records: Any) -> Any:
            batch = built.features.parse(records)
            with tracing.splitting(rows_of(replica), splits):
                logs = run_step(built.model.test_step, batch)
            return numbers_in(logs)

        spec = tf.TensorSpec([count], tf.string)
        return tracing.devices.trace_each(tracing.for_each_lane(test, count, splits), spec)

    def run(self, data: PackedSplit, step: int, hook: BatchHook | None) -> Metrics:
        tracing, model = self._tracing, self._tracing.user_model.model
        self.trace(data)
        tracing.reporter.enter("compiling")
        model.reset_metrics()
        tracing.seeds.set_for(step, 0)
        tracing.devices.mirrors.refresh()
        rows, logs = range(rows_to_evaluate(tracing.job, data)), {}
        size = tracing.job.training.global_batch_size
        for number, records in enumerate(batches_of(data, rows, size, data.in_file_order)):
            if hook:
                hook(number, None)
                tracing.devices.mirrors.refresh()
            logs = self._traced[len(records)](tf.constant(records))
            tracing.reporter.enter("evaluating")
            if hook:
                hook(number, functools.partial(as_logs, logs))
        return {
            name: plain(value) for name, value in keras_internals.epoch_logs(model, logs).items()
        }


class WholeBatchProgram(DeviceProgram):
    def __init__(
        self,
        tracing: Tracing,
        splits: Splits,
        state: RunState,
        audit: AuditLog | None,
        test_steps: TestSteps,
        kept: KeptLoop,
    ) -> None:
        self.state = state
        self._tracing = tracing
        self._test_steps = test_steps
        self._devices = devices = tracing.devices
        size = tracing.job.training.global_batch_size
        note = auditing(audit, devices.placement.slots(size))

        self._ops: set[str] = set()
        whole = functools.partial(Feed, tracing.user_model.features, range(size))
        with blaming_module(tracing.job.module, CANNOT_TRAIN):
            first = whole()

        def trace(splits: Splits) -> StepLoop:
            steps = tracing.for_each_lane(functools.partial(self._one_step, splits), size, splits)
            feeds = {lane: [whole() if number else first] for number, lane in enumerate(steps)}
            return trace_loops(steps, feeds, state, devices, note)

        attempt = functools.partial(tracing.split_if_possible, trace, splits, CANNOT_TRAIN)
        self._take_loop(kept, tracing.reporter, {devices.own_replicas: [first]}, attempt)
        if text := graphs.unrepeatable(self._ops):
            tracing.reporter.notice(text)

    def _one_step(
        self,
        splits: Splits,
        rows_of: Callable[[Any], Rows],
        fetches: list[Fetch],
        replica: Any,
        step: Any,
        *wishes: Any,
    ) -> tuple[Any, ...]:
        tracing, rows = self._tracing, rows_of(replica)
        batch, waited = fetches[0](replica)
        model, losses = tracing.user_model.model, list[Any]()
        tracing.seeds.set_for(step, 0)

        def train(batch: Any, factor: Any) -> Any:
            with (
                tracing.splitting(rows, splits),
                keras_internals.learning_rate_times(factor),
                keras_internals.noting_loss(model, losses.append),
            ):
                logs = run_step(model.train_step, batch)
            self._ops = {op.type for op in tf.compat.v1.get_default_graph().get_operations()}
            self.state.note_logs(logs)
            is_ours = losses and not overrides(model, "train_step")
            return tf.reduce_mean(tf.cast(losses[-1] if is_ours else loss_in(logs), tf.float32))

        loss = tracing.compiled_if_asked(model, train)(batch, self.state.rate_factor(step))
        with tf.control_dependencies([loss]):
            flags = tf.cast(tf.stack([*wishes, ~tf.math.is_finite(loss)]), tf.float32)
        pauses, stops, diverged = tf.unstack(rows.sum([flags])[0])
        return loss, waited, tf.add_n(rows.seconds), pauses > 0, stops > 0, tf.equal(diverged, 0)

    def evaluate(self, data: PackedSplit, step: int, hook: BatchHook | None = None) -> Metrics:
        return self._test_steps.run(data, step, hook)

    def try_evaluation(self, data: PackedSplit) -> None:
        self._test_steps.trace(data)

    def seed_for(self, step: int) -> None:
        self._tracing.seeds.set_for(step, 0)

    def explain_divergence(self, iterators: Sequence[Any]) -> None:
        """The plain ops have run, and would have raised."""
