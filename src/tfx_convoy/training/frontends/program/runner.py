"""Runs many of a program's steps in one call, with a graph for each size of batch."""

import contextlib
import functools
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import digests, graphs, keras_internals
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program import adapted, many_steps, stand_ins
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.batches import Batches, Cut
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import Surveyor, overrides
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.per_replica import PerReplica
from tfx_convoy.training.step.state import as_logs
from tfx_convoy.training.step.tracing import Method, TracedStep, Tracer

_MOST_SIZES = 16


class Ran(NamedTuple):
    steps: int
    is_finite: bool
    logs: dict[str, Any]
    dealing_seconds: float
    exchange_seconds: float
    has_compiled: bool


class _Loop(NamedTuple):
    run: Callable[..., Any]
    cut: Cut
    log_names: list[str]


class Runners:
    """A model's runner lasts as long as the function of Keras's own that it stands for.

    So a later `fit` uses it again, unless the program has compiled the model in between.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, ProgramRunner]] = {}

    @classmethod
    def of(cls, model: Any) -> "Runners":
        """It is set past Keras's tracking, which would try to save it with the model."""
        return cast(Runners, vars(model).setdefault("_tfx_convoy_runners", cls()))

    def get(
        self, session: Session, model: Any, batch: Batches, method: Method, stock: Any
    ) -> "ProgramRunner":
        if method not in self._kept or self._kept[method][0] is not stock:
            self._kept[method] = stock, ProgramRunner(session, model, batch, method)
        return self._kept[method][1]

    def forget(self) -> None:
        self._kept.clear()


def _without_static_rows() -> AbstractContextManager[None]:
    """Keras weights each output's loss by the batch size only if its own trace would know that."""

    def update(own: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
        is_size = isinstance(sample_weight, int) and metric.name.endswith("_loss")
        return own(metric, values, None if is_size else sample_weight)

    return wrapping(keras.metrics.Mean, "update_state", update)


class ProgramRunner:
    """Every worker must make the same calls, with the same batches."""

    def __init__(self, session: Session, model: Any, batch: Batches, method: Method) -> None:
        """This builds the model and its optimizer."""
        self.sizes: list[int] = []
        """The sizes of batch that are split."""
        self._session, self._model, self._tracer = session, model, Tracer(model, method)
        self._is_training = method == "train_step"
        self._problem = CANNOT_TRAIN if self._is_training else CANNOT_EVALUATE
        self._loops: dict[str, _Loop] = {}
        self._by_lengths: dict[Any, tuple[_Loop, Any]] = {}
        if self._is_training:
            adapted.normalize_as_chief(model, session.workers)
        session.agent.enter("building")
        surveyor = Surveyor(model)
        self._tracer.patches = [_without_static_rows] if self._hides_rows(batch.spec) else []
        with self._tracing(batch.rows):
            self._first = self._tracer.trace(batch.spec_with_rows, batch.rows, surveyor)
        survey = surveyor.survey_of(traced := self._first.function)
        if session.workers.size > 1:
            self._check_constants(traced)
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

    @contextlib.contextmanager
    def _tracing(self, rows: int) -> Iterator[None]:
        session, name = self._session, f"{self._tracer.method} {rows}"
        with blaming_module(session.job.module, self._problem), session.tracing(name):
            yield

    def _hides_rows(self, declared: Any, *, is_first_size: bool = True) -> bool:
        """Keras traces on its first batch as it is, and on further sizes without their number."""
        if int(self._model.steps_per_execution or 1) == 1:
            return not is_first_size
        return all(x.shape[0] is None for x in tf.nest.flatten(declared) if x and x.shape.rank)

    def forget_traces(self) -> None:
        """Call it if a layer's statistics have changed, since a trace has them as constants."""
        with self._tracing(self._first.rows):
            self._first = self._tracer.trace(self._first.spec, self._first.rows)
        self._loops, self._by_lengths = {}, {}

    def _relies_on_its_strategy(self) -> bool:
        model, replicas = self._model, self._session.devices.replicas
        is_own = any(overrides(model, name) for name in (self._tracer.method, "compute_loss"))
        told = stand_ins.replicas_of(model) if is_own else 1
        if told not in (1, replicas):
            raise InputError(
                f"the model has a step of its own under a strategy of {told} replicas, but the run "
                f"has {replicas}; pass --shards {told}, which fixes their number"
            )
        return told > 1

    def _check_constants(self, traced: Any) -> None:
        """Refuse a model whose constants differ between workers, since they cannot be broadcast."""
        words = zlib.crc32(repr(adapted.vocabularies(self._model)).encode())
        own = np.array([graphs.constants_checksum(traced), words])
        self._session.agent.enter("waiting")
        if (self._session.workers.all_gather(own) != own).any():
            raise InputError(
                "the model has a constant or a vocabulary that differs between workers, as one "
                "from default_rng() or from adapt on random data does; give that a seed"
            )

    def run(self, feed: Feed, batch: Batches, steps: int) -> Ran:
        """Take so many steps on the next of these batches, unless one is not finite."""
        count = len(self._loops)
        if (key := (id(batch.spec), batch.lengths)) not in self._by_lengths:
            with feed.between_reads():
                self._by_lengths[key] = self._loop_for(batch), batch.spec
        loop, started = self._by_lengths[key][0], time.monotonic()
        dealt = batch.dealt(self._session.workers, loop.cut)
        seconds = time.monotonic() - started
        ends = [tf.constant(n, tf.int64) for n in (batch.done, batch.done + steps)]
        vector, *values = loop.run(*ends, *dealt)
        steps, is_finite, exchange = vector.numpy().tolist()
        logs = as_logs(dict(zip(loop.log_names, values, strict=True)))
        return Ran(int(steps), bool(is_finite), logs, seconds, exchange, len(self._loops) > count)

    def _loop_for(self, batch: Batches) -> _Loop:
        session, rows, spec = self._session, batch.rows, batch.spec_with_rows
        if rows not in self.sizes and len(self.sizes) >= _MOST_SIZES and not self._is_per_replica:
            rows, spec = 1, batch.spec
            if session.devices.replicas > 1:
                session.agent.notice(
                    f"The batches have more than {_MOST_SIZES} sizes. Each worker computes all of "
                    "one that has a further size, which gives the same model."
                )
        elif rows not in self.sizes:
            self.sizes.append(rows)
        if (key := repr((spec, batch.spec))) not in self._loops:
            session.agent.enter("building")
            with self._tracing(rows):
                self._loops[key] = self._built(spec, rows, batch.spec)
            session.agent.enter("compiling")
        return self._loops[key]

    def _built(self, spec: Any, rows: int, declared: Any) -> _Loop:
        session, devices = self._session, self._session.devices
        traced: TracedStep | Callable[[list[range], int], TracedStep] = self._first
        hides = self._hides_rows(declared, is_first_size=rows == self._first.rows)
        self._tracer.patches = [_without_static_rows] if hides else []
        if self._is_per_replica:
            traced = functools.partial(self._trace_of_replica, spec)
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
        return _Loop(devices.running_each(traces), many_steps.cut_for(step), step.traced.log_names)

    def _trace_of_replica(self, spec: Any, slots: list[range], rows: int) -> TracedStep:
        def replica(number: Any) -> tuple[PerReplica, list[Any]]:
            return PerReplica(self._model, slots, rows, number), self._captured

        return self._tracer.trace(spec, slots[-1].stop, replica=replica)
