"""Has JAX compile a lowered step for the mesh.

XLA's own partitioner splits it. A step that a program has written for one replica runs under
`shard_map` instead, with an all-reduce wherever it asks for one.
"""

import collections
from collections.abc import Callable
from typing import Any

import jax

from tfx_convoy.errors import InputError
from tfx_convoy.run.status import WARNING
from tfx_convoy.training import jax_internals
from tfx_convoy.training.step.xla.lowering import Lowered
from tfx_convoy.training.step.xla.mesh import Mesh

_DYNAMIC = "a tensor's size depends on its values, as after tf.boolean_mask or tf.unique"
_REMEDY = "mask the rows with tf.where instead"
_MOST_STACKED = 1 << 14  # Stacking copies, so a variable with more numbers is gathered alone.
_BEFORE_THE_LOGS = 3  # They are the checks, the loss, and whether the step is finite.


def jitted(
    lowered: Lowered,
    mesh: Mesh,
    written: list[Any],
    notice: Callable[[str], None],
    *,
    is_per_replica: bool,
) -> Any:
    """`written` has the shardings of the variables that the step changes.

    The result takes their values, those of the other variables, and the arguments.
    """
    logs = len(lowered.results) - len(written) - _BEFORE_THE_LOGS
    step, shardings = _as_jax_function(lowered, logs), (mesh.replicated, mesh.replicated, written)
    is_dynamic = jax_internals.has_dynamic_shapes(lowered.hlo)
    if is_per_replica or not is_dynamic:
        if is_per_replica:
            step = _on_each_replica(mesh, lowered, logs)
        elif not all(each.is_fully_replicated for each in written):
            step = _gathering_in_stacks(step, mesh, written)
        compiled = jax.jit(step, donate_argnums=0, out_shardings=shardings)
        return _refusing_dynamic_shapes(compiled) if is_dynamic else compiled
    notice(f"{WARNING}The whole batch is computed on one device, since {_DYNAMIC}; {_REMEDY}.")
    return _on_one_device(mesh, step, shardings)


def _gathering_in_stacks(
    step: Callable[..., Any], mesh: Mesh, shardings: list[Any]
) -> Callable[..., Any]:
    """Let small replicated variables of one shape share an all-gather.

    XLA updates the bias of a sharded kernel in shards too, and would then make one all-gather for
    that bias and one for each of its optimizer's slots.
    """

    def gathering(*arrays: Any) -> Any:
        verdict, logs, written = step(*arrays)
        alike = collections.defaultdict(list)
        for place, (value, sharding) in enumerate(zip(written, shardings, strict=True)):
            if sharding.is_fully_replicated and value.ndim and value.size <= _MOST_STACKED:
                alike[value.shape, value.dtype].append(place)
        for places in alike.values():
            stack = jax.numpy.stack([written[place] for place in places])
            stack = jax.lax.with_sharding_constraint(stack, mesh.replicated)
            for place, value in zip(places, stack, strict=True):
                written[place] = value
        return verdict, logs, written

    return gathering


def _refusing_dynamic_shapes(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Only the compiler can tell, since it finds some sizes constant, such as a replica's rows."""

    def run(*arrays: Any) -> Any:
        try:
            return compiled(*arrays)
        except jax.errors.JaxRuntimeError as error:
            if "static shape" not in str(error):
                raise
            cause = f"{_DYNAMIC}, which the replicas of a mesh cannot follow"
            raise InputError(f"{cause}; {_REMEDY}") from None

    return run


def _as_jax_function(lowered: Lowered, logs: int, replicas: int = 1) -> Callable[..., Any]:
    """It returns the loss and the checks as one vector, the logs, and the written variables."""
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype.as_numpy_dtype) for x in lowered.results]

    def step(written: list[Any], fixed: list[Any], arguments: list[Any]) -> Any:
        state = [*written, *fixed]
        given = [*state, *arguments, *(state[place] for place in lowered.again)]
        failed, loss, is_finite, *rest = jax_internals.call_hlo(
            lowered.hlo, given, results, replicas
        )
        verdict = jax.numpy.concatenate([loss[None], is_finite[None], failed])
        return verdict, rest[:logs], rest[logs:]

    return step


def _on_each_replica(mesh: Mesh, lowered: Lowered, logs: int) -> Any:
    step = _as_jax_function(lowered, logs, mesh.replicas)
    return jax.shard_map(
        lambda written, fixed, stacked: step(written, fixed, [each[0] for each in stacked]),
        mesh=mesh.devices,
        in_specs=(mesh.replicated.spec, mesh.replicated.spec, mesh.by_rows.spec),
        out_specs=mesh.replicated.spec,
        check_vma=False,
    )


def _on_one_device(mesh: Mesh, step: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    """Each worker runs the whole step on its first device, with no partitioner."""
    gather = jax.jit(lambda *arrays: arrays, out_shardings=mesh.replicated)
    compute, scatter = jax.jit(step), jax.jit(lambda *arrays: arrays, out_shardings=shardings)

    def replicate(array: Any) -> Any:
        copies = [jax.device_put(array, device) for device in mesh.devices.local_devices]
        return jax.make_array_from_single_device_arrays(array.shape, mesh.replicated, copies)

    def run(*arrays: Any) -> Any:
        local = jax.tree.map(lambda each: each.addressable_data(0), gather(*arrays))
        return scatter(*jax.tree.map(replicate, compute(*local)))

    return run
