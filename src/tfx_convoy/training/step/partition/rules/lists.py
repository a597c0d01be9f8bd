"""Rules for the lists and optionals in which loops and branches keep tensors.

A list's placement is that of its elements.
"""

import functools
from collections.abc import Iterator

import tensorflow as tf

from tfx_convoy.training.step.partition.placements import REPLICATED, LocalShape, Placement
from tfx_convoy.training.step.partition.rules.table import Op, Way, rule_for

_MOST_AXES = 8
# The inputs and then the outputs: an element or a list of them (e), a stack of them (t), their
# shape (s), or anything that is whole (w).
_PATTERNS = {
    "EmptyTensorList TensorListReserve": "s>e",
    "OptionalNone": ">e",
    "TensorListElementShape": "e>s",
    "TensorListFromTensor": "ts>e",
    "TensorListGetItem": "ews>e",
    "TensorListLength": "e>w",
    "TensorListPopBack": "es>ee",
    "TensorListPushBack": "ee>e",
    "TensorListResize": "e>e",
    "TensorListSetItem": "ewe>e",
    "TensorListStack": "es>t",
}


def _by_pattern(pattern: str, op: Op) -> Iterator[Way]:
    for axis in range(_MOST_AXES):
        meanings: dict[str, Placement] = {"e": op.on(axis), "t": op.on(axis + 1)}
        meanings |= {"s": LocalShape(axis), "w": REPLICATED}
        yield Way(*([meanings[letter] for letter in side] for side in pattern.split(">")))  # type: ignore[arg-type]


for _types, _pattern in _PATTERNS.items():
    rule_for(_types)(functools.partial(_by_pattern, _pattern))


@rule_for("OptionalFromValue OptionalGetValue")
def _optional(op: Op) -> Iterator[Way]:
    def get_value(_: object, optional: tf.Tensor) -> tf.Tensor:
        """The op itself would demand the whole batch's shape."""
        kinds = op.attribute("output_types")
        return tf.raw_ops.OptionalGetValue(
            optional=optional, output_types=kinds, output_shapes=[None]
        )

    if len(op.inputs) == len(op.traced.outputs) == 1:
        run = get_value if op.traced.type == "OptionalGetValue" else None
        yield from (Way([op.on(axis)], [op.on(axis)], run) for axis in range(_MOST_AXES))
