"""Evaluates each row once. Replicas work alone, and add up their metrics' state at the end."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.objective import Objective
from tfx_convoy.training.step.program import Reporter

_READ_BYTES = 4 << 20


def batches_of(
    data: PackedSplit, rows: range, batch_size: int, ids_of: Callable[[range], Any] = np.array
) -> Iterator[Any]:
    """Read a few megabytes at a time."""
    fitting = _READ_BYTES * data.records // max(1, data.record_bytes)
    read_size = max(1, fitting // batch_size) * batch_size
    for start in rows[::read_size]:
        records = data.read(ids_of(range(start, min(start + read_size, rows.stop))))
        for offset in range(0, len(records), batch_size):
            yield records[offset : offset + batch_size]


def rows_to_evaluate(job: JobSpec, data: PackedSplit) -> int:
    return min(data.records, (job.eval_steps or data.records) * job.training.global_batch_size)


class Evaluation:
    def __init__(
        self,
        user_model: UserModel,
        objective: Objective,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
        global_batch_size: int,
    ) -> None:
        self._user_model = user_model
        self._objective = objective
        self._devices = devices
        self._workers = workers
        self._reporter = reporter
        # A part is evaluated alone, from fresh metrics. It is a shard, or else a whole worker.
        shards = devices.placement.shards
        self._own_parts = devices.own_replicas if shards else [workers.rank]
        self._batch_sizes = [*map(len, split_evenly(global_batch_size, shards or workers.size))]
        self._step: Any = None

    def trace(self) -> None:
        self._step = self._devices.trace_evaluation(self._evaluate_batch)

    def run(self, data: PackedSplit, rows: int, seed_for: Callable[[int], None]) -> Metrics:
        """On the first `rows`. Every worker must call this, and every worker gets the result."""
        model, devices = self._user_model.model, self._devices
        parts, variables = split_evenly(rows, len(self._batch_sizes)), model.metrics_variables
        gains = {}
        for part, replica in zip(self._own_parts, devices.own_replicas, strict=False):
            seed_for(replica)
            model.reset_metrics()
            at_reset = [variable.numpy() for variable in variables]
            devices.mirrors.refresh()
            gains[part] = [self._run_rows(data, parts[part], self._batch_sizes[part])]
            for variable, initial in zip(variables, at_reset, strict=True):
                values = np.asarray(devices.evaluated_values(variable.value), np.float64)
                gains[part].append(np.asarray(np.sum(values - initial, axis=0)))

        self._reporter.enter("waiting")
        losses, *sums = map(self._sum_of_parts, zip(*gains.values(), strict=True))
        for variable, initial, gain in zip(variables, at_reset, sums, strict=True):
            variable.assign((gain + initial).astype(variable.dtype))
        totals, counts = losses.T
        *means, rest = np.divide(totals, counts, out=np.zeros_like(totals), where=counts != 0)

        results = dict(model.get_metrics_result())
        results["loss"] = rest
        for (name, weight), mean in zip(self._objective.terms, means, strict=True):
            results["loss"] += weight * mean
            if f"{name}_loss" in results:
                results[f"{name}_loss"] = mean
        return {name: plain(value) for name, value in results.items()}

    def _sum_of_parts(self, own: Sequence[NDArray[Any]]) -> Any:
        if not self._devices.placement.shards:
            return self._workers.sum(own[0])
        among_zeros = np.zeros((len(self._batch_sizes), *own[0].shape))
        among_zeros[list(self._own_parts)] = own
        return self._workers.sum(among_zeros).sum(axis=0)

    def _run_rows(self, data: PackedSplit, own: range, batch_size: int) -> Any:
        reporter = self._reporter
        if self._step is None:  # traced late, which keeps it out of a restart's way
            reporter.enter("building")
            self.trace()
        reporter.enter("compiling")
        losses = np.zeros((len(self._objective.terms) + 1, 2))
        for records in batches_of(data, own, batch_size):
            losses += self._step(records)
            reporter.enter("evaluating")
        return losses

    def _evaluate_batch(self, records: Any) -> Any:
        batch = self._user_model.features.parse(records)
        return self._objective.evaluate(batch, tf.size(records))


def plain(value: Any) -> float | list[float | None] | None:
    """JSON has no NaN, so it becomes None."""
    array = np.asarray(value, np.float64)
    numbers = [number if math.isfinite(number) else None for number in array.ravel().tolist()]
    return numbers if array.ndim else numbers[0]
