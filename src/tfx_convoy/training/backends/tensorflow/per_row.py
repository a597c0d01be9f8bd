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
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import overrides
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.evaluation import Evaluation, rows_to_evaluate
from tfx_convoy.training.step.exchange import Layout
from tfx_convoy.training.step.gradients import LocalGradients
from tfx_convoy.training.step.loop import StepLoop, auditing
from tfx_convoy.training.step.objective import Objective
from tfx_convoy.training.step.program import BatchHook, Reporter
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.tables import row_updates
from tfx_convoy.training.step.train_step import TrainStep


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
    ) -> None:
        self.state = state
        self._test_steps = test_steps
        self._is_tested_by_keras = overrides(user_model.model, "test_step") or bool(
            user_model.callbacks.having(*TEST_BATCH_HOOKS)
        )
        self._job = job
        self._devices = devices
        model, recipe = user_model.model, job.training
        slots = devices.placement.slots(recipe.global_batch_size)
        with blaming_module(job.module, CANNOT_TRAIN):
            self._seeds = Seeds(user_model.generators, recipe.seed, devices.replicas)
            objective = Objective(model, devices, recipe.global_batch_size)
            feeds = _feeds(user_model, slots, devices.lanes(side_by_side=False))
            specs = {feed.rows: feed.batch_spec for own in feeds.values() for feed in own}
            traces = {  # replicas with as many rows share one
                rows: LocalGradients(model, objective, devices, spec, rows, reporter.notice)
                for rows, spec in specs.items()
            }
            if any(local.exchanges for local in traces.values()) and devices.placement.shards:
                feeds = _feeds(user_model, slots, devices.lanes(side_by_side=True))
            self._gradients = traces
        reporter.enter("waiting")
        compressed = job.distribution.compression == "float16"
        by_rows = row_updates([model.optimizer])
        own = [traces[len(slots[replica])] for replica in devices.own_replicas]
        self.layout = Layout(own, devices, workers, by_rows, compressed=compressed)
        reporter.enter("building")
        with blaming_module(job.module, CANNOT_TRAIN):
            step = TrainStep(
                state,
                {n: tuple((traces[f.rows], f.parts) for f in own) for n, own in feeds.items()},
                self.layout,
                self._seeds,
                devices,
                reporter.notice,
                may_compile=job.distribution.xla,
            )
            self._loop = StepLoop(step.by_lane, feeds, state, devices, auditing(audit))
        self.feeds = self._loop.feeds
        self._evaluation = Evaluation(
            user_model, objective, devices, workers, reporter, recipe.global_batch_size
        )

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
            local = self._gradients[feed.rows]
            for _ in range(feed.parts if local.suits_xla else 0):
                local.compute(Feed.split(next(iterator))[1])


def _feeds(user_model: UserModel, slots: list[range], lanes: list[Lane]) -> dict[Lane, list[Feed]]:
    """A lane has one for each size among its replicas."""

    def feeds_of(lane: Lane) -> Iterator[Feed]:
        for _, group in itertools.groupby(slots[lane.start : lane.stop], len):
            alike = list(group)
            yield Feed(user_model.features, range(alike[0].start, alike[-1].stop), len(alike))

    return {lane: list(feeds_of(lane)) for lane in lanes}
