"""How a tensor of the whole batch's step is spread over the replicas."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal

import tensorflow as tf

Shape = tuple[int | None, ...]

REPLICATED: Final = "replicated"
"""Every replica has all of the tensor."""
PARTIAL: Final = "partial"
"""The tensor is the sum of what the replicas have."""


@dataclass(frozen=True)
class Split:
    """Each replica has the part of an axis that belongs to its rows.

    The axis passes through the batch `passes` times, as for real rows followed by fake ones, and
    may have several entries for each row. For a list, it is an axis of the elements.
    """

    axis: int
    passes: int = 1


@dataclass(frozen=True)
class LocalShape:
    """The tensor is a shape, whose entry for a split axis counts only the replica's rows."""

    axis: int


Placement = Split | LocalShape | Literal["replicated", "partial"]


@dataclass(frozen=True)
class Replica:
    """Converts between placements inside a graph. Its numbers are tensors if a trace is shared."""

    number: Any
    replicas: int
    first_row: Any
    rows: int
    batch_size: int
    first_given_row: Any = 0
    """The row at which the step's inputs begin, since a worker may have read only its own."""
    run_plan: Callable[..., list[Any]] = list
    """Emits the plan of a loop's body or of a branch."""

    def own_input(self, given: Any) -> Any:
        if given.shape[0] == self.rows:
            return given
        begin = [self.first_row - self.first_given_row, *[0] * (given.shape.rank - 1)]
        return tf.slice(given, begin, [self.rows, *[-1] * (given.shape.rank - 1)])

    def own_part(self, whole: Any, split: Split) -> Any:
        shape, passes, total = shape_of(whole), split.passes, self.batch_size
        first, count = self.first_row, self.rows
        # An axis that turns out to have one entry is being broadcast, and so stays as it is.
        if whole.shape[split.axis] == 1:
            return whole
        if not isinstance(length := shape[split.axis], int):
            pairs = (passes, 1), (total, 1), (first, 0), (count, 1)
            passes, total, first, count = (tf.where(length > 1, *pair) for pair in pairs)
        reshaped = _with_row_axis(whole, split.axis, passes, total)
        shape[split.axis] = length // total * count
        return tf.reshape(tf.slice(reshaped, [0, first, 0], [-1, count, -1]), shape)

    def among_zeros(self, part: Any, split: Split) -> Any:
        """Put a part in its place in the whole, so that an all-reduce gathers the parts."""
        shape, after = shape_of(part), self.batch_size - self.first_row - self.rows
        reshaped = _with_row_axis(part, split.axis, split.passes, self.rows)
        shape[split.axis] = shape[split.axis] // self.rows * self.batch_size
        return tf.reshape(tf.pad(reshaped, [[0, 0], [self.first_row, after], [0, 0]]), shape)

    def only_on_first(self, whole: Any) -> Any:
        """Make a replicated tensor partial."""
        if isinstance(self.number, int):
            return tf.zeros_like(whole) if self.number else whole
        return tf.where(tf.equal(self.number, 0), whole, tf.zeros_like(whole))

    def local_shape(self, shape: Any, axis: int) -> Any:
        return _rescaled(shape, axis, self.batch_size, self.rows)

    def whole_shape(self, shape: Any, axis: int) -> Any:
        return _rescaled(shape, axis, self.rows, self.batch_size)


def shape_of(tensor: Any) -> list[Any]:
    """List its dimensions, as numbers where the trace knows them."""
    return [tf.shape(tensor)[n] if size is None else size for n, size in enumerate(tensor.shape)]


def _with_row_axis(tensor: Any, axis: int, passes: Any, rows: Any) -> Any:
    shape = shape_of(tensor)
    before, after = passes, shape[axis] // (passes * rows)
    for size in shape[:axis]:
        before *= size
    for size in shape[axis + 1 :]:
        after *= size
    return tf.reshape(tensor, [before, rows, after])


def _rescaled(shape: Any, axis: int, old: int, new: int) -> Any:
    """An entry of -1, which stands for any length, and one of 1, which is broadcast, stay."""
    if shape.shape.rank == 0:  # The elements of a list may have any shape.
        return shape
    if (known := tf.get_static_value(shape)) is not None:
        sizes = known.tolist()
        if axis < len(sizes) and sizes[axis] != -1 and sizes[axis] % old == 0:
            sizes[axis] = sizes[axis] // old * new
        return tf.constant(sizes, shape.dtype)
    is_entry = tf.equal(tf.reshape(tf.range(tf.size(shape)), tf.shape(shape)), axis)
    scales = is_entry & tf.not_equal(shape, -1) & tf.equal(shape % old, 0)
    return tf.where(scales, shape // old * new, shape)
