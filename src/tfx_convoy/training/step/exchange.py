"""The second phase of a step: the layout of the one buffer that replicas sum."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.gradients import LocalGradients

_DIGIT = 1 << 20  # a row number travels as two digits, each of which a float32 holds exactly


@dataclass(frozen=True)
class _Whole:
    variable: keras.Variable

    @property
    def size(self) -> int:
        return int(math.prod(self.variable.shape))

    def pack(self, gradient: Any, dtype: Any, replica: Any) -> Any:
        if isinstance(gradient, tuple):
            gradient = _densify(self.variable, *gradient)
        return tf.cast(gradient, dtype)

    def unpack(self, flat: Any) -> Any:
        kind = tf.as_dtype(self.variable.dtype)
        return tf.cast(
            tf.reshape(flat if kind.is_floating else tf.round(flat), self.variable.shape), kind
        )


@dataclass(frozen=True)
class _UsedRows:
    """Each replica fills its own lines and leaves zeros in the rest, so the sum gathers them."""

    variable: keras.Variable
    first_lines: list[int]
    lines: int

    @property
    def size(self) -> int:
        return self.lines * (2 + int(math.prod(self.variable.shape[1:])))

    def pack(self, gradient: tuple[Any, Any], dtype: Any, replica: Any) -> Any:
        numbers, rows = gradient
        count = numbers.shape[0]
        digits = tf.stack([numbers // _DIGIT, numbers % _DIGIT], axis=1)
        own = tf.concat([tf.cast(digits, dtype), tf.cast(tf.reshape(rows, [count, -1]), dtype)], 1)
        lines = tf.gather(self.first_lines, replica) + tf.range(count)
        return tf.scatter_nd(lines[:, None], own, [self.lines, own.shape[1]])

    def unpack(self, flat: Any) -> Any:
        lines = tf.reshape(flat, [self.lines, -1])
        numbers = tf.cast(lines[:, 0], tf.int64) * _DIGIT + tf.cast(lines[:, 1], tf.int64)
        rows = tf.reshape(lines[:, 2:], [self.lines, *self.variable.shape[1:]])
        return _densify(self.variable, numbers, tf.cast(rows, self.variable.dtype))


def _densify(variable: keras.Variable, numbers: Any, rows: Any) -> Any:
    return tf.math.unsorted_segment_sum(rows, numbers, variable.shape[0])


def change_to_merge(variable: Any, before: Any, share: float, replica: Any, dtype: Any) -> Any:
    """A replica's part of the change to a tf.Variable that each has updated from its own rows."""
    kinds = tf.VariableAggregation
    factors = {kinds.SUM: 1.0, kinds.ONLY_FIRST_REPLICA: tf.cast(tf.equal(replica, 0), dtype)}
    now = variable.read_value()
    if now.dtype == tf.bool:
        now, before = tf.cast(now, dtype), tf.cast(before, dtype)
    return tf.cast(now - before, dtype) * factors.get(variable.aggregation, share)


class Layout:
    """Building one is a collective operation: replicas agree on how many rows each will send."""

    def __init__(
        self, own: list[LocalGradients], devices: Devices, workers: Reducer, *, compressed: bool
    ) -> None:
        """`own` has an entry for each of this worker's replicas."""
        local = own[0]
        metrics = local.metric_variables if devices.replicas > 1 else []
        self.statistics = local.statistics + metrics if devices.replicas > 1 else []
        variables = local.variables + self.statistics
        self.dtype = tf.float64 if any(v.dtype == "float64" for v in variables) else tf.float32
        counts = np.zeros((len(local.variables), devices.replicas), np.int64)
        for replica, each in zip(devices.own_replicas, own, strict=True):
            counts[:, replica] = [rows or 0 for rows in each.rows_used]
        self._parts: list[_Whole | _UsedRows] = []
        for variable, rows in zip(local.variables, workers.sum(counts), strict=True):
            whole = _Whole(variable)
            used = _UsedRows(variable, (np.cumsum(rows) - rows).tolist(), int(rows.sum()))
            self._parts.append(
                used if rows.all() and used.size < whole.size and not compressed else whole
            )
        self.compressed_size = sum(part.size for part in self._parts) if compressed else 0
        """How many numbers at the start travel as float16, which row numbers could not."""
        self._parts += map(_Whole, self.statistics)
        self.size = sum(part.size for part in self._parts)
        self.model_size = self.size - sum(_Whole(variable).size for variable in metrics)
        """The rest is the metrics', where a NaN harms nothing."""

    def pack(self, values: list[Any], scalars: list[Any], replica: Any) -> Any:
        """`values` are the gradients, then the statistics' changes. The scalars go last."""
        pairs = zip(self._parts, values, strict=True)
        packed = [part.pack(value, self.dtype, replica) for part, value in pairs]
        packed += [tf.cast(scalar, self.dtype) for scalar in scalars]
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in packed], 0)

    def unpack(self, flat: Any) -> list[Any]:
        chunks = tf.split(flat, [part.size for part in self._parts])
        return [part.unpack(chunk) for part, chunk in zip(self._parts, chunks, strict=True)]
