"""Rules for the ops that move entries about, or repeat them."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training.step.partition.folding import SOME_BATCHES, UNKNOWN
from tfx_convoy.training.step.partition.placements import (
    REPLICATED,
    LocalShape,
    Placement,
    Replica,
    Shape,
    Split,
)
from tfx_convoy.training.step.partition.rules.table import Op, Way, rule_for


def _passes_in(op: Op, lengths: list[int | None], length: int | None) -> list[int] | None:
    """Count the passes in stretches of an axis, from the length of one that has `op.passes`."""
    if not length or length % (op.passes * op.batch_size):
        return None
    one = length // op.passes
    if any(each is None or each % one for each in lengths):
        return None
    return [(each or 0) // one for each in lengths]


@rule_for("Reshape")
def _reshape(op: Op) -> Iterator[Way]:
    old = op.inputs[0].dims or (None,)  # If the rank is unknown, the rows come first.
    new = op.entries(1) or [UNKNOWN] * len(op.output)
    if len(op.output) == len(new):
        new = [given if size is None else size for given, size in zip(new, op.output, strict=True)]
    for axis in range(len(old)):
        if split := _after_reshape(op, old, new, axis):
            yield Way([op.on(axis), LocalShape(split.axis)], [split])


def _after_reshape(op: Op, old: Shape, new: list[int], axis: int) -> Split | None:
    """In memory the rows lie between a number of passes and a number of entries, and both stay."""
    size = op.batch_size
    if None not in old[:axis]:
        passes = math.prod(old[:axis], start=op.passes)  # type: ignore[arg-type]
        for place, length in enumerate(new):
            if length == -1 and min(new[place + 1 :], default=1) > 0:
                rest = math.prod(each for each in old[axis + 1 :] if each)
                rest *= (old[axis] or 0) // (size * op.passes) or 1
                return None if rest % math.prod(new[place + 1 :]) else Split(place, passes)
            if (length == SOME_BATCHES and passes == 1) or (
                length > 0 and length % (passes * size) == 0
            ):
                return Split(place, passes)
            if length <= 0 or passes % length:
                return None
            passes //= length
    elif None not in old[axis:]:
        entries = math.prod(old[axis:]) // op.passes  # type: ignore[arg-type]
        for place in reversed(range(len(new))):
            after = math.prod(new[place + 1 :])
            if min(new[place:]) > 0 and entries % (after * size) == 0:
                passes, rest = divmod(new[place] * after, entries)
                if passes and not rest:
                    return Split(place, passes)
    return None


@rule_for("Transpose")
def _transpose(op: Op) -> Iterator[Way]:
    for new, old in enumerate(op.axes(1, len(op.entries(1))) or ()):
        yield Way([op.on(old)], [op.on(new)])


@rule_for("ExpandDims Pack")
def _new_axis(op: Op) -> Iterator[Way]:
    rank, is_pack = op.inputs[0].rank, op.traced.type == "Pack"
    for added in [op.attribute("axis") % (rank + 1)] if is_pack else op.axes(1, rank + 1) or ():
        for axis in range(rank):
            inputs = [op.on(axis)] * (len(op.inputs) if is_pack else 1)
            yield Way(inputs, [op.on(axis + (added <= axis))])


@rule_for("Squeeze Unpack")
def _fewer_axes(op: Op) -> Iterator[Way]:
    shape, run = op.inputs[0].dims, None
    given = [op.attribute("axis")] if op.traced.type == "Unpack" else op.attribute("squeeze_dims")
    if not shape or (not given and None in shape):
        return
    dropped = {n % len(shape) for n in given} or {n for n, size in enumerate(shape) if size == 1}
    if not given:  # The op itself would also drop the axis of a replica that has one row.

        def run(_: Any, tensor: Any) -> Any:
            return tf.squeeze(tensor, sorted(dropped)) if dropped else tensor

    for axis in {*range(len(shape))} - dropped:
        kept = op.on(axis - sum(each < axis for each in dropped))
        yield Way([op.on(axis)], op.all_outputs(kept), run)


@rule_for("EnsureShape")
def _ensure_shape(op: Op) -> Iterator[Way]:
    def run(axis: int, replica: Replica, tensor: Any) -> Any:
        shape = list(op.output)
        shape[axis] = (length := shape[axis]) and length // replica.batch_size * replica.rows
        return tf.ensure_shape(tensor, shape)

    for axis in range(len(op.output)):
        yield Way([op.on(axis)], [op.on(axis)], functools.partial(run, axis))


@rule_for("Bitcast")
def _bitcast(op: Op) -> Iterator[Way]:
    return (Way([op.on(n)], [op.on(n)]) for n in range(min(op.inputs[0].rank, len(op.output))))


@rule_for("Cumprod Cumsum CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(op: Op) -> Iterator[Way]:
    if (used := op.axes(-1, op.inputs[0].rank)) is not None:
        for axis in {*range(op.inputs[0].rank)} - {*used}:
            yield Way([op.on(axis)], [op.on(axis)])


@rule_for("ReverseSequence")
def _reverse_sequence(op: Op) -> Iterator[Way]:
    if (axis := op.attribute("batch_dim")) >= 0:
        yield Way([op.on(axis), op.on(0)], [op.on(axis)])


@rule_for("MirrorPad MirrorPadGrad Pad PadV2")
def _pad(op: Op) -> Iterator[Way]:
    margins = op.entries(1)
    for axis in range(len(margins) // 2):
        if margins[2 * axis : 2 * axis + 2] == [0, 0]:
            yield Way([op.on(axis)], [op.on(axis)])


@rule_for("ConcatV2")
def _concat(op: Op) -> Iterator[Way]:
    parts = op.inputs[:-1]
    rank = min(each.rank for each in parts)
    for joined in op.axes(-1, rank) or ():
        for axis in {*range(rank)} - {joined}:
            yield Way([op.on(axis)] * len(parts), [op.on(axis)])
        lengths = [each.dims[joined] for each in parts]
        for length in dict.fromkeys(lengths):
            if (passes := _passes_in(op, lengths, length)) and all(passes):
                yield Way([Split(joined, n) for n in passes], [Split(joined, sum(passes))])


@rule_for("Split")
def _split(op: Op) -> Iterator[Way]:
    for cut in op.axes(0, op.inputs[1].rank) or ():
        passes, rest = divmod(op.passes, len(op.traced.outputs))
        for axis in range(op.inputs[1].rank):
            if axis != cut or not rest:
                part = Split(axis, passes) if axis == cut else op.on(axis)
                yield Way([REPLICATED, op.on(axis)], op.all_outputs(part))


@rule_for("SplitV")
def _split_unevenly(op: Op) -> Iterator[Way]:
    for cut in op.axes(2, op.inputs[0].rank) or ():
        for axis in {*range(op.inputs[0].rank)} - {cut}:
            yield Way([op.on(axis)], op.all_outputs(op.on(axis)))


@rule_for("Slice")
def _slice(op: Op) -> Iterator[Way]:
    for axis, (length, begin, size) in enumerate(
        zip(op.inputs[0].dims, op.entries(1), op.entries(2), strict=False)
    ):
        inputs: list[Placement] = [op.on(axis), LocalShape(axis), LocalShape(axis)]
        if begin == 0 and size in (-1, length):
            yield Way(inputs, [op.on(axis)])
        elif begin >= 0 and size > 0 and (passes := _passes_in(op, [begin, size], length)):
            yield Way(inputs, [Split(axis, passes[1])])


@rule_for("StridedSlice StridedSliceGrad")
def _strided_slice(op: Op) -> Iterator[Way]:
    is_forward = op.traced.type == "StridedSlice"
    shape = op.inputs[0].dims if is_forward else [n if n >= 0 else None for n in op.entries(0)]
    for axis, new_axis, place, (begin, end, stride) in _sliced_axes(op, len(shape)):
        whole, part, bounds = op.on(axis), op.on(new_axis), [REPLICATED, REPLICATED]
        if stride != 1 or {begin, end} & {UNKNOWN, SOME_BATCHES}:
            continue
        if begin or end is not None:
            first, last, _ = slice(begin, end).indices(length := shape[axis] or 0)
            own = length if is_forward else last - first
            if last <= first or not (passes := _passes_in(op, [length, first, last - first], own)):
                continue
            whole, part = Split(axis, passes[0]), Split(new_axis, passes[2])
            bounds = [LocalShape(place)] * 2  # type: ignore[list-item]
        if is_forward:
            yield Way([whole, *bounds], [part])  # type: ignore[list-item]
        else:
            yield Way([LocalShape(axis), *bounds, REPLICATED, part], [whole])  # type: ignore[list-item]


def _sliced_axes(op: Op, rank: int) -> Iterator[tuple[int, int, int, tuple[Any, Any, int]]]:
    """Yield each axis that stays, its axis in the result, its place in the bounds, and those."""
    bounds = list(zip(op.entries(1), op.entries(2), op.entries(3), strict=False))
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = [op.attribute(f"{name}_mask") for name in names]
    flags = [[bool(mask >> place & 1) for mask in masks] for place in range(len(bounds))]
    if not (bounds and rank):
        return
    if not masks[2]:  # The axes that are not named come last.
        bounds.append((0, 0, 1))
        flags.append([False, False, True, False, False])
    axis = new_axis = 0
    for place, (from_start, to_end, is_ellipsis, is_new, is_shrunk) in enumerate(flags):
        begin, end, stride = bounds[place]
        if is_ellipsis:
            for _ in range(rank - sum(not (each[2] or each[3]) for each in flags)):
                yield axis, new_axis, place, (None, None, 1)
                axis, new_axis = axis + 1, new_axis + 1
            continue
        if not (is_new or is_shrunk):
            yield (
                axis,
                new_axis,
                place,
                (None if from_start else begin, None if to_end else end, stride),
            )
        axis, new_axis = axis + (not is_new), new_axis + (is_new or not is_shrunk)


@rule_for("Tile")
def _tile(op: Op) -> Iterator[Way]:
    for axis, (length, times) in enumerate(zip(op.inputs[0].dims, op.entries(1), strict=False)):
        if length == 1:
            yield Way([REPLICATED, LocalShape(axis)], [op.on(axis)])
        elif times > 0:
            yield Way([op.on(axis)], [Split(axis, op.passes * times)])


@rule_for("BroadcastTo")
def _broadcast_to(op: Op) -> Iterator[Way]:
    rank = len(op.entries(1)) if op.inputs[0].shape is not None else 0
    for axis in range(rank):
        yield Way([op.broadcast(op.inputs[0], axis, rank), LocalShape(axis)], [op.on(axis)])


@rule_for("Fill")
def _fill(op: Op) -> Iterator[Way]:
    return (Way([LocalShape(axis)], [op.on(axis)]) for axis in range(len(op.entries(0))))


@rule_for("OneHot")
def _one_hot(op: Op) -> Iterator[Way]:
    added = op.attribute("axis") % (op.inputs[0].rank + 1)
    return (Way([op.on(n)], [op.on(n + (added <= n))]) for n in range(op.inputs[0].rank))


@rule_for("GatherV2 ResourceGather")
def _gather(op: Op) -> Iterator[Way]:
    (table, indices), shared = op.inputs[:2], op.attribute("batch_dims")
    is_variable = op.traced.type == "ResourceGather"
    if indices.shape is None or shared < 0 or (is_variable and shared):
        return
    axes = [0] if is_variable or op.entries(2) == [0] else op.axes(2, table.rank)
    for used in axes or ():
        for axis in range(indices.rank):
            if axis < shared:
                yield Way([op.on(axis), op.on(axis)], [op.on(axis)])
            else:
                yield Way([REPLICATED, op.on(axis)], [op.on(used + axis - shared)])
        for axis in {*range(shared, table.rank)} - {used}:
            moved = axis if axis < used else axis + indices.rank - shared - 1
            yield Way([op.on(axis)], [op.on(moved)])


@rule_for("GatherNd")
def _gather_nd(op: Op) -> Iterator[Way]:
    return (Way([REPLICATED, op.on(n)], [op.on(n)]) for n in range(op.inputs[1].rank - 1))


@rule_for("SpaceToBatchND BatchToSpaceND")
def _space_and_batch(op: Op) -> Iterator[Way]:
    """A dilated convolution makes a pass through the batch for each place in a block."""
    if (block := op.inputs[1].constant) is not None:
        count = int(block.prod())
        if op.traced.type == "SpaceToBatchND":
            yield Way([op.on(0)], [Split(0, op.passes * count)])
        elif op.passes % count == 0:
            yield Way([op.on(0)], [Split(0, op.passes // count)])
