"""Orders a plan into stages, with one exchange after each for all the collectives that are due.

Work on a replica's rows comes as early as it can, which frees its inputs. All else comes as late as
it can, so that the gradients, the loss and the metrics share the last exchange.
"""

import collections
from dataclasses import dataclass, field

import tensorflow as tf

from tfx_convoy.training.step.partition import traits
from tfx_convoy.training.step.partition.placements import PARTIAL
from tfx_convoy.training.step.partition.plan import COLLECTIVES, Instruction, Plan, Slot

Needs = dict[Instruction, list[Instruction]]


@dataclass
class Stage:
    instructions: list[Instruction] = field(default_factory=list)
    collectives: list[Instruction] = field(default_factory=list)


def needs_of(instructions: list[Instruction], inputs: list[Slot]) -> Needs:
    """For each instruction, list the earlier ones that it must follow, for values or effects."""
    makers = {slot: each for each in instructions for slot in each.outputs}
    known = {slot for slot in inputs if slot.dtype == tf.resource}
    writers: dict[Slot | None, Instruction] = {}
    readers: dict[Slot | None, list[Instruction]] = collections.defaultdict(list)
    needs: Needs = {}
    for each in instructions:
        needs[each] = [makers[slot] for slot in each.inputs if slot in makers]
        touched: set[Slot | None] = {slot for slot in each.inputs if slot.dtype == tf.resource}
        if not touched <= known:  # A handle that an op has made may be that of any resource.
            touched = {*known, None}
        elif each.has_effect and each.kind != "Assert" and (not touched or each.exchanges):
            touched.add(None)
        for resource in touched:
            needs[each] += [writers[resource]] if resource in writers else []
            if each.has_effect and each.kind not in traits.READS:
                needs[each] += readers.pop(resource, [])
                writers[resource] = each
            else:
                readers[resource].append(each)
    return needs


def schedule(plan: Plan) -> list[Stage]:
    """The last stage has no collectives."""
    needs, levels = needs_of(plan.instructions, plan.inputs), dict[Instruction, int]()
    for each in plan.instructions:
        levels[each] = max((levels[x] + (x.kind in COLLECTIVES) for x in needs[each]), default=0)
    last = max((level + (x.kind in COLLECTIVES) for x, level in levels.items()), default=0)
    latest = dict.fromkeys(plan.instructions, last)
    for each in reversed(plan.instructions):
        if each.kind in COLLECTIVES or not each.is_local:
            levels[each] = latest[each] - (each.kind in COLLECTIVES)
        for earlier in needs[each]:
            latest[earlier] = min(latest[earlier], levels[each])

    # A partial sum is finished where it begins, so that its bucket can leave at once.
    places: dict[Instruction, tuple[int, int]] = {}
    for number, each in enumerate(plan.instructions):
        follows = any(slot.placement == PARTIAL for slot in each.inputs) and needs[each]
        places[each] = max(places[x][0] for x in needs[each]) if follows else number, number
    stages = [Stage() for _ in range(last + 1)]
    for each in sorted(plan.instructions, key=places.__getitem__):
        stage = stages[levels[each]]
        (stage.collectives if each.kind in COLLECTIVES else stage.instructions).append(each)
    return stages
