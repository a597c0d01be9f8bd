"""Evaluates as Keras does, batch by batch in the order of the files, with each batch shared out."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model.module import CANNOT_EVALUATE, blaming_module
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.runner import Reporter
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import as_logs, as_metrics
from tfx_convoy.training.step.tracing import Tracer
from tfx_convoy.training.step.xla.tracing import for_xla

_READ_BYTES = 4 << 20

BatchHook = Callable[[int, Callable[[], dict[str, Any]] | None], None]
"""It gets a test batch's number, with None before the batch and a way to its logs after it."""


def _rows_to_evaluate(job: JobSpec, data: PackedSplit) -> int:
    return min(data.records, (job.eval_steps or data.records) * job.training.global_batch_size)


class _TestStep(NamedTuple):
    run: Callable[[Any], dict[str, Any]]
    rows: range
    """Those of a batch that this worker has to read."""


class Evaluation:
    def __init__(
        self, job: JobSpec, built: UserModel, devices: Devices, reporter: Reporter, seeds: Seeds
    ) -> None:
        self._job, self._built, self._devices = job, built, devices
        self._reporter, self._seeds = reporter, seeds
        self._steps: dict[int, _TestStep] = {}

    def trace(self, data: PackedSplit) -> None:
        rows, size = _rows_to_evaluate(self._job, data), self._job.training.global_batch_size
        for count in sorted({min(rows, size), rows % size} - {0} - self._steps.keys()):
            self._reporter.enter("building")
            with blaming_module(self._job.module, CANNOT_EVALUATE):
                self._steps[count] = self._traced(count)

    def _traced(self, count: int) -> _TestStep:
        tracer = Tracer(
            self._built.model, "test_step", is_module=True, parse=self._built.features.parse
        )
        if self._devices.mesh:
            return self._on_mesh(tracer, count)
        traced = tracer.trace(tf.TensorSpec([count], tf.string), count)
        step = Step(traced, count, self._devices, self._job.distribution, may_fuse=False)
        own = [step.slots[replica] for replica in self._devices.own_replicas]
        is_whole = step.needs_whole_batch or len(step.lanes) > 1
        rows = range(count) if is_whole else range(own[0].start, own[-1].stop)

        def test(lane: Lane, replica: Any, records: Any) -> Any:
            logs = step.emit(lane, replica, [records], first_row=rows.start).logs
            return dict(zip(traced.log_names, logs, strict=True))

        spec = tf.TensorSpec([len(rows)], tf.string)
        return _TestStep(self._devices.trace_each(step.for_each_lane(test), spec), rows)

    def _on_mesh(self, tracer: Tracer, count: int) -> _TestStep:
        from tfx_convoy.training.step.xla.step import MeshStep  # JAX is an extra.

        tracer.patches = [functools.partial(for_xla, tracer.model)]
        traced = tracer.trace(tf.TensorSpec([count], tf.string), count)
        step = MeshStep(traced.of_batch(), [True], count, self._devices, self._reporter.notice)

        def test(records: Any) -> dict[str, Any]:
            return dict(zip(traced.log_names, step.run([[records]]).logs, strict=True))

        return _TestStep(test, step.rows_of(self._devices.reducer.rank))

    def run(self, data: PackedSplit, step: int, hook: BatchHook | None = None) -> Metrics:
        model, logs = self._built.model, dict[str, Any]()
        self.trace(data)
        self._reporter.enter("compiling")
        model.reset_metrics()
        self._seeds.set_for(step)
        self._devices.refresh()
        for number, (test, records) in enumerate(self._batches(data)):
            if hook:
                hook(number, None)
            logs = test.run(tf.constant(records))
            self._reporter.enter("evaluating")
            if hook:
                hook(number, functools.partial(as_logs, logs))
        return as_metrics(keras_internals.epoch_logs(model, logs))

    def _batches(self, data: PackedSplit) -> Iterator[tuple[_TestStep, Any]]:
        """Read a few megabytes at a time."""
        rows, size = _rows_to_evaluate(self._job, data), self._job.training.global_batch_size
        at_once = max(1, _READ_BYTES * data.records // max(1, data.record_bytes) // size) * size
        for start in range(0, rows, at_once):
            ids = data.in_file_order(range(start, min(start + at_once, rows)))
            batches = [ids[first : first + size] for first in range(0, len(ids), size)]
            tests = [self._steps[len(batch)] for batch in batches]
            wanted = [
                batch[test.rows.start : test.rows.stop]
                for batch, test in zip(batches, tests, strict=True)
            ]
            records = data.read(np.concatenate(wanted))
            yield from zip(tests, np.split(records, np.cumsum([*map(len, wanted)])), strict=False)
