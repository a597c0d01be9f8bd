"""The second phase of a step: the layout of the one buffer that replicas sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.per_row.gradients import LocalGradients
from tfx_convoy.training.step.tables import LARGE_TABLE, RowUpdate, summed_rows

GRADIENTS_KEY = 0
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
class _Table:
    """Its used rows travel as lines: a row's number in two digits, and then its values."""

    variable: keras.Variable
    as_slices: bool

    @property
    def width(self) -> int:
        return 2 + int(math.prod(self.variable.shape[1:]))

    def among_zeros(self, gradient: tuple[Any, Any], dtype: Any, first: Any, lines: Any) -> Any:
        """Each replica fills its own lines and leaves zeros in the rest, so a sum gathers them."""
        numbers, rows = gradient
        digits = tf.stack([numbers // _DIGIT, numbers % _DIGIT], axis=1)
        values = tf.reshape(rows, [-1, self.width - 2])
        own = tf.concat([tf.cast(digits, dtype), tf.cast(values, dtype)], 1)
        places = first + tf.range(tf.shape(numbers)[0])
        return tf.scatter_nd(places[:, None], own, [lines, self.width])

    def unpack(self, flat: Any) -> Any:
        lines, shape = tf.reshape(flat, [-1, self.width]), self.variable.shape
        numbers = tf.cast(lines[:, 0], tf.int64) * _DIGIT + tf.cast(lines[:, 1], tf.int64)
        rows = tf.cast(tf.reshape(lines[:, 2:], [-1, *shape[1:]]), self.variable.dtype)
        if self.as_slices:
            return summed_rows(tf.IndexedSlices(rows, numbers, tf.constant([*shape], tf.int64)))
        return _densify(self.variable, numbers, rows)


@dataclass(frozen=True)
class _UsedRows(_Table):
    """Of which each replica has as many in every step, so they can ride in the buffer."""

    first_lines: list[int]
    lines: int

    @property
    def size(self) -> int:
        return self.lines * self.width

    def pack(self, gradient: tuple[Any, Any], dtype: Any, replica: Any) -> Any:
        return self.among_zeros(gradient, dtype, tf.gather(self.first_lines, replica), self.lines)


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
        self,
        own: list[LocalGradients],
        devices: Devices,
        workers: Reducer,
        row_updates: dict[int, RowUpdate],
        ahead: Mapping[int, tf.TensorSpec],
        wire: Any,
    ) -> None:
        """`own` has an entry for each of this worker's replicas.

        The gradients at the places `ahead` are in buckets. `wire` is the others' type, or None.
        """
        local, self._devices, self._ahead, self.wire = own[0], devices, ahead, wire
        compressed = wire is not None
        metrics = local.metric_variables if devices.replicas > 1 else []
        self.statistics = local.statistics + metrics if devices.replicas > 1 else []
        variables = local.variables + self.statistics
        self.dtype = tf.float64 if any(v.dtype == "float64" for v in variables) else tf.float32
        counts = np.zeros((len(local.variables), devices.replicas), np.int64)
        for replica, each in zip(devices.own_replicas, own, strict=True):
            counts[:, replica] = [-1 if rows is None else rows for rows in each.rows_used]
        self._parts: list[_Whole | _UsedRows] = []
        self._apart: dict[int, _Table] = {}
        """The tables that have exchanges of their own, by their places among the gradients."""
        for place, rows in enumerate(workers.sum(counts)):
            if place in ahead:
                continue
            whole = _Whole(variable := local.variables[place])
            update = row_updates.get(id(variable.value))
            firsts = (np.cumsum(rows) - rows).tolist()
            used = _UsedRows(variable, update is not None, firsts, int(rows.sum()))
            varies, is_large = rows.min() < 0, whole.size >= LARGE_TABLE
            is_few = rows.min() > 0 and used.size < whole.size
            if is_few and not compressed:
                self._parts.append(used)
            elif rows.any() and (update == "lazy" or (varies and is_large) or (is_few and update)):
                self._apart[place] = _Table(variable, update is not None)
            else:
                self._parts.append(whole)
        tables = [
            part for part in [*self._parts, *self._apart.values()] if isinstance(part, _Table)
        ]
        self.gives_slices = any(table.as_slices for table in tables)
        self.compressed_size = sum(part.size for part in self._parts) if compressed else 0
        """How many numbers at the start travel as `wire`, which row numbers could not."""
        self._parts += map(_Whole, self.statistics)
        self.size = sum(part.size for part in self._parts)
        self.model_size = self.size - sum(_Whole(variable).size for variable in metrics)
        """The rest is the metrics', where a NaN harms nothing."""

    def pack(self, values: list[Any], scalars: list[Any], replica: Any) -> tuple[Any, list[Any]]:
        """`values` are the gradients, then the statistics' changes. The scalars go last.

        Return the buffer, and the gradients for `with_rows`.
        """
        outside = {*self._apart, *self._ahead}
        riding = (value for place, value in enumerate(values) if place not in outside)
        pairs = zip(self._parts, riding, strict=True)
        packed = [part.pack(value, self.dtype, replica) for part, value in pairs]
        packed += [tf.cast(scalar, self.dtype) for scalar in scalars]
        flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in packed], 0)
        return flat, [values[place] for place in self._apart]

    def no_rows(self) -> list[tuple[Any, Any]]:
        """For `with_rows` to begin with."""
        variables = (table.variable for table in self._apart.values())
        return [(tf.zeros(0, tf.int64), tf.zeros([0, *v.shape[1:]], v.dtype)) for v in variables]

    def with_rows(self, earlier: list[tuple[Any, Any]], gradients: list[Any]) -> list[Any]:
        """For each table, a lane's row numbers and rows so far, and then one more replica's."""
        own = (summed_rows(tf.IndexedSlices(rows, numbers)) for numbers, rows in gradients)
        return [
            (
                tf.concat([numbers, tf.cast(more.indices, tf.int64)], 0),
                tf.concat([rows, tf.cast(more.values, rows.dtype)], 0),
            )
            for (numbers, rows), more in zip(earlier, own, strict=True)
        ]

    def gather(self, own: list[tuple[Any, Any]], replica: Any) -> dict[int, Any]:
        """The lanes tell each other how many rows they have, and then exchange those."""
        if not own:
            return {}
        devices, tables = self._devices, list(self._apart.values())
        sizes = tf.stack([tf.size(numbers, tf.int64) for numbers, _ in own])
        counts = tf.one_hot(replica, devices.replicas, dtype=tf.int64)[:, None] * sizes
        counts = tf.cast(
            tf.reshape(devices.sum(tf.reshape(counts, [-1]), GRADIENTS_KEY), counts.shape), tf.int32
        )
        firsts, lines = tf.reduce_sum(counts[:replica], 0), tf.reduce_sum(counts, 0)
        parts = [
            table.among_zeros(each, self.dtype, firsts[n], lines[n])
            for n, (table, each) in enumerate(zip(tables, own, strict=True))
        ]
        spare = tf.zeros(1, self.dtype)  # a reducer cannot sum nothing
        total = devices.sum(
            tf.concat([*(tf.reshape(part, [-1]) for part in parts), spare], 0), GRADIENTS_KEY
        )
        *totals, _ = tf.split(total, [*map(tf.size, parts), 1])
        pairs = zip(self._apart.items(), totals, strict=True)
        return {place: table.unpack(flat) for (place, table), flat in pairs}

    @property
    def outside_specs(self) -> dict[int, tf.TensorSpec]:
        """Of the sums that are not in the buffer, unless it `gives_slices`."""
        tables = {place: table.variable for place, table in self._apart.items()}
        return {n: tf.TensorSpec(v.shape, v.dtype) for n, v in tables.items()} | dict(self._ahead)

    def unpack(self, flat: Any, outside: dict[int, Any]) -> list[Any]:
        chunks = tf.split(flat, [part.size for part in self._parts]) if self._parts else []
        values = [part.unpack(chunk) for part, chunk in zip(self._parts, chunks, strict=True)]
        for place in sorted(outside):
            values.insert(place, outside[place])
        return values
