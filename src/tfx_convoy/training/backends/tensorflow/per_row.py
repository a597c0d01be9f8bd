"""For a loss of per-row terms: each device takes its rows' gradients, and one sum joins them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.backends.tensorflow.program import DeviceProgram
from tfx_convoy.training.backends.tensorflow.whole_batch import TestSteps
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS, TRAIN_BATCH_HOOKS
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import overrides
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.evaluation import Evaluation, rows_to_evaluate
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.loop import Feeds, StepLoop, auditing, trace_loops
from tfx_convoy.training.step.objective import Objective
from tfx_convoy.training.step.per_row.buckets import Buckets
from tfx_convoy.training.step.per_row.exchange import Layout
from tfx_convoy.training.step.per_row.gradients import LocalGradients
from tfx_convoy.training.step.per_row.sliced_update import NOT_SLICED, SlicedUpdate, obstacle
from tfx_convoy.training.step.per_row.train_step import TrainStep
from tfx_convoy.training.step.program import BatchHook, Reporter
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.tables import row_updates


class PerRowProgram(DeviceProgram):
    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        state: RunState,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
        audit: AuditLog | None,
        test_steps: TestSteps,
        kept: KeptLoop,
    ) -> None:
        self.state = state
        self._test_steps = test_steps
        self._is_tested_by_keras = overrides(user_model.model, "test_step") or bool(
            user_model.callbacks.having(*TEST_BATCH_HOOKS)
        )
        self._job = job
        self._devices = devices
        self._user_model = user_model
        self._reporter = reporter
        self._gradients: dict[int, LocalGradients] = {}
        size = job.training.global_batch_size
        self._slots = devices.placement.slots(size)
        with blaming_module(job.module, CANNOT_TRAIN):
            self._seeds = Seeds(user_model.generators, job.training.seed, devices.replicas)
            self._objective = Objective(user_model.model, devices, size)
            feeds = _feeds(user_model, self._slots, devices.lanes(side_by_side=False))
            self.sliced = SlicedUpdate(user_model.model, devices, is_wanted=self._may_slice())
        kept.know(self.sliced.handles)
        self._take_loop(kept, reporter, feeds, lambda: self._trace(feeds, workers, audit))
        self._evaluation = Evaluation(user_model, self._objective, devices, workers, reporter, size)

    def _may_slice(self) -> bool:
        if self._job.distribution.update == "whole":
            return False
        built = self._user_model
        has_hooks = bool(built.callbacks.having(*TRAIN_BATCH_HOOKS))
        if reason := obstacle(built.model, self._devices, has_batch_hooks=has_hooks):
            self._reporter.notice(NOT_SLICED.format(reason))
        return not reason

    def _trace(self, feeds: Feeds, workers: Reducer, audit: AuditLog | None) -> StepLoop:
        job, devices, reporter, slots = self._job, self._devices, self._reporter, self._slots
        with blaming_module(job.module, CANNOT_TRAIN):
            traces = {f.rows: self._gradients_for(f) for own in feeds.values() for f in own}
            if any(local.exchanges for local in traces.values()) and devices.placement.shards:
                feeds = _feeds(self._user_model, slots, devices.lanes(side_by_side=True))
        reporter.enter("waiting")
        wire, by_rows = job.distribution.wire_type, row_updates([self.state.model.optimizer])
        own = [traces[len(slots[replica])] for replica in devices.own_replicas]
        self.sliced.choose(own[0])
        if self.sliced.is_wanted and not self.sliced.places:
            reporter.notice(NOT_SLICED.format("no dense weight is large and free of constraints"))
        buckets = Buckets(own[0], devices, self.sliced.places, wire)
        self.layout = Layout(own, devices, workers, by_rows, buckets.specs, wire)
        reporter.enter("building")
        with blaming_module(job.module, CANNOT_TRAIN):
            step = TrainStep(
                self.state,
                {n: tuple((traces[f.rows], f.parts) for f in own) for n, own in feeds.items()},
                self.layout,
                buckets,
                self.sliced,
                self._seeds,
                devices,
                reporter.notice,
                may_compile=job.distribution.xla,
            )
            note, around = auditing(audit), self.sliced.calling
            return trace_loops(step.by_lane, feeds, self.state, devices, note, around)

    def _gradients_for(self, feed: Feed) -> LocalGradients:
        """Replicas with as many rows share one."""
        if feed.rows not in self._gradients:
            given = self.state.model, self._objective, self._devices, feed.batch_spec, feed.rows
            self._gradients[feed.rows] = LocalGradients(*given, self._reporter.notice)
        return self._gradients[feed.rows]

    def evaluate(self, data: PackedSplit, step: int, hook: BatchHook | None = None) -> Metrics:
        if self._is_tested_by_keras:
            return self._test_steps.run(data, step, hook)
        seed = functools.partial(self._seeds.set_for, step)
        return self._evaluation.run(data, rows_to_evaluate(self._job, data), seed)

    def try_evaluation(self, data: PackedSplit) -> None:
        if self._is_tested_by_keras:
            self._test_steps.trace(data)
            return
        with blaming_module(self._job.module, CANNOT_EVALUATE):
            self._evaluation.trace()

    def seed_for(self, step: int) -> None:
        self._seeds.set_for(step, self._devices.own_replicas[0])

    def explain_divergence(self, iterators: Sequence[Any]) -> None:
        """XLA turns a label that is out of range into a NaN. The plain ops name it."""
        for feed, iterator in zip(self.feeds, iterators, strict=True):
            local = self._gradients_for(feed)
            for _ in range(feed.parts if local.suits_xla else 0):
                local.compute(Feed.split(next(iterator))[1])


def _feeds(user_model: UserModel, slots: list[range], lanes: list[Lane]) -> Feeds:
    """A lane has one for each size among its replicas."""

    def feeds_of(lane: Lane) -> Iterator[Feed]:
        for _, group in itertools.groupby(slots[lane.start : lane.stop], len):
            alike = list(group)
            yield Feed(user_model.features, range(alike[0].start, alike[-1].stop), len(alike))

    return {lane: list(feeds_of(lane)) for lane in lanes}
