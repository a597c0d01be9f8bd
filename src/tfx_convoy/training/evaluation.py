"""Evaluates each row once. Replicas work alone, and add up their metrics' state at the end."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.core.options import split_evenly
from tfx_convoy.core.rundir import Metrics
from tfx_convoy.training.data.packed import PackedSplit
from tfx_convoy.training.link import Link
from tfx_convoy.training.objective import Objective
from tfx_convoy.training.strategy import Strategy
from tfx_convoy.training.task import Task

_READ_BYTES = 4 << 20


def evaluate(
    task: Task,
    objective: Objective,
    strategy: Strategy,
    link: Link,
    data: PackedSplit,
    *,
    rows: int,
    batch_size: int,
) -> Metrics:
    """Every replica must call this, and every replica gets the result."""
    link.enter("building")
    model = task.model
    step = tf.function(
        lambda records: objective.evaluate(task.features.parse(records), tf.size(records)),
        autograph=False,
    ).get_concrete_function(tf.TensorSpec([None], tf.string))
    model.reset_metrics()
    at_reset = [variable.numpy() for variable in model.metrics_variables]
    losses = np.zeros(step.structured_outputs.shape)

    link.enter("compiling")
    own = split_evenly(rows, strategy.replicas)[strategy.rank]
    fitting = _READ_BYTES * data.records // max(1, data.record_bytes)
    read_size = max(1, fitting // batch_size) * batch_size
    for start in own[::read_size]:
        records = data.read(np.arange(start, min(start + read_size, own.stop)))
        for offset in range(0, len(records), batch_size):
            losses += step(tf.constant(records[offset : offset + batch_size])).numpy()
            link.enter("evaluating")
            link.batches_evaluated += 1

    link.enter("waiting")
    for variable, initial in zip(model.metrics_variables, at_reset, strict=True):
        gain = np.asarray(variable.numpy(), np.float64) - initial
        variable.assign((strategy.sum_array(gain) + initial).astype(variable.dtype))
    totals, counts = strategy.sum_array(losses).T
    *means, rest = np.divide(totals, counts, out=np.zeros_like(totals), where=counts != 0)

    results = dict(model.get_metrics_result())
    results["loss"] = rest
    for (name, weight), mean in zip(objective.terms, means, strict=False):
        results["loss"] += weight * mean
        if f"{name}_loss" in results:
            results[f"{name}_loss"] = mean
    return {name: _plain(value) for name, value in results.items()}


def _plain(value: Any) -> float | list[float | None] | None:
    """JSON has no NaN, so it becomes None."""
    array = np.asarray(value, np.float64)
    numbers = [number if math.isfinite(number) else None for number in array.ravel().tolist()]
    return numbers if array.ndim else numbers[0]
