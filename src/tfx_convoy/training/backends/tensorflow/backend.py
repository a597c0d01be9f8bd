"""Builds, runs and exports a model on TensorFlow's devices."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.training.backend import Backend
from tfx_convoy.training.backends.tensorflow.program import PerRowProgram
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.export.saved_model import export
from tfx_convoy.training.model.user_model import UserModel, build_user_model
from tfx_convoy.training.reduce.reducer import Counting, Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.program import Reporter, StepProgram


class TensorFlowBackend(Backend):
    workers: Counting
    tracer = tf.profiler.experimental.start, tf.profiler.experimental.stop

    def __init__(
        self, job: JobSpec, devices: Devices, workers: Reducer, reporter: Reporter
    ) -> None:
        self.placement = devices.placement
        self.workers = Counting(workers)
        self._job = job
        self._devices = devices
        self._reporter = reporter

    def count_exchanges(self) -> int:
        return self._devices.count_exchanges() + self.workers.exchanges

    def build_model(self) -> UserModel:
        slots = self.placement.slots(self._job.training.global_batch_size)
        rows = len(slots[self._devices.own_replicas[0]])
        return build_user_model(self._job, rows, self.placement.replicas, self._reporter.notice)

    def build_program(self, user_model: UserModel, audit: AuditLog | None) -> StepProgram:
        job, devices = self._job, self._devices
        return PerRowProgram(job, user_model, devices, self.workers, self._reporter, audit)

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
