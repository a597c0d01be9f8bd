"""Makes the plan of one replica from a function that was traced on the whole batch."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfx_convoy.training.step.partition import traits
from tfx_convoy.training.step.partition.partitioner import Partitioner, Scope
from tfx_convoy.training.step.partition.placements import (
    PARTIAL,
    REPLICATED,
    Placement,
    Replica,
    Split,
)
from tfx_convoy.training.step.partition.plan import (
    IMPOSSIBLE,
    WHOLE_INPUT,
    Plan,
    Slot,
    Value,
    can_travel,
    static_shape,
)


def partition(
    function: Any,
    has_rows: Sequence[bool],
    batch_size: int,
    replicas: int,
    scope: Scope,
    *,
    votes: int = 0,
    result: Placement = REPLICATED,
) -> Plan:
    """`has_rows` tells for each argument whether it has the batch's rows along its first axis.

    The plan takes the arguments and then the captures. With `votes`, it also takes a vector of that
    length, and returns its sum over the replicas last, at the cost of no further exchange.
    """
    scopes: list[Scope] = ["all", "numbers", "nothing"] if scope == "all" else [scope]
    for tried in scopes:
        walker = Partitioner(batch_size, replicas, tried)
        inputs = [Slot(tensor.dtype, static_shape(tensor)) for tensor in function.graph.inputs]
        values = [*map(Value.of, inputs)]
        for place, (slot, is_split) in enumerate(zip(inputs, has_rows, strict=False)):
            is_split &= tried == "all" or (tried == "numbers" and can_travel([slot]))
            values[place] = _input(walker, slot, is_split=is_split)
        outputs = [walker.slot(each, result) for each in walker.walk(function.graph, values)]
        if votes:
            inputs.append(Slot(tf.float32, (votes,), PARTIAL if replicas > 1 else REPLICATED))
            outputs.append(walker.slot(Value.of(inputs[-1])))
        plan = Plan(inputs, outputs, walker.instructions)
        if not any(plan.of_kind(IMPOSSIBLE)):
            return plan
    raise AssertionError("a step that is not split needs no conversion")


def _input(walker: Partitioner, given: Slot, *, is_split: bool) -> Value:
    """A replica is given the whole batch only if the plan turns out to need it."""
    whole, own = Slot(given.dtype, given.shape), Slot(given.dtype, given.shape, Split(0))
    walker.add(WHOLE_INPUT, traits.same, [given], whole)
    if not is_split:
        return Value(given.dtype, given.shape, REPLICATED, {REPLICATED: whole}, has_rows=True)
    walker.add("own input", Replica.own_input, [given], own)
    return Value(given.dtype, given.shape, Split(0), {Split(0): own, REPLICATED: whole})
