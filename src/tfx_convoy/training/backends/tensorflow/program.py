"""Our own step on TensorFlow: each device takes its rows' gradients, and one sum joins them."""

from collections.abc import Sequence
from typing import Any

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.evaluation import Evaluation, rows_to_evaluate
from tfx_convoy.training.step.exchange import Layout
from tfx_convoy.training.step.gradients import LocalGradients
from tfx_convoy.training.step.objective import Objective
from tfx_convoy.training.step.program import Reporter, StepProgram, StepsResult
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.train_step import TrainStep


class PerRowProgram(StepProgram):
    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
        audit: AuditLog | None,
    ) -> None:
        self._job = job
        self._devices = devices
        model, recipe = user_model.model, job.training
        slots = devices.placement.slots(recipe.global_batch_size)
        with blaming_module(job.module, CANNOT_TRAIN):
            self.state = RunState(model, recipe, devices.replicas)
            self.feeds = [Feed(user_model.features, slots[own]) for own in devices.own_replicas]
            self._seeds = Seeds(model, recipe.seed, devices.replicas)
            objective = Objective(model, devices, recipe.global_batch_size)
            traces: dict[int, LocalGradients] = {}  # replicas with as many rows share one
            for feed in self.feeds:
                if (rows := len(feed.slots)) not in traces:
                    devices.check_batch(feed.batch_spec)
                    traces[rows] = LocalGradients(
                        model, objective, devices, feed.batch_spec, rows, reporter.notice
                    )
            self._gradients = [traces[len(feed.slots)] for feed in self.feeds]
        reporter.enter("waiting")
        compressed = job.distribution.compression == "float16"
        self.layout = Layout(self._gradients, devices, workers, compressed=compressed)
        reporter.enter("building")
        with blaming_module(job.module, CANNOT_TRAIN):
            self._step = TrainStep(
                self.state,
                self._gradients,
                self.layout,
                self._seeds,
                devices,
                self.feeds,
                reporter.notice,
                may_compile=job.distribution.xla,
                audit=audit,
            )
        self._evaluation = Evaluation(
            user_model, objective, devices, workers, reporter, recipe.global_batch_size
        )

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        return self._step(iterators, step, pause_at, stop=stop)

    def evaluate(self, data: PackedSplit) -> Metrics:
        return self._evaluation.run(data, rows_to_evaluate(self._job, data))

    def seed_for(self, step: int) -> None:
        self._seeds.set_for(step, self._devices.own_replicas[0])

    def explain_divergence(self, iterators: Sequence[Any]) -> None:
        """XLA turns a label that is out of range into a NaN. The plain ops name it."""
        for local, iterator in zip(self._gradients, iterators, strict=True):
            if local.suits_xla:
                local.compute(Feed.split(next(iterator))[1])

    def push_state(self) -> None:
        self._devices.mirrors.refresh()

    def pull_state(self) -> None:
        self._devices.pull_state()
