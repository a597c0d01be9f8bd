"""Divides a step between the host, which has text and lookup tables, and the devices."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import function_internals
from tfx_convoy.training.step.partition import traits
from tfx_convoy.training.step.partition.plan import COLLECTIVES, Instruction, Plan, Slot, can_travel

_MEASURES = "Shape", "ShapeN", "Size", "Rank"
_WITHOUT_MEANING = "DisableCopyOnRead"
_NOT_THE_USERS = sys.prefix, sys.base_prefix, os.path.dirname(function_internals.__file__)


@dataclass
class Division:
    host: list[Instruction]
    device: list[Instruction]
    handed_over: list[Slot]
    """The host makes these for the devices."""
    shapes: set[Slot]
    """These only describe shapes, so XLA must be given them as constants."""


def is_assertion(instruction: Instruction) -> bool:
    """TensorFlow puts most assertions into a branch, which spares it their messages."""
    is_guard = instruction.kind == "If" and "AssertGuard" in instruction.op.name
    return is_guard or instruction.kind == "Assert"


def written_by(instructions: Iterable[Instruction]) -> set[Slot]:
    writers = (each for each in instructions if each.has_effect and each.kind not in traits.READS)
    return {slot for each in writers for slot in each.inputs if slot.dtype == tf.resource}


def divide(plan: Plan, arguments: list[Slot], variables: set[Slot]) -> Division:
    """The host gets what XLA cannot compile, and all that must come before that."""
    instructions = [each for each in plan.instructions if each.kind != _WITHOUT_MEANING]
    makers = {slot: each for each in instructions for slot in each.outputs}
    varying = _reached_from({*arguments, *variables}, instructions)
    weighed, written = _reached_from(variables, instructions), written_by(instructions)
    host: set[Instruction] = set()

    def move(first: Instruction) -> None:
        pending = [first]
        while pending:
            if (each := pending.pop()) in host:
                continue
            if each.kind in COLLECTIVES:
                raise _cannot_compile(first)
            host.add(each)
            pending += [makers[slot] for slot in _needs(each) if slot in makers]
            # A variable that changes must be on one side, as a generator's state is.
            if shared := written.intersection(each.inputs):
                pending += [other for other in instructions if shared.intersection(other.inputs)]

    for each in instructions:
        from_host = [slot for slot in _needs(each) if makers.get(slot) in host and slot in varying]
        if is_assertion(each):
            is_for_host = bool(from_host)
        elif not _compiles(each, variables):
            is_for_host = _is_needed(each, instructions, plan.outputs)
        else:
            is_for_host = weighed.isdisjoint(each.outputs) and _varies_in_size(each, from_host)
        if is_for_host:
            move(each)

    wanted, device, handed_over = set(plan.outputs), [], []
    for each in reversed(instructions):
        is_constant = varying.isdisjoint(each.outputs) and _compiles(each, variables)
        if each in host and (each.has_effect or not is_constant):
            handed_over += [slot for slot in each.outputs if slot in wanted]
        elif each.has_effect or not wanted.isdisjoint(each.outputs):
            device.append(each)
            wanted.update(_needs(each))
    if lists := [slot for slot in handed_over if not can_travel([slot])]:
        raise _cannot_compile(makers[lists[0]])
    on_host = [each for each in instructions if each in host]
    return Division(on_host, device[::-1], handed_over[::-1], _shapes_among(on_host))


def _needs(instruction: Instruction) -> list[Slot]:
    """An assertion's other inputs are only for its message."""
    return instruction.inputs[:1] if is_assertion(instruction) else instruction.inputs


def _is_needed(made: Instruction, instructions: list[Instruction], outputs: list[Slot]) -> bool:
    needed = {*outputs, *(slot for each in instructions for slot in _needs(each))}
    return made.has_effect or not needed.isdisjoint(made.outputs)


def _reached_from(sources: set[Slot], instructions: list[Instruction]) -> set[Slot]:
    reached = set(sources)
    for each in instructions:
        if not reached.isdisjoint(each.inputs):
            reached.update(each.outputs)
    return reached


def _compiles(instruction: Instruction, variables: set[Slot]) -> bool:
    slots = [*instruction.inputs, *instruction.outputs]
    tables = [x for x in instruction.inputs if x.dtype == tf.resource and x not in variables]
    if tables or any(slot.dtype == tf.string for slot in slots):
        return False
    return instruction.op is None or _without_kernel(instruction.op) is None


def _without_kernel(op: Any) -> Any:
    """Find an op that XLA does not know: this one, or one in its loop or branch."""
    if not function_internals.has_xla_kernel(op.type):
        return op
    inner = (x for graph in function_internals.called_graphs(op) for x in graph.get_operations())
    return next((x for x in inner if x.type != "Placeholder" and _without_kernel(x)), None)


def _varies_in_size(instruction: Instruction, from_host: list[Slot]) -> bool:
    """XLA would compile again for each batch, so the host goes on until the shapes are fixed."""
    if instruction.kind in (*_MEASURES, *COLLECTIVES) or not can_travel(instruction.outputs):
        return False
    is_count = instruction.kind in ("Bincount", "DenseBincount")  # The data decides its length.
    return is_count or not all(slot.is_static for slot in from_host)


def _shapes_among(instructions: list[Instruction]) -> set[Slot]:
    shapes: set[Slot] = set()
    for each in instructions:
        given = [slot for slot in each.inputs if slot.constant is None]
        if each.kind in _MEASURES or (given and shapes.issuperset(given)):
            shapes.update(slot for slot in each.outputs if len(slot.shape or ()) <= 1)
    return shapes


def _cannot_compile(instruction: Instruction) -> InputError:
    op = _without_kernel(instruction.op) or instruction.op
    theirs = [each for each in op.traceback if not each.filename.startswith(_NOT_THE_USERS)]
    place = f", from {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    return InputError(
        f"a mesh cannot run the op {op.type} ({op.name}{place}): XLA cannot compile it, and the "
        "host can take it only before the first trained layer; move it there, write it with "
        "other ops, or choose another strategy"
    )
