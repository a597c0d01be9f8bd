"""Builds, runs and exports a model on TensorFlow's devices."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.training import function_internals
from tfx_convoy.training.backend import Backend
from tfx_convoy.training.backends.tensorflow import planning
from tfx_convoy.training.backends.tensorflow.per_row import PerRowProgram
from tfx_convoy.training.backends.tensorflow.whole_batch import (
    TestSteps,
    Tracing,
    WholeBatchProgram,
)
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.export.saved_model import export, try_export
from tfx_convoy.training.model.user_model import Builder, UserModel, build_user_model
from tfx_convoy.training.reduce.reducer import Counting, Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.per_row.sliced_update import NOT_SLICED
from tfx_convoy.training.step.program import Reporter, StepProgram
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
        return build_user_model(self._job, rows, self.placement.replicas, self._reporter.notice)

    def build_state(self, user_model: UserModel) -> RunState:
        model, recipe = user_model.model, self._job.training
        return RunState(model, recipe, self.placement.replicas, user_model.survey)

    def survey_again(self, user_model: UserModel) -> None:
        self._scratch_folder = None  # the graph that is kept there is no longer the step
        given = user_model.model, user_model.features, user_model.sample
        user_model.survey = Builder().survey(self._job, *given)

    def build_program(
        self, user_model: UserModel, state: RunState, run: RunDirectory, audit: AuditLog | None
    ) -> StepProgram:
        job, devices, workers, reporter = self._job, self._devices, self.workers, self._reporter
        survey = user_model.survey
        tensors = [*(each.value.handle for each in state.variables), *survey.tensors]
        tensors += [generator.handle for generator in survey.generators]
        called = [*function_internals.python_functions().values()]  # before the split check's
        # Where XLA may refuse the user's code, its message must show the user's lines.
        folder = None if user_model.model.jit_compile else self._scratch_folder
        kept = KeptLoop(folder, devices, workers, tensors, called)
        plan = planning.plan_split(job, user_model, run, devices.replicas, workers, reporter)
        tracing = Tracing(job, user_model, devices, workers, reporter)
        test_steps = TestSteps(tracing, plan.evaluation)
        with function_internals.repeatable_function_names():
            if planning.choose_per_row(user_model, plan, devices.replicas, reporter.notice):
                return PerRowProgram(
                    job, user_model, state, devices, workers, reporter, audit, test_steps, kept
                )
            if job.distribution.update == "sliced":
                reporter.notice(NOT_SLICED.format("the step works on the whole batch"))
            if job.distribution.wire_type:
                reporter.notice("--compression is off, since the step works on the whole batch.")
            return WholeBatchProgram(tracing, plan.training, state, audit, test_steps, kept)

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
