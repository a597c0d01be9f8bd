"""Walks a trace op by op, picks a way for each, and converts its inputs to what that way needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import function_internals
from tfx_convoy.training.step.partition import control_flow, folding, markers, traits
from tfx_convoy.training.step.partition.lowering import lowered
from tfx_convoy.training.step.partition.placements import (
    PARTIAL,
    REPLICATED,
    LocalShape,
    Placement,
    Replica,
    Shape,
    Split,
)
from tfx_convoy.training.step.partition.plan import (
    ALL_REDUCE,
    BARRIER,
    IMPOSSIBLE,
    REDUCE_SCATTER,
    Instruction,
    Slot,
    Value,
    can_travel,
    merged,
    static_shape,
)
from tfx_convoy.training.step.partition.rules import RULES, Op, Way

_LONGEST_CHAIN = 40  # A longer chain of replicated ops is cut at its end, and not at its start.

Scope = Literal["all", "numbers", "nothing", "done"]
"""What may be split. Text and lists cannot be gathered, so sometimes only numbers may.

"done" says that the trace is that of one replica already.
"""


class Partitioner:
    def __init__(self, batch_size: int, replicas: int, scope: Scope) -> None:
        self.batch_size, self.replicas, self.scope = batch_size, replicas, scope
        self.instructions: list[Instruction] = []
        self._chain = 0

    def nested(self) -> "Partitioner":
        """Return another, for a loop's body or a branch."""
        return Partitioner(self.batch_size, self.replicas, self.scope)

    def walk(self, graph: Any, inputs: Sequence[Value]) -> list[Value]:
        """Return the values of a function's outputs, given those of its inputs and captures."""
        values = {
            tensor.name: dataclasses.replace(value, shape=merged(value.shape, static_shape(tensor)))
            for tensor, value in zip(graph.inputs, inputs, strict=True)
        }

        def visit(op: Any) -> None:
            # A gradient adds inputs to a loop that has been traced, so those come after it.
            for earlier in [tensor for tensor in op.inputs if tensor.name not in values]:
                visit(earlier.op)
            if op.type != "NoOp" and not (op.outputs and op.outputs[0].name in values):
                results = self._visit(op, [values[tensor.name] for tensor in op.inputs])
                for tensor, value in zip(op.outputs, results, strict=False):
                    shape = merged(value.shape, static_shape(tensor))
                    values[tensor.name] = dataclasses.replace(value, shape=shape)
                    for slot in value.slots.values():
                        slot.shape = merged(slot.shape, shape)

        for op in graph.get_operations():
            visit(op)
        return [values[tensor.name] for tensor in graph.outputs]

    def add(
        self, kind: str, run: Callable[..., Any], inputs: list[Slot], *outputs: Slot, **flags: Any
    ) -> Instruction:
        for slot in outputs:
            slot.depth = max((each.depth for each in inputs), default=0) + (kind == ALL_REDUCE)
        self.instructions.append(Instruction(kind, run, inputs, list(outputs), **flags))
        return self.instructions[-1]

    def slot(self, value: Value, placement: Placement = REPLICATED) -> Slot:
        """Return the value with that placement, and convert it if nothing has yet."""
        if placement not in value.slots:
            pulled = isinstance(placement, Split) and self._pulled(value, placement)
            value.slots[placement] = pulled or self._converted(value, placement)
        return value.slots[placement]

    def _converted(self, value: Value, wanted: Placement) -> Slot:
        def step(kind: str, run: Callable[..., Any], source: Slot, **flags: Any) -> Slot:
            needs_rank = kind in ("own part", "among zeros")
            if (
                value.dtype == tf.variant
                or (needs_rank and value.shape is None)
                or (wanted == PARTIAL and not can_travel([value]))
            ):
                kind = IMPOSSIBLE
            made = Slot(value.dtype, value.shape, wanted)
            self.add(kind, run, [source], made, may_fuse=made.is_static, **flags)
            return made

        own = value.placement
        if isinstance(wanted, Split):
            return step(
                "own part", functools.partial(Replica.own_part, split=wanted), self.slot(value)
            )
        if isinstance(wanted, LocalShape):
            run = functools.partial(Replica.local_shape, axis=wanted.axis)
            return step("local shape", run, self.slot(value))
        if wanted == PARTIAL and isinstance(own, Split):
            return step(
                "among zeros", functools.partial(Replica.among_zeros, split=own), value.slots[own]
            )
        if wanted == PARTIAL:
            return step("only on first", Replica.only_on_first, self.slot(value))
        if isinstance(own, LocalShape):
            run = functools.partial(Replica.whole_shape, axis=own.axis)
            return step("whole shape", run, value.slots[own])
        return step(
            ALL_REDUCE, traits.same, self.slot(value, PARTIAL), is_gradient=value.is_gradient
        )

    def _pulled(self, value: Value, split: Split) -> Slot | None:
        """Make only a replica's part of a replicated value, by splitting the op that makes it."""
        if not value.origin or self._chain > _LONGEST_CHAIN:
            return None
        op, inputs, place = value.origin
        for way in self._ways(op, inputs, split.passes, is_sure=op.type in traits.BROADCASTING):
            if split in way.outputs[place : place + 1]:
                self._chain += 1
                outputs = self._take(op, inputs, way)
                self._chain -= 1
                return outputs[place].slots[split]
        return None

    def _ways(self, op: Any, inputs: list[Value], passes: int, *, is_sure: bool) -> Iterator[Way]:
        """`is_sure` says that an axis whose length is unknown is still known to have rows."""

        def fits(value: Value, split: Placement) -> bool:
            if (
                not isinstance(split, Split)
                or split == value.placement
                or value.dtype == tf.variant
            ):
                return True
            if split.axis >= value.rank:
                return False
            length = value.dims[split.axis]
            return is_sure if length is None else not length % (split.passes * self.batch_size)

        if op.type in RULES and not (self.scope != "all" and not can_travel(op.outputs)):
            ways = RULES[op.type](Op(op, inputs, self.batch_size, passes))
            yield from (way for way in ways if all(map(fits, inputs, way.inputs)))

    def _visit(self, op: Any, inputs: list[Value]) -> list[Value]:
        if marker := markers.marker_of(op):
            return [self._marked(marker, op, inputs)]
        is_met = op.type == "EnsureShape" and static_shape(op.outputs[0]) == inputs[0].shape
        if op.type in traits.PASSING_ON or is_met:
            return inputs
        if op.type in ("Shape", "ShapeN", "Size", "Rank"):
            return [self._measured(op.type, *pair) for pair in zip(inputs, op.outputs, strict=True)]
        if op.type == "Const":
            output = op.outputs[0]
            if can_travel([output]) and output.shape.num_elements() <= folding.SMALL:
                return [_constant(np.asarray(tf.get_static_value(output)), output.dtype)]
        if op.type.endswith("PartitionedCall") and traits.can_look_inside(op):
            if way := traits.way_of_map(op, inputs):
                return self._take(op, inputs, way)
            return self.walk(function_internals.called_graph(op, "f"), inputs)
        if op.type == "Assert":  # The other inputs are only for the message.
            shown = [each for each in inputs[1:] if each.placement == REPLICATED]
            check = lambda _, holds, *data: tf.Assert(holds, data or [op.name]) and []  # noqa: E731
            given = [*map(self.slot, [inputs[0], *shown])]
            self.add(op.type, check, given, has_effect=True, op=op)
            return []
        is_pure = not op.op_def.is_stateful
        known = folding.fold(op, inputs, self.batch_size) if is_pure else None
        if known and not any(folding.is_open(each).any() for each in known):
            return [
                _constant(*pair) for pair in zip(known, (x.dtype for x in op.outputs), strict=True)
            ]
        outputs = self._split(op, inputs)
        if outputs is None:
            outputs = self._whole(op, inputs)
        for value, entries in zip(outputs, known or (), strict=False):
            value.known = entries
        return outputs

    def _split(self, op: Any, inputs: list[Value]) -> list[Value] | None:
        """Return None if the op cannot work on a part, or has no reason to."""
        if self.scope not in ("all", "numbers"):
            return None
        if op.type in control_flow.RULES and traits.can_look_inside(op):
            is_local = any(each.placement != REPLICATED or each.has_rows for each in inputs)
            return (
                control_flow.RULES[op.type](self, op, inputs)
                if is_local and self.scope == "all"
                else None
            )
        for place, split in self._leads(op, inputs):
            for way in self._ways(op, inputs, split.passes, is_sure=True):
                if split in way.inputs[place : place + 1]:
                    return self._take(op, inputs, way)
            if graph := lowered(op):
                return self.walk(graph, inputs)
        linear = traits.linear_way(op, inputs)
        return self._take(op, inputs, linear) if linear else None

    def _leads(self, op: Any, inputs: list[Value]) -> Iterator[tuple[int, Split]]:
        """Yield the splits that a way should keep, that of the largest input first."""
        by_size = sorted(enumerate(inputs), key=lambda x: -math.prod(n or 64 for n in x[1].dims))
        yield from ((n, x.placement) for n, x in by_size if isinstance(x.placement, Split))
        for place, value in by_size if op.type in traits.COSTLY else ():
            for axis, length in enumerate(value.dims if value.has_rows else ()):
                if length == self.batch_size or (
                    length and not axis and not length % self.batch_size
                ):
                    yield place, Split(axis)

    def _take(self, op: Any, inputs: list[Value], way: Way) -> list[Value]:
        def padded(placements: Sequence[Placement], count: int) -> list[Placement]:
            return [placements[n] if n < len(placements) else REPLICATED for n in range(count)]

        given = [*map(self.slot, inputs, padded(way.inputs, len(inputs)))]
        shapes: list[Shape | None] = [*map(static_shape, op.outputs)]
        if way.finish:
            shapes = [None if shapes[0] is None else (self.replicas, *shapes[0])]
        kinds = (each.dtype for each in op.outputs)
        made = [*map(Slot, kinds, shapes, padded(way.outputs, len(shapes)))]
        run = way.run or (lambda _, *tensors: function_internals.copy_op(op, tensors))
        flags = {"has_effect": traits.has_effect(op), "may_fuse": traits.may_fuse(op, inputs)}
        self.add(op.type, run, given, *made, op=op, **flags)
        if finish := way.finish:
            whole = Slot(op.outputs[0].dtype, static_shape(op.outputs[0]))
            self.add(op.type, lambda _, x: finish(x), [self.slot(Value.of(made[0]))], whole)
            made = [whole]
        return [*map(Value.of, made)]

    def _whole(self, op: Any, inputs: list[Value]) -> list[Value]:
        outputs = self._take(op, inputs, Way([], []))
        is_gathered = any(isinstance(each.placement, Split) for each in inputs)
        if is_gathered and op.type not in traits.JOINING:
            self.instructions[-1].unsplit = [f"{op.type} ({op.name})"]
        if (
            self.replicas > 1 and self.scope != "done" and traits.may_differ(op)
        ):  # All take the first replica's draw.
            outputs = [
                Value.of(self.slot(Value.of(self.slot(each, PARTIAL))))
                if can_travel([each])
                else each
                for each in outputs
            ]
        has_rows = is_gathered or "Random" in op.type or any(each.has_rows for each in inputs)
        for place, value in enumerate(outputs):
            value.has_rows = has_rows
            value.origin = None if op.op_def.is_stateful else (op, inputs, place)
        if op.type.endswith("While"):  # A loop hands its resources through.
            return [
                old if old.dtype == tf.resource else new
                for old, new in zip(inputs, outputs, strict=True)
            ]
        return outputs

    def _measured(self, kind: str, value: Value, output: Any) -> Value:
        """A shape or a size is always that of the whole tensor, and needs no exchange."""
        known = None if value.shape is None else folding.dimensions(value)
        if known is not None and kind in ("Size", "Rank"):
            known = (
                folding.product(known, self.batch_size) if kind == "Size" else np.array(len(known))
            )
        if known is not None and not folding.is_open(known).any():
            return _constant(known, output.dtype)
        split, source = value.placement, value.slots[value.placement]

        def measure(replica: Replica, tensor: Any) -> Any:
            shape = tf.shape(tensor, output.dtype)
            shape = replica.whole_shape(shape, split.axis) if isinstance(split, Split) else shape
            return {"Size": tf.reduce_prod, "Rank": tf.size}.get(kind, tf.identity)(shape)

        self.add(kind, measure, [source], made := Slot(output.dtype, static_shape(output)))
        return dataclasses.replace(Value.of(made), known=known)

    def _marked(self, marker: str, op: Any, inputs: list[Value]) -> Value:
        value, made = inputs[0], Slot(op.outputs[0].dtype, static_shape(op.outputs[0]))
        if marker == markers.GRADIENT and value.placement == PARTIAL:
            return dataclasses.replace(value, is_gradient=True)
        if marker == markers.GRADIENT and value.placement != REPLICATED:
            made = self.slot(value)
        elif marker == markers.GRADIENT:
            self.add(BARRIER, traits.same, [self.slot(value)], made)
        elif marker == markers.OWN_SLICE:
            self.add(REDUCE_SCATTER, traits.same, [self.slot(value, PARTIAL)], made)
        elif marker == markers.OVER_REPLICAS:
            self.add(ALL_REDUCE, traits.same, [self.slot(value)], made)
        else:
            made.placement = Split(0)
            total = lambda _, x: tf.reduce_sum(x, 0, keepdims=True) + tf.zeros_like(x)  # noqa: E731
            self.add(marker, total, [self.slot(value, Split(0))], made, may_fuse=made.is_static)
        return Value.of(made)


def _constant(entries: NDArray[Any], dtype: tf.DType) -> Value:
    return Value.of(Slot(dtype, entries.shape, constant=entries))
