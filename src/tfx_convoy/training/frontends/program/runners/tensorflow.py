"""Runs the steps of a program on TensorFlow's back end, partitioned by our rules or on a mesh."""

import functools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import digests, graphs, keras_internals
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program import adapted
from tfx_convoy.training.frontends.program.runners import many_steps
from tfx_convoy.training.frontends.program.runners.base import ProgramRunner
from tfx_convoy.training.frontends.program.runners.many_steps import Loop
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.stand_ins import strategies
from tfx_convoy.training.inputs.batches import Batches
from tfx_convoy.training.model.survey import Surveyor, overrides
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.per_replica import PerReplica
from tfx_convoy.training.step.tracing import Method, TracedStep, Tracer, rows_in
from tfx_convoy.training.step.xla.tracing import for_xla


def _without_static_rows() -> AbstractContextManager[None]:
    """Keras weights each output's loss by the batch size only if its own trace would know that."""

    def update(own: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
        is_size = isinstance(sample_weight, int) and metric.name.endswith("_loss")
        return own(metric, values, None if is_size else sample_weight)

    return wrapping(keras.metrics.Mean, "update_state", update)


class TensorFlowRunner(ProgramRunner):
    def __init__(self, session: Session, model: Any, batch: Batches, method: Method) -> None:
        """This builds the model and its optimizer."""
        super().__init__(session, model, method)
        self._tracer = Tracer(model, method)
        session.agent.enter("building")
        surveyor = Surveyor(model)
        self._tracer.patches = [_without_static_rows] if self._hides_rows(batch.spec) else []
        with self._tracing(batch.rows):
            self._first = self._tracer.trace(batch.spec_with_rows, batch.rows, surveyor)
        survey = surveyor.survey_of(traced := self._first.function)
        if session.workers.size > 1:
            words = zlib.crc32(repr(adapted.vocabularies(model)).encode())
            self._check_constants(np.array([graphs.constants_checksum(traced), words]))
        # The statistics have a digest of their own, since noise in the data changes them.
        left_out = {np.asarray(each).tobytes() for each in adapted.statistics(model)}
        is_wanted = session.is_chief and self._is_training
        digest = digests.of_trace(traced, left_out) if is_wanted else ""
        session.agent.enter("waiting")
        self.digest = broadcast_bytes(session.workers, digest.encode()).decode()
        own = map(keras_internals.tf_variable, model.variables)  # Keras 2 lists vocabularies too.
        self.variables = [each for each in own if isinstance(each, tf.Variable)]
        self.variables += [*survey.captured, *survey.generators]
        self._captured, self._is_per_replica = survey.captured, self._relies_on_its_strategy()

    def _hides_rows(self, declared: Any, *, is_first_size: bool = True) -> bool:
        """Keras traces on its first batch as it is, and on further sizes without their number."""
        if int(self._model.steps_per_execution or 1) == 1:
            return not is_first_size
        return all(x.shape[0] is None for x in tf.nest.flatten(declared) if x and x.shape.rank)

    def forget_traces(self) -> None:
        super().forget_traces()
        with self._tracing(self._first.rows):
            self._first = self._tracer.trace(self._first.spec, self._first.rows)

    def _relies_on_its_strategy(self) -> bool:
        model, replicas = self._model, self._session.devices.replicas
        is_own = any(overrides(model, name) for name in (self._tracer.method, "compute_loss"))
        told = strategies.replicas_of(model) if is_own else 1
        if told not in (1, replicas):
            raise InputError(
                f"the model has a step of its own under a strategy of {told} replicas, but the run "
                f"has {replicas}; pass --shards {told}, which fixes their number"
            )
        return told > 1

    def _built(self, spec: Any, rows: int, declared: Any) -> Loop:
        devices = self._session.devices
        hides = self._hides_rows(declared, is_first_size=rows == self._first.rows)
        self._tracer.patches = [_without_static_rows] if hides else []
        if not devices.mesh:
            return self._partitioned(spec, rows, devices)
        if loop := self._on_mesh(spec, rows):
            return loop
        if self._is_training and rows == self._first.rows:
            raise InputError(
                f"the model has a step of its own, so each of the mesh's {devices.replicas} "
                f"replicas needs an equal part of the batch of {rows}, with dense inputs of a "
                "fixed shape; change the batch, or choose another strategy"
            )
        hosts = devices.of_the_hosts()
        return many_steps.between_calls_of(devices, hosts, self._partitioned(spec, rows, hosts))

    def _on_mesh(self, spec: Any, rows: int) -> Loop | None:
        """Return None if the step is that of one replica, and the replicas' shapes would differ."""
        from tfx_convoy.training.step.xla.step import MeshStep  # JAX is an extra.

        devices, notice = self._session.devices, self._session.agent.notice
        tracer = Tracer(self._model, self._method)
        tracer.patches = [*self._tracer.patches, functools.partial(for_xla, self._model)]
        has_rows, (count, rest) = rows_in(spec, rows), divmod(rows, devices.replicas)
        if not self._is_per_replica:
            traced = tracer.trace(spec, rows)
        elif rest:
            return None
        else:
            own = tf.nest.map_structure(lambda leaf: _with_rows(leaf, rows, count), spec)
            traced = self._trace_of_replica(tracer, own, devices.placement.slots(rows), count)
        if self._is_training and (text := graphs.unrepeatable(graphs.op_types(traced.function))):
            notice(text)
        self._warn_of_an_uneven_batch(rows)
        function = traced.of_batch(takes_number=self._is_per_replica)
        step = MeshStep(
            function, has_rows, rows, devices, notice, is_per_replica=self._is_per_replica
        )
        if not step.fits:
            return None
        return many_steps.on_mesh(step, has_rows, devices.placement.workers, traced.log_names)

    def _partitioned(self, spec: Any, rows: int, devices: Devices) -> Loop:
        session = self._session
        traced: TracedStep | Callable[[list[range], int], TracedStep] = self._first
        if self._is_per_replica:
            traced = functools.partial(self._trace_of_replica, self._tracer, spec)
        elif repr(spec) != repr(self._first.spec):
            traced = self._tracer.trace(spec, rows)
        compiles = bool(self._model.jit_compile)
        step = Step(
            traced,
            rows,
            devices,
            session.job.distribution,
            jit_compile=compiles,
            may_fuse=self._is_training,
        )
        for text in step.notices() if self._is_training else ():
            session.agent.notice(text)
        specs, rank = many_steps.input_specs(step), session.workers.rank
        loops = step.for_each_lane(functools.partial(many_steps.run_steps, step, rank))
        folder = session.assignment.scratch_folder if self._is_training and not compiles else None
        key = folder and (digests.of_trace(step.traced.function), repr(spec))
        traces = KeptLoop(folder, step, key).or_traced(lambda: devices.traces(loops, *specs))
        return Loop(devices.running_each(traces), many_steps.cut_for(step), step.traced.log_names)

    def _trace_of_replica(
        self, tracer: Tracer, spec: Any, slots: list[range], rows: int
    ) -> TracedStep:
        def replica(number: Any) -> tuple[PerReplica, list[Any]]:
            return PerReplica(self._model, slots, rows, number), self._captured

        return tracer.trace(spec, slots[-1].stop, replica=replica)


def _with_rows(leaf: Any, old: int, new: int) -> Any:
    is_dense = isinstance(leaf, tf.TensorSpec) and leaf.shape.rank and leaf.shape[0] == old
    return tf.TensorSpec([new, *leaf.shape[1:]], leaf.dtype) if is_dense else leaf
