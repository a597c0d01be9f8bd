"""Lowers the devices' part of a step to HLO, with the checks that XLA would drop."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import function_internals
from tfx_convoy.training.step.emitter import Tensors
from tfx_convoy.training.step.partition.buffers import Buffer
from tfx_convoy.training.step.partition.placements import Replica
from tfx_convoy.training.step.partition.plan import ALL_REDUCE, Instruction, Slot
from tfx_convoy.training.step.xla import noise
from tfx_convoy.training.step.xla.division import is_assertion
from tfx_convoy.training.step.xla.tracing import UPDATE

WHOLE = Replica(number=0, replicas=1, first_row=0, rows=1, batch_size=1)
"""A plan that is not split runs as this replica."""


class Lowered(NamedTuple):
    hlo: bytes
    """It takes the variables' values, the arguments, and then once more the values in `again`."""
    again: list[int]
    results: list[tf.TensorSpec]
    """They are whether each check has failed, the plan's outputs, and the written variables."""
    faults: list[str]
    """Each check has one, which says what its failure means."""


def lower(
    instructions: Sequence[Instruction],
    variables: Mapping[Slot, tf.Variable],
    written: Sequence[Slot],
    arguments: Mapping[Slot, tf.TensorSpec],
    constants: Mapping[Slot, Any],
    outputs: Sequence[Slot],
    *,
    is_per_replica: bool,
) -> Lowered:
    faults: list[str] = []

    def step(*given: Any) -> list[Any]:
        tensors, failures = Tensors(), [tf.constant(False)]
        faults[:] = [""]
        tensors.update(zip(arguments, given[len(variables) :], strict=True))
        tensors.update({slot: tf.constant(value, slot.dtype) for slot, value in constants.items()})
        for (slot, variable), value in zip(variables.items(), given, strict=False):
            # Otherwise XLA would take today's value wherever it needs a constant.
            tensors[slot] = variable.handle
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
        for each in instructions:
            if check := _check(each, tensors, variables):
                failures.append(~tf.reduce_all(check[0]))
                faults.append(f"{{{{node {each.op.name}}}}} {check[1]}")
            if not is_assertion(each):
                made = _run(each, [tensors[slot] for slot in each.inputs])
                tensors.update(zip(each.outputs, tf.nest.flatten(made), strict=False))
        failed = tf.cast(tf.stack(failures), tf.float32)
        failed = function_internals.xla_all_reduce(failed) if is_per_replica else failed
        after = (variables[slot].read_value() for slot in written)
        return [failed, *(tensors[slot] for slot in outputs), *after]

    function = tf.function(step, jit_compile=True, autograph=False)
    specs = [*(tf.TensorSpec(x.shape, x.dtype) for x in variables.values()), *arguments.values()]
    traced = function.get_concrete_function(*specs)
    try:
        # The CPU's HLO has no call into a library, so any device can compile it.
        hlo = function.experimental_get_compiler_ir(*specs)("hlo_serialized", platform_name="CPU")
    except ValueError as error:
        cause = str(error).removeprefix("Failed getting HLO text: '").splitlines()[0]
        raise InputError(
            f"XLA cannot compile the step for a mesh: {cause.rstrip('.')}; "
            "give that op fixed shapes, or choose another strategy"
        ) from error
    places = {id(variable.handle): place for place, variable in enumerate(variables.values())}
    again = [places[id(handle)] for handle in traced.captured_inputs]
    return Lowered(hlo, again, [*map(tf.TensorSpec.from_tensor, traced.outputs)], faults)


def _run(instruction: Instruction, inputs: list[Any]) -> Any:
    if instruction.kind == ALL_REDUCE:
        buffer = Buffer([instruction], tf.float32)
        vector, *shapes = buffer.pack.run(WHOLE, *inputs)
        return buffer.unpack.run(WHOLE, function_internals.xla_all_reduce(vector), *shapes)
    if instruction.op and (draw := noise.drawer_for(instruction.op)):
        return draw(*inputs)
    return instruction.run(WHOLE, *inputs)


def _check(
    instruction: Instruction, tensors: Tensors, variables: Mapping[Slot, tf.Variable]
) -> tuple[Any, str] | None:
    """Return what must hold for the plain op to pass. XLA would go on with a wrong value."""
    kind, slots, op = instruction.kind, instruction.inputs, instruction.op
    if is_assertion(instruction):
        return tensors[slots[0]], "An assertion has failed."
    if kind == "CheckNumerics":
        return tf.math.is_finite(tensors[slots[0]]), "A checked value is NaN or infinite."
    if kind == "SparseSoftmaxCrossEntropyWithLogits":
        count, name = tf.shape(tensors[slots[0]])[-1], "A label is not one of the model's classes."
    elif kind in ("GatherV2", "ResourceGather") and UPDATE not in op.name:
        is_table = kind == "ResourceGather"
        shape = variables[slots[0]].shape if is_table else tf.shape(tensors[slots[0]])
        count = shape[op.get_attr("batch_dims") if is_table else tensors[slots[2]]]
        name = "An index is out of range, as for a row that an embedding table lacks."
    else:
        return None
    indices = tensors[slots[1]]
    return (indices >= 0) & (indices < tf.cast(count, indices.dtype)), name
