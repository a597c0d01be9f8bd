"""Partitions loops and branches. Their conditions are replicated, so all take the same path."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import tensorflow as tf

from tfx_convoy.training import function_internals
from tfx_convoy.training.step.partition.placements import (
    PARTIAL,
    REPLICATED,
    Placement,
    Replica,
    Split,
)
from tfx_convoy.training.step.partition.plan import (
    IMPOSSIBLE,
    Instruction,
    Plan,
    Slot,
    Value,
    static_shape,
)


class Walker(Protocol):
    instructions: list[Instruction]

    def nested(self) -> Self: ...

    def walk(self, graph: Any, inputs: Sequence[Value]) -> list[Value]: ...

    def slot(self, value: Value, placement: Placement = REPLICATED) -> Slot: ...

    def add(
        self, kind: str, run: Callable[..., Any], inputs: list[Slot], *outputs: Slot, **flags: Any
    ) -> Instruction: ...


class _Body:
    """One function of a loop or of a branch, walked with given placements of its inputs."""

    def __init__(self, outer: Walker, graph: Any, inputs: list[Slot], like: list[Value]) -> None:
        self._walker, self._inputs = outer.nested(), inputs
        values = [
            dataclasses.replace(Value.of(slot), known=each.known, has_rows=each.has_rows)
            for slot, each in zip(inputs, like, strict=True)
        ]
        self.results = self._walker.walk(graph, values)

    def plan(self, placements: dict[int, Placement]) -> Plan:
        """Its outputs are the results at those places."""
        outputs = [self._walker.slot(self.results[n], each) for n, each in placements.items()]
        return Plan(self._inputs, outputs, self._walker.instructions)


def _native(value: Value) -> Slot:
    """Take the form of a value that costs no exchange."""
    is_whole = value.placement == PARTIAL and REPLICATED in value.slots
    return value.slots[REPLICATED if is_whole else value.placement]


def _add(
    outer: Walker, op: Any, run: Any, given: list[Slot], made: list[Slot], plans: list[Plan]
) -> None:
    inner = [each for plan in plans for each in plan.instructions]
    outer.add(
        IMPOSSIBLE if any(each.kind == IMPOSSIBLE for each in inner) else op.type,
        run,
        given,
        *made,
        has_effect=any(each.has_effect for each in inner),
        nested=plans,
        unsplit=[name for plan in plans for name in plan.unsplit],
    )


def _is_handed_through(graph: Any, place: int) -> bool:
    tensor = graph.outputs[place]
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor is graph.inputs[place] or tensor.dtype == tf.resource


def _loop(outer: Walker, op: Any, inputs: list[Value]) -> list[Value]:
    """A variable that starts out replicated takes the placement that the body gives it."""
    test, graph = (function_internals.called_graph(op, name) for name in ("cond", "body"))
    carried = [place for place in range(len(inputs)) if not _is_handed_through(graph, place)]
    slots, like = [dataclasses.replace(_native(each)) for each in inputs], list(inputs)
    for place in carried:
        own = inputs[place].placement
        slots[place] = Slot(slots[place].dtype, static_shape(graph.inputs[place]))
        if isinstance(own, Split) and _keeps_length(slots[place], own):
            slots[place].placement = own
        like[place] = Value.of(slots[place])
    for _ in range(len(carried) + 1):
        body = _Body(outer, graph, slots, like)
        placed = ((slots[place], body.results[place].placement) for place in carried)
        changes = [
            (slot, new)
            for slot, new in placed
            if slot.placement == REPLICATED
            and (new == PARTIAL or isinstance(new, Split))
            and (slot.is_static or (isinstance(new, Split) and _keeps_length(slot, new)))
        ]
        # What looks partial may turn out to be split, once another variable is.
        for slot, new in [each for each in changes if each[1] != PARTIAL] or changes:
            slot.placement = new
        if not changes:
            break
    steps = body.plan({place: slots[place].placement for place in carried})
    condition = _Body(outer, test, slots, like).plan({0: REPLICATED})
    used = [
        n for n, slot in enumerate(slots) if n in carried or slot in steps.used | condition.used
    ]

    def run(replica: Replica, *tensors: Any) -> Any:
        given = dict(zip(used, tensors, strict=True))

        def call(plan: Plan, current: Sequence[Any]) -> list[Any]:
            every = given | dict(zip(carried, current, strict=True))
            return replica.run_plan(plan, [every.get(place) for place in range(len(slots))])

        return tf.while_loop(
            lambda *current: call(condition, current)[0],
            lambda *current: call(steps, current),
            [given[place] for place in carried],
            [tf.TensorShape(None)] * len(carried),
            parallel_iterations=1 if steps.exchanges else op.get_attr("parallel_iterations"),
        )

    made = {place: dataclasses.replace(slots[place]) for place in carried}
    given = [outer.slot(inputs[place], slots[place].placement) for place in used]
    _add(outer, op, run, given, [*made.values()], [steps, condition])
    return [Value.of(made[n]) if n in made else each for n, each in enumerate(inputs)]


def _keeps_length(slot: Slot, split: Split) -> bool:
    return slot.dtype == tf.variant or bool(slot.shape and slot.shape[split.axis])


def _branch(outer: Walker, op: Any, inputs: list[Value]) -> list[Value]:
    """A result is split or partial if one branch has it so, and the other can follow."""
    slots = [dataclasses.replace(_native(each)) for each in inputs[1:]]
    graphs = (function_internals.called_graph(op, f"{name}_branch") for name in ("then", "else"))
    bodies = [_Body(outer, graph, slots, inputs[1:]) for graph in graphs]
    made = []
    for place, output in enumerate(op.outputs):
        first, second = (body.results[place] for body in bodies)
        placements = {first.placement, second.placement}
        if first.shape == second.shape and output.shape.is_fully_defined():
            placements = placements - {REPLICATED}
        placement = placements.pop() if len(placements) == 1 else REPLICATED
        made.append(Slot(output.dtype, static_shape(output), placement))
    plans = [body.plan({n: slot.placement for n, slot in enumerate(made)}) for body in bodies]
    used = [n for n, slot in enumerate(slots) if any(slot in plan.used for plan in plans)]

    def run(replica: Replica, holds: Any, *tensors: Any) -> Any:
        given = dict(zip(used, tensors, strict=True))
        every = [given.get(place) for place in range(len(slots))]
        first, second = (lambda plan=plan: replica.run_plan(plan, every) for plan in plans)
        return tf.cond(holds, first, second)

    given = [outer.slot(inputs[0]), *(outer.slot(inputs[1 + n], slots[n].placement) for n in used)]
    _add(outer, op, run, given, made, plans)
    return [*map(Value.of, made)]


RULES = {"While": _loop, "StatelessWhile": _loop, "If": _branch, "StatelessIf": _branch}
