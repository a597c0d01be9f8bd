"""A worker on the mesh. It builds, steps and exports in its own way, and shares the rest."""

import contextlib
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import keras
import tensorflow as tf

from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.system import linux
from tfx_convoy.training import keras_internals
from tfx_convoy.training.backends.jax import layout
from tfx_convoy.training.backends.jax.exporter import Handover, Order
from tfx_convoy.training.backends.jax.mesh import MeshStrategy, join
from tfx_convoy.training.backends.jax.state import MeshState
from tfx_convoy.training.backends.jax.step import MeshEvaluation, MeshStep
from tfx_convoy.training.backends.tensorflow import worker
from tfx_convoy.training.backends.tensorflow.program import BaseReplica
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.model.user_model import Builder, ModelContext, build_user_model
from tfx_convoy.training.process.agent_client import AgentClient

_REMEDY = "write the layer with keras.ops, or move that work to inputs_fn or Transform"


def work(assignment: Assignment, agent: AgentClient) -> None:
    agent.enter("joining")
    strategy = join(assignment, agent.notice)
    worker.train(assignment, agent, strategy, lambda: MeshReplica(assignment, strategy, agent))


class _MeshBuilder(Builder):
    def __init__(self, strategy: MeshStrategy, rows: int) -> None:
        self._strategy = strategy
        self._rows = rows

    def model(self, module: ModuleType, context: ModelContext, notice: Any) -> Any:
        mesh = self._strategy.mesh
        patterns = module.layout_fn(context) if hasattr(module, "layout_fn") else {}
        self._layouts = layout.CheckedLayouts(mesh, patterns)
        keras.distribution.set_distribution(
            self._layouts if patterns else keras.distribution.DataParallel(mesh)
        )
        with _naming_tensorflow():
            return module.model_fn(context)

    def first_pass(self, model: keras.Model, features: Any, records: list[bytes]) -> None:
        self.feed = Feed(features, self._rows)
        self._strategy.check_batch(self.feed.batch_spec)
        for layer in keras_internals.layers_of(model):
            if not layer.supports_jit:
                raise InputError(f"the layer {layer.name} runs only on TensorFlow; {_REMEDY}")
        batch = jax.tree.map(lambda t: t.numpy(), features.parse_for_training(tf.constant(records)))
        with _naming_tensorflow():
            keras_internals.build_from_shapes(model, batch)
        self._layouts.check_all_used(model)
        keras_internals.wrap_compiled_losses(model, lambda loss, *_: _checking_classes(loss))


def _checking_classes(loss: keras.Loss) -> Any:
    """JAX gives a row whose class is out of range no loss, where TensorFlow refuses it."""
    if getattr(loss, "fn", None) is not keras.losses.sparse_categorical_crossentropy:
        return loss
    settings = loss.get_config()

    def checked(labels: Any, outputs: Any, weights: Any = None) -> Any:
        is_stray = (labels < 0) | (labels >= outputs.shape[settings.get("axis", -1)])
        if settings.get("ignore_class") is not None:
            is_stray &= labels != settings["ignore_class"]
        return jax.numpy.where(is_stray.any(), jax.numpy.nan, loss(labels, outputs, weights))

    return checked


@contextlib.contextmanager
def _naming_tensorflow() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ConvoyError):
            files = [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
            if "TracerArrayConversion" in f"{cause!r}" and any("/tensorflow/" in f for f in files):
                raise InputError(
                    f"a layer calls TensorFlow, which JAX cannot run; {_REMEDY}"
                ) from error
            cause = cause.__context__
        if cause:  # one of ours, which Keras has wrapped
            raise cause from None
        raise


class MeshReplica(BaseReplica):
    strategy: MeshStrategy
    profiler = jax.profiler.start_trace, jax.profiler.stop_trace

    def __init__(self, assignment: Assignment, strategy: MeshStrategy, agent: AgentClient) -> None:
        super().__init__(assignment, strategy, agent)
        job, size = self.job, self.job.training.global_batch_size
        if size % strategy.replicas:
            raise InputError(
                f"the global batch of {size} does not divide by the {strategy.replicas} devices "
                "along the mesh's batch axis; change --global-batch-size or --mesh"
            )
        self.slots = [strategy.own_rows(size)]
        builder = _MeshBuilder(strategy, len(self.slots[0]))
        keras.config.disable_traceback_filtering()  # or TensorFlow's frames could not be seen
        with self._building():
            self.user_model = build_user_model(
                job, size // strategy.replicas, strategy.replicas, agent.notice, builder
            )
            self.feeds = [builder.feed]
            self.state = state = MeshState(self.user_model.model, job.training, strategy)
            self.step = MeshStep(job, state, strategy, self._audit_log())
        self.user_model.callbacks.run_everywhere(is_chief=strategy.is_chief)
        agent.notice(layout.summary(self.user_model.model))

    def explain_divergence(self, iterators: list[Any]) -> None:
        self.agent.notice("On JAX, a class or a table's row that is out of range gives a NaN too.")

    def evaluation(self, data: PackedSplit) -> MeshEvaluation:
        return MeshEvaluation(self.job, self.user_model, self.strategy, self.agent, data)

    def export(
        self, run: RunDirectory, saver: Checkpointer | None, step: int, metrics: Metrics
    ) -> None:
        """From a process on the TensorFlow backend: TF Serving cannot run what JAX exports."""
        assert saver
        assignment = self._assignment
        weights = Handover(step=step, term=assignment.term, attempt=assignment.attempt)
        self.agent.enter("exporting")
        saver.save_aside(weights)
        if not self.strategy.is_chief:
            return
        order = Order(
            assignment=assignment, weights=weights, metrics=metrics, replicas=self.strategy.replicas
        )
        result = subprocess.run(
            [
                sys.executable,
                "-P",
                "-m",
                "tfx_convoy.training.backends.jax.exporter",
                str(os.getpid()),
            ],
            input=order.model_dump_json().encode(),
            stdout=subprocess.PIPE,
            env=os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""},
        )
        for line in result.stdout.splitlines():
            self.agent.send(event := events.event_parser().validate_json(line))
            if isinstance(event, events.Failure):
                raise event.as_error()
        if result.returncode:
            raise RuntimeError(f"the exporter {linux.describe_exit(result.returncode)}")
        run.delete_folder(rundir.HANDOVER)
