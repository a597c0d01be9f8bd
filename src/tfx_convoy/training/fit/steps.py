"""A model's own `train_step` on a program's batches, with a trace for each size of batch."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import digests, graphs, keras_internals
from tfx_convoy.training.fit import adapted
from tfx_convoy.training.fit.batches import Batch, rows_among
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import Surveyor, call_step
from tfx_convoy.training.reduce.reducer import broadcast_bytes
from tfx_convoy.training.split import noise
from tfx_convoy.training.split.check import SplitPlan, check_split
from tfx_convoy.training.split.planning import stored_plan, warn_of_unshared_work
from tfx_convoy.training.split.rows import Rows, cut
from tfx_convoy.training.split.tracing import Splits, SplitTracing, numbers_in
from tfx_convoy.training.step.state import as_logs

_MOST_SIZES = 16


class Stepped(NamedTuple):
    logs: dict[str, Any]
    rows: int
    exchange_seconds: float
    is_first: bool
    """Of its trace, so that its time is mostly compiling."""


class Steps:
    """Every worker must make the same calls, with the same batches."""

    def __init__(self, session: Session, model: Any, batch: Batch) -> None:
        """This builds the model and its optimizer."""
        self.sizes: list[int] = []
        """Those that are split."""
        self._session = session
        self._model = model
        self._library = keras_internals.library_of(model)
        self._plan: SplitPlan | None = None
        self._traced: dict[Any, Callable[..., Any]] = {}
        self._by_lengths: dict[Any, Callable[..., Any]] = {}

        spec, job, agent = _with_rows(batch), session.job, session.agent
        adapted.normalize_as_chief(model, session.workers)
        agent.enter("building")
        with blaming_module(job.module, CANNOT_TRAIN), noise.from_the_runs_seed():
            survey = Surveyor(model).watch(
                lambda *tensors: self._step(graphs.shaped_like(spec, tensors)),
                *graphs.tensors_in(spec),
            )
        if session.workers.size > 1:
            self._check_constants(survey.traced)
        # The statistics have a digest of their own, since noise in the data changes them.
        left_out = {np.asarray(each).tobytes() for each in adapted.statistics(model)}
        digest = digests.of_trace(survey.traced, left_out) if session.is_chief else ""
        agent.enter("waiting")
        self.digest = broadcast_bytes(session.workers, digest.encode()).decode()
        own = map(keras_internals.tf_variable, model.variables)  # in Keras 2, with vocabularies
        self.variables = [each for each in own if isinstance(each, tf.Variable)]
        self.variables += [*survey.captured, *survey.generators]
        self._tracing = SplitTracing(job, survey, session.devices, session.workers, agent, "sliced")

    def run(self, batch: Batch) -> Stepped:
        lengths, traces = batch.lengths, len(self._traced)
        if (key := (batch.kind, lengths)) not in self._by_lengths:
            self._by_lengths[key] = self._function_for(batch, rows_among(lengths))
        logs, seconds = self._by_lengths[key](*batch.tensors)
        return Stepped(
            as_logs(logs), rows_among(lengths), float(seconds), len(self._traced) > traces
        )

    def _check_constants(self, traced: Any) -> None:
        """Variables are taken from the chief, but these cannot be."""
        words = zlib.crc32(repr(adapted.vocabularies(self._model)).encode())
        own = np.array([graphs.constants_checksum(traced), words])
        self._session.agent.enter("waiting")
        if (self._session.workers.gather(own) != own).any():
            raise InputError(
                "the model has a constant or a vocabulary that differs between workers, as one "
                "from default_rng() or from adapt on random data does; give that a seed"
            )

    def _step(self, data: Any) -> Any:
        return call_step(self._model.train_step, data, self._library)

    def _function_for(self, batch: Batch, rows: int) -> Callable[..., Any]:
        agent, splits = self._session.agent, self._splits_for(batch, rows)
        spec = _with_rows(batch) if splits else batch.spec
        if (key := (repr(spec), bool(splits))) not in self._traced:
            agent.enter("building")
            trace = functools.partial(self._trace, spec, rows)
            self._traced[key] = self._tracing.split_if_possible(trace, splits, CANNOT_TRAIN)
            agent.enter("compiling")
        return self._traced[key]

    def _splits_for(self, batch: Batch, rows: int) -> Splits:
        session = self._session
        if not 1 < session.devices.replicas <= rows:
            return {}
        if rows not in self.sizes:
            if len(self.sizes) == _MOST_SIZES:
                session.agent.notice(
                    f"The batches have more than {_MOST_SIZES} sizes. Each worker computes all of "
                    "one that has a further size, which gives the same model."
                )
                return {}
            self.sizes.append(rows)
        if self._plan is None:
            session.agent.enter("building")
            check = functools.partial(self._check, batch, rows)
            key = f"fit-{session.fits}-{self.digest}"
            self._plan = stored_plan(session.run, key, check, session.workers, session.agent)
            warn_of_unshared_work(self._plan, session.agent.notice)
        return self._plan.training

    def _check(self, batch: Batch, rows: int) -> SplitPlan:
        def on_first(count: int) -> None:
            pairs = zip(tf.nest.flatten(batch.data), batch.lengths, strict=True)
            leaves = [cut(leaf, 0, count) if length == rows else leaf for leaf, length in pairs]
            self._step(tf.nest.pack_sequence_as(batch.spec, leaves))

        return check_split(self._model, self._tracing.survey, rows, on_first)

    def _trace(self, spec: Any, count: int, splits: Splits) -> Callable[..., Any]:
        tracing = self._tracing

        def step(rows_of: Callable[[Any], Rows], replica: Any, *tensors: Any) -> Any:
            rows = rows_of(replica)

            def train(*tensors: Any) -> Any:
                with tracing.splitting(rows, splits):
                    logs = self._step(graphs.shaped_like(spec, tensors))
                ops = {op.type for op in tf.compat.v1.get_default_graph().get_operations()}
                if text := graphs.unrepeatable(ops):
                    tracing.reporter.notice(text)
                return keras.tree.map_structure(tf.convert_to_tensor, numbers_in(logs))

            logs = tracing.compiled_if_asked(self._model, train)(*tensors)
            return logs, sum(rows.seconds, tf.zeros([], tf.float64))

        steps = tracing.for_each_lane(step, count, splits)
        return tracing.devices.trace_each(steps, *graphs.tensors_in(spec))


def _with_rows(batch: Batch) -> Any:
    """The spec, with the batch's number of rows in each tensor that has so many."""
    rows = rows_among(batch.lengths)

    def fixed(spec: Any) -> Any:
        if isinstance(spec, tf.RaggedTensorSpec):
            shape = [rows, *spec.shape[1:]]
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return type(spec)([rows, *spec.shape[1:]], spec.dtype)

    leaves = zip(tf.nest.flatten(batch.spec), batch.lengths, strict=True)
    specs = [fixed(spec) if length == rows and spec.shape.rank else spec for spec, length in leaves]
    return tf.nest.pack_sequence_as(batch.spec, specs)
