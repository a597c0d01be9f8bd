"""Packs the tensors of one exchange into one vector of floats, and unpacks the sums."""

import math
from typing import Any

import tensorflow as tf

from tfx_convoy.training.step.partition.placements import PARTIAL
from tfx_convoy.training.step.partition.plan import Instruction, Slot

_DIGIT_BITS = 13  # A float32 holds the sum of 2,048 such digits exactly.


def _digits(dtype: tf.DType) -> int:
    """Count the floats that one number travels as."""
    if dtype.is_integer:
        return -(-8 * int(dtype.size) // _DIGIT_BITS)
    return 2 if dtype.is_complex else 1


def _shifts(dtype: tf.DType) -> Any:
    return tf.constant([_DIGIT_BITS * n for n in range(_digits(dtype))], tf.int64)


def _encoded(tensor: Any, wire: tf.DType) -> Any:
    if tensor.dtype.is_integer:
        column = tf.reshape(tf.cast(tensor, tf.int64), [-1, 1])
        shifted = tf.bitwise.right_shift(column, _shifts(tensor.dtype))
        tensor = tf.bitwise.bitwise_and(shifted, (1 << _DIGIT_BITS) - 1)
    elif tensor.dtype.is_complex:
        tensor = tf.bitcast(tensor, tensor.dtype.real_dtype)
    return tf.reshape(tf.cast(tensor, wire), [-1])


def _decoded(vector: Any, dtype: tf.DType, shape: Any) -> Any:
    if dtype.is_integer:  # The digits wrap around as the integers do, so signs come out right.
        digits = tf.reshape(tf.cast(vector, tf.int64), [-1, _digits(dtype)])
        vector = tf.reduce_sum(tf.bitwise.left_shift(digits, _shifts(dtype)), 1)
    elif dtype.is_complex:
        vector = tf.bitcast(tf.reshape(tf.cast(vector, dtype.real_dtype), [-1, 2]), dtype)
    return tf.reshape(tf.cast(vector, dtype), shape)


def size_of(slot: Slot) -> int:
    return math.prod(size or 0 for size in slot.shape or ()) * _digits(slot.dtype)


class Buffer:
    """`pack` makes the slot `sent`, and `unpack` takes the slot `received`."""

    def __init__(self, collectives: list[Instruction], wire: tf.DType | None = None) -> None:
        given, wanted = (
            [each.inputs[0] for each in collectives],
            [x.outputs[0] for x in collectives],
        )
        is_double = any(slot.dtype.real_dtype == tf.float64 for slot in given)
        wire = wire or (tf.float64 if is_double else tf.float32)
        is_static = all(slot.is_static for slot in wanted)
        self.sent, self.received = (
            Slot(wire, (sum(map(size_of, slots)) if is_static else None,), placement)
            for slots, placement in ((given, PARTIAL), (wanted, wanted[0].placement))
        )
        # A shape that only a run can tell is the same on every replica.
        shapes = {n: Slot(tf.int32, None) for n, slot in enumerate(wanted) if not slot.is_static}

        def pack(_: object, *tensors: Any) -> list[Any]:
            vector = tf.concat([_encoded(tensor, wire) for tensor in tensors], 0)
            return [vector, *(tf.shape(tensors[place]) for place in shapes)]

        def unpack(_: object, vector: Any, *measured: Any) -> list[Any]:
            found = dict(zip(shapes, measured, strict=True))
            sizes = [
                tf.reduce_prod(found[n]) * _digits(slot.dtype) if n in found else size_of(slot)
                for n, slot in enumerate(wanted)
            ]
            parts = enumerate(zip(tf.split(vector, sizes), wanted, strict=True))
            return [_decoded(part, x.dtype, found.get(n, x.shape)) for n, (part, x) in parts]

        self.pack = Instruction(
            "pack", pack, given, [self.sent, *shapes.values()], may_fuse=is_static
        )
        self.unpack = Instruction(
            "unpack", unpack, [self.received, *shapes.values()], wanted, may_fuse=is_static
        )
