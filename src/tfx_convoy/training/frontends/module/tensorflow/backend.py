"""Builds, runs and exports a model on TensorFlow's devices."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.collectives.reducer import Counting, Reducer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.export.saved_model import export, try_export
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.frontends.module.tensorflow.builder import TensorFlowBuilder
from tfx_convoy.training.frontends.module.tensorflow.runner import DeviceRunner
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.user_model import UserModel, build_user_model
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.runner import Reporter
from tfx_convoy.training.step.state import RunState


class TensorFlowBackend(Backend):
    workers: Counting
    tracer = tf.profiler.experimental.start, tf.profiler.experimental.stop

    def __init__(
        self,
        job: JobSpec,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
        scratch_folder: str | None = None,
    ) -> None:
        self.placement = devices.placement
        self.workers = Counting(workers)
        self._job = job
        self._devices = devices
        self._reporter = reporter
        self._scratch_folder = scratch_folder

    def count_exchanges(self) -> int:
        return self._devices.count_exchanges() + self.workers.exchanges

    def build_model(self) -> UserModel:
        slots = self.placement.slots(self._job.training.global_batch_size)
        rows = len(slots[0 if self.placement.shards else self._devices.own_replicas[0]])
        replicas, notice = self.placement.replicas, self._reporter.notice
        return build_user_model(self._job, rows, replicas, notice, TensorFlowBuilder())

    def build_state(self, user_model: UserModel) -> RunState:
        model, recipe = user_model.model, self._job.training
        return RunState(model, recipe, self.placement.replicas, user_model.survey)

    def survey_again(self, user_model: UserModel) -> None:
        given = user_model.model, user_model.features, user_model.sample
        user_model.survey = TensorFlowBuilder().survey(self._job, *given)

    def build_runner(
        self, user_model: UserModel, state: RunState, audit: AuditLog | None
    ) -> DeviceRunner:
        given = self._devices, self._reporter, audit, self._scratch_folder
        with blaming_module(self._job.module, CANNOT_TRAIN):
            return DeviceRunner(self._job, user_model, state, *given)

    def try_export(self, user_model: UserModel) -> None:
        try_export(user_model, self._job, self._reporter.notice)

    def whole(self, variable: Any) -> NDArray[Any]:
        return np.asarray(variable.numpy())

    def export(
        self,
        user_model: UserModel,
        run: RunDirectory,
        checkpointer: Checkpointer | None,
        step: int,
        metrics: Metrics,
    ) -> None:
        if self.workers.rank == 0:
            self._reporter.enter("exporting")
            export(user_model, run, self._job, step, metrics, self._reporter.notice)
