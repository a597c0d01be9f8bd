"""Runs a module's steps on a mesh."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.training import graphs
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.frontends.module.runner import StepRunner
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.devices import INDEX
from tfx_convoy.training.step.runner import Reporter, StepsResult
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.tracing import Tracer
from tfx_convoy.training.step.xla import layout
from tfx_convoy.training.step.xla.step import MeshStep
from tfx_convoy.training.step.xla.tracing import for_xla


class MeshRunner(StepRunner):
    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        state: RunState,
        reporter: Reporter,
        audit: AuditLog | None,
    ) -> None:
        super().__init__(job, user_model, state, reporter, audit)
        model, module, mesh = user_model.model, user_model.module, state.devices.mesh
        assert mesh
        patterns = module.layout_fn(user_model.context) if hasattr(module, "layout_fn") else {}
        layout.lay_out(model, mesh, patterns)
        reporter.notice(layout.summary(model, mesh))
        tracer = Tracer(model, is_module=True, patches=[functools.partial(for_xla, model)])
        traced = tracer.trace(user_model.survey.step.spec, job.training.global_batch_size)
        if text := graphs.unrepeatable(graphs.op_types(traced.function)):
            reporter.notice(text)

        def train(step: Any, *batch: Any) -> list[Any]:
            self.seeds.set_for(step)
            loss, is_finite, *logs = traced.function(
                *batch, state.rate_factor(step), tf.constant(0)
            )
            state.note_logs(dict(zip(traced.log_names, logs, strict=True)))
            return [loss, is_finite]

        function = graphs.trace(train, INDEX, *graphs.tensors_in(traced.spec))
        has_rows = [False, *traced.has_rows]
        self._step = step = MeshStep(
            function, has_rows, traced.rows, state.devices, reporter.notice
        )
        self._make_feeds(step.slots, [step.lane], needs_all=step.needs_whole_batch)

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        pauses, stops = self._devices.reducer.all_gather(np.array([pause_at, stop], np.int64)).T
        waits = []

        def batches() -> Iterator[list[Any]]:
            for number in range(step, step + 1 if stops.any() else int(pauses.min())):
                asked = time.monotonic()
                ids, batch = RecordFeed.split(next(iterators[0]))
                waits.append(time.monotonic() - asked)
                if self._audit and self._audit.covers(number + 1):
                    self._note_records(number + 1, self._devices.own_replicas, ids.numpy())
                tensors = graphs.tensors_in(keras.utils.pack_x_y_sample_weight(*batch))
                yield [np.int64(number), *(each.numpy() for each in tensors)]

        losses, is_finite, _ = self._step.run(batches())
        self.state.count_losses(losses)
        reached, mean = step + len(losses), sum(losses) / len(losses)
        return StepsResult(reached, mean, is_finite, bool(stops.any()), sum(waits), 0)
