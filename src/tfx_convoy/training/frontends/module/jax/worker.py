"""A worker on the mesh: it joins its peers, and starts the controller."""

import os
import subprocess
import sys
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from tfx_convoy.errors import InputError
from tfx_convoy.run import deletion, events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.system import linux
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.frontends.module import task
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.frontends.module.jax import exporter
from tfx_convoy.training.frontends.module.jax.builder import MeshBuilder, naming_tensorflow
from tfx_convoy.training.frontends.module.jax.joining import join
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.user_model import UserModel, build_user_model
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.runner import StepRunner
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.xla import layout
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.step.xla.runner import MeshRunner
from tfx_convoy.training.step.xla.state import MeshState
from tfx_convoy.training.step.xla.step import ONLY_TENSORFLOW

_ON_THE_CPU = {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def work(assignment: Assignment, agent: AgentClient) -> None:
    agent.enter("joining")
    task.train(assignment, agent, JaxBackend(assignment, join(assignment, agent.notice), agent))


class JaxBackend(Backend):
    tracer = jax.profiler.start_trace, jax.profiler.stop_trace

    def __init__(self, assignment: Assignment, mesh: Mesh, agent: AgentClient) -> None:
        self.placement = mesh.placement
        self.workers = mesh.workers
        self._assignment = assignment
        self._job = assignment.job
        self._mesh = mesh
        self._agent = agent

    def count_exchanges(self) -> int:
        return self._mesh.workers.exchanges + self._mesh.steps_begun

    def build_model(self) -> UserModel:
        size, replicas = self._job.training.global_batch_size, self._mesh.replicas
        if size % replicas:
            raise InputError(
                f"the global batch of {size} does not divide by the {replicas} devices "
                "along the mesh's batch axis; change --global-batch-size or --mesh"
            )
        keras.config.disable_traceback_filtering()  # or TensorFlow's frames could not be seen
        notice, builder = self._agent.notice, MeshBuilder(self._mesh)
        user_model = build_user_model(self._job, size // replicas, replicas, notice, builder)
        user_model.callbacks.run_everywhere(is_chief=self.workers.rank == 0)
        notice(layout.summary(user_model.model))
        return user_model

    def build_state(self, user_model: UserModel) -> MeshState:
        model, recipe, replicas = user_model.model, self._job.training, self._mesh.replicas
        return MeshState(model, recipe, replicas, user_model.survey, self.workers.rank)

    def survey_again(self, user_model: UserModel) -> None:
        raise InputError(f"a callback compiles the model or changes trainable, {ONLY_TENSORFLOW}")

    def build_runner(
        self, user_model: UserModel, state: RunState, audit: AuditLog | None
    ) -> StepRunner:
        assert isinstance(state, MeshState)
        with blaming_module(self._job.module, CANNOT_TRAIN), naming_tensorflow():
            return MeshRunner(self._job, user_model, state, self._mesh, self._agent, audit)

    def try_export(self, user_model: UserModel) -> None:
        self._run_exporter(None, {})

    def whole(self, variable: Any) -> NDArray[Any]:
        return np.asarray(multihost_utils.process_allgather(variable.value, tiled=True))

    def export(
        self,
        user_model: UserModel,
        run: RunDirectory,
        checkpointer: Checkpointer | None,
        step: int,
        metrics: Metrics,
    ) -> None:
        """From a process on the TensorFlow backend: TF Serving cannot run what JAX exports."""
        assert checkpointer
        assignment = self._assignment
        weights = exporter.Handover(step=step, term=assignment.term, attempt=assignment.attempt)
        self._agent.enter("exporting")
        checkpointer.save_aside(weights)
        if self.workers.rank == 0:
            self._run_exporter(weights, metrics)
            deletion.delete_own(run, rundir.HANDOVER)

    def _run_exporter(self, weights: exporter.Handover | None, metrics: Metrics) -> None:
        assignment = self._assignment
        order = exporter.Order(
            assignment=assignment, weights=weights, metrics=metrics, replicas=self._mesh.replicas
        )
        result = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                exporter.__name__,
                str(os.getpid()),
            ],
            input=order.model_dump_json().encode(),
            stdout=subprocess.PIPE,
            env=os.environ | _ON_THE_CPU,
        )
        for line in result.stdout.splitlines():
            self._agent.send(event := events.event_parser().validate_json(line))
            if isinstance(event, events.Failure):
                raise event.as_error()
        if result.returncode:
            raise RuntimeError(f"the exporter {linux.describe_exit(result.returncode)}")
