"""What the partitioner reads and writes: the trace's values, and one replica's instructions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training.step.partition.placements import REPLICATED, Placement, Shape

ALL_REDUCE, REDUCE_SCATTER, BARRIER = "all-reduce", "reduce-scatter", "barrier"
COLLECTIVES = ALL_REDUCE, REDUCE_SCATTER, BARRIER
"""A barrier sends nothing. It only parts a gradient that is whole already from its update."""
WHOLE_INPUT, IMPOSSIBLE = "whole input", "impossible"


@dataclass(eq=False)
class Slot:
    """A tensor of a replica's graph. The shape is that of the whole tensor."""

    dtype: tf.DType
    shape: Shape | None
    placement: Placement = REPLICATED
    constant: NDArray[Any] | None = None
    depth: int = 0
    """How many exchanges lie on the way to it."""

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape


@dataclass(eq=False)
class Instruction:
    kind: str
    """The type of the op that it stands for, or the name of a conversion."""
    run: Callable[..., Any]
    """Takes a `Replica` and the inputs, and returns one output or a list of them."""
    inputs: list[Slot]
    outputs: list[Slot]
    has_effect: bool = False
    nested: "list[Plan]" = field(default_factory=list)
    """A loop or a branch has plans of its own."""
    is_gradient: bool = False
    """Whether it is the collective of a weight's gradient."""
    unsplit: list[str] = field(default_factory=list)
    """The ops in it that get the whole batch for lack of a rule."""
    may_fuse: bool = False
    """Whether XLA is known to take it, to give the same result, and to be no slower."""
    op: Any = None
    """It is the traced op that it copies, if any."""

    @property
    def exchanges(self) -> bool:
        return any(plan.exchanges for plan in self.nested)

    @property
    def is_local(self) -> bool:
        return any(slot.placement != REPLICATED for slot in (*self.inputs, *self.outputs))


@dataclass(eq=False)
class Value:
    """A tensor of the trace, with a slot for each placement in which it has been asked for."""

    dtype: tf.DType
    shape: Shape | None
    placement: Placement
    slots: dict[Placement, Slot]
    known: NDArray[Any] | None = None
    """Its entries, if it is a small tensor of which the trace knows some."""
    origin: "tuple[Any, list[Value], int] | None" = None
    """For the result of a pure op on replicated inputs: the op, the inputs and its place."""
    has_rows: bool = False
    """Whether it is replicated, but made from the batch or from noise, and so worth splitting."""
    is_gradient: bool = False

    @classmethod
    def of(cls, slot: Slot) -> "Value":
        return cls(slot.dtype, slot.shape, slot.placement, {slot.placement: slot}, slot.constant)

    @property
    def rank(self) -> int:
        """An unknown rank counts as 0, so that no rule finds an axis."""
        return len(self.shape or ())

    @property
    def dims(self) -> Shape:
        return self.shape or ()

    @property
    def constant(self) -> NDArray[Any] | None:
        slot = self.slots.get(REPLICATED)
        return slot.constant if slot else None


@dataclass
class Plan:
    inputs: list[Slot]
    outputs: list[Slot]
    instructions: list[Instruction]

    def __post_init__(self) -> None:
        """Drop each instruction that neither has an effect nor leads to an output."""
        self.used, kept = set(self.outputs), []
        for instruction in reversed(self.instructions):
            if instruction.has_effect or not self.used.isdisjoint(instruction.outputs):
                self.used.update(instruction.inputs)
                kept.append(instruction)
        self.instructions = kept[::-1]

    def of_kind(self, *kinds: str) -> Iterator[Instruction]:
        return (each for each in self.instructions if each.kind in kinds)

    @property
    def exchanges(self) -> bool:
        is_nested = any(each.exchanges for each in self.instructions)
        return is_nested or any(self.of_kind(ALL_REDUCE, REDUCE_SCATTER))

    @property
    def unsplit(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.instructions for name in each.unsplit))


def static_shape(tensor: Any) -> Shape | None:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def merged(first: Shape | None, second: Shape | None) -> Shape | None:
    """Combine what two shapes tell of one tensor."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None else first
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def can_travel(values: Sequence[Value | Slot]) -> bool:
    """Tell whether all are numbers, which an all-reduce can carry."""
    return all(each.dtype.is_numeric or each.dtype.is_bool for each in values)
