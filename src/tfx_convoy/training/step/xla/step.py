"""Runs a traced step on a mesh: its first part on the host, and the rest as one XLA program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.run.status import WARNING
from tfx_convoy.training import graphs
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.emitter import Tensors, on_own_rows
from tfx_convoy.training.step.partition.folding import SMALL
from tfx_convoy.training.step.partition.plan import Slot
from tfx_convoy.training.step.partition.planning import partition
from tfx_convoy.training.step.xla.division import divide, is_assertion, written_by
from tfx_convoy.training.step.xla.jitting import jitted
from tfx_convoy.training.step.xla.lowering import WHOLE, lower
from tfx_convoy.training.step.xla.state import on_host

_MANY_SHAPES = 16


class MeshRun(NamedTuple):
    """The outcome of several steps, which is the same on every worker."""

    losses: list[float]
    is_finite: bool
    """If it is false, the step that was not finite is the last that was taken."""
    logs: list[NDArray[Any]]
    """They are those of the last step."""


class _Program(NamedTuple):
    run: Callable[..., Any]
    is_split: list[bool]
    """It tells for each argument whether each replica gets a part of it."""
    faults: list[str]


class MeshStep:
    """Every worker must make the same calls."""

    def __init__(
        self,
        function: Any,
        has_rows: Sequence[bool],
        rows: int,
        devices: Devices,
        notice: Callable[[str], None],
        *,
        is_per_replica: bool = False,
    ) -> None:
        """The function returns a loss, whether the step is finite, and the logs.

        With `is_per_replica` it is one replica's, and takes that replica's number last.
        """
        assert devices.mesh
        self._mesh, self._rows, self._notice = devices.mesh, rows, notice
        self._function, self._has_rows, self._is_per_replica = function, has_rows, is_per_replica
        self._plan = partition(function, [], rows, 1, "done" if is_per_replica else "nothing")
        count = len(self._plan.inputs) - len(function.captured_inputs)
        self._arguments = self._plan.inputs[:count]
        self._captures = dict(zip(self._plan.inputs[count:], function.captured_inputs, strict=True))
        known = {id(each.handle): each for each in function.variables}
        variables = {s: known[id(x)] for s, x in self._captures.items() if id(x) in known}
        self._division = division = divide(self._plan, self._arguments, set(variables))

        on_devices = {*self._plan.outputs, *(x for each in division.device for x in each.inputs)}
        on_hosts, written = (
            {x for each in division.host for x in each.inputs},
            written_by(division.device),
        )
        self._written = {slot: x for slot, x in variables.items() if slot in written}
        self._read = {s: x for s, x in variables.items() if s in on_devices and s not in written}
        self._of_the_host = [x for slot, x in variables.items() if slot in on_hosts]
        self._host_writes = [variables[x] for x in written_by(division.host) if x in variables]
        numbers = {
            s: x for s, x in self._captures.items() if s in on_devices and s not in variables
        }
        self._constants = {s: x.numpy() for s, x in numbers.items() if np.size(x) <= SMALL}
        self._large = {s: x for s, x in numbers.items() if s not in self._constants}
        self._large_arrays: list[Any] = []
        self._direct = [slot for slot in self._arguments if slot in on_devices]
        self._programs: dict[Any, _Program] = {}

        self._divides = rows % self._mesh.replicas == 0
        self.slots = self._mesh.slots(rows)
        self.lane = range(group := self._mesh.group_of(devices.reducer.rank), group + 1)
        self.needs_whole_batch = not self._divides or len(self.slots) == 1
        self._on_host = self._trace_host_part(devices) if division.host else None

    @property
    def fits(self) -> bool:
        """Tell whether replicas that each run the step have equal shapes, and no host state."""
        is_even = all(slot.is_static for slot in self._division.handed_over)
        return not self._is_per_replica or (is_even and not self._host_writes)

    def rows_of(self, rank: int) -> range:
        """Return those that a worker must be given. It may also be given all."""
        return (
            range(self._rows) if self.needs_whole_batch else self.slots[self._mesh.group_of(rank)]
        )

    def _trace_host_part(self, devices: Devices) -> Any:
        def prepare(*given: Any) -> list[Any]:
            tensors = Tensors({**dict(zip(self._arguments, given, strict=True)), **self._captures})
            for each in self._division.host:
                if is_assertion(each):
                    tf.Assert(tensors[each.inputs[0]], [f"{each.op.name} has failed."])
                else:
                    made = each.run(WHOLE, *(tensors[slot] for slot in each.inputs))
                    tensors.update(zip(each.outputs, tf.nest.flatten(made), strict=False))
            return [tensors[slot] for slot in self._division.handed_over]

        specs = [tf.TensorSpec(slot.shape, slot.dtype) for slot in self._arguments]
        whole = graphs.trace(prepare, *specs)
        if self.needs_whole_batch or self._is_per_replica:
            return whole
        emit, _ = on_own_rows(whole, self._has_rows, self.slots, devices)
        if not emit:
            self.needs_whole_batch = True
            return whole
        count = len(self.slots[self.lane.start])
        for place in np.flatnonzero(self._has_rows):
            specs[place] = tf.TensorSpec([count, *specs[place].shape[1:]], specs[place].dtype)
        return graphs.trace(lambda *given: emit(self.lane, given), *specs)

    def run(self, batches: Iterable[Sequence[Any]]) -> MeshRun:
        """Take a step on each batch, and bring the replicated variables back to the host."""
        mesh, state = self._mesh, self._mesh.state
        if any(state.sharding_of(each) != mesh.replicated for each in self._of_the_host):
            state.gather()
        losses, is_finite, logs = list[float](), True, list[Any]()
        with jax.enable_x64(True):
            self._large_arrays = self._large_arrays or [
                mesh.on_all(each.numpy()) for each in self._large.values()
            ]
            written = state.arrays(self._written.values())
            fixed = [*state.arrays(self._read.values()), *self._large_arrays]
            prepared = map(self._prepared, batches)
            following = next(prepared, None)
            while following and is_finite:
                program, arguments = following
                mesh.steps_begun += 1
                verdict, logs, written = program.run(written, fixed, arguments)
                # The host works ahead of the devices, unless that would change a variable too soon.
                following = None if self._host_writes else next(prepared, None)
                loss, is_finite, *failures = on_host(verdict).tolist()
                if any(failures):
                    fault = program.faults[np.flatnonzero(failures)[0]]
                    raise tf.errors.InvalidArgumentError(None, None, fault)
                losses.append(loss)
                if self._host_writes and is_finite:
                    following = next(prepared, None)
        state.store([*self._written.values()], written)
        state.pull()
        state.forget(self._host_writes)
        return MeshRun(losses, bool(is_finite), [*map(on_host, logs)])

    def _prepared(self, batch: Sequence[Any]) -> tuple[_Program, list[Any]]:
        mesh, own = self._mesh, self.slots[self.lane.start]
        arrays, is_own = list(batch), not self.needs_whole_batch
        for place in np.flatnonzero(self._has_rows) if is_own else ():
            if len(arrays[place]) == self._rows:
                arrays[place] = arrays[place][own.start : own.stop]
        values = self._of_replicas(arrays) if self._is_per_replica else self._handed_over(arrays)
        shapes = {slot: values.pop(slot) for slot in [*values] if slot in self._division.shapes}
        key = (*(x.shape for x in values.values()), *(x.tobytes() for x in shapes.values()))
        if key not in self._programs:
            self._programs[key] = self._compiled(values, shapes)
        program, placed = self._programs[key], []
        for value, is_split in zip(values.values(), program.is_split, strict=True):
            is_whole = not (is_own or self._is_per_replica)
            part = value[own.start : own.stop] if is_split and is_whole else value
            placed.append(mesh.spread(part) if is_split else mesh.on_all(value))
        return program, placed

    def _handed_over(self, arrays: list[Any]) -> dict[Slot, NDArray[Any]]:
        values = dict(zip(self._arguments, arrays, strict=True))
        found = {slot: np.asarray(values[slot]) for slot in self._direct}
        if self._on_host:
            made = self._on_host(*(tf.convert_to_tensor(x, s.dtype) for s, x in values.items()))
            found |= zip(self._division.handed_over, map(np.asarray, made), strict=True)
        return found

    def _of_replicas(self, arrays: list[Any]) -> dict[Slot, NDArray[Any]]:
        """Stack what each of this worker's replicas gets. They all have the same shapes."""
        own, count, found = self._mesh.own_replicas, self._rows // self._mesh.replicas, []
        for place, number in enumerate(own):
            rows = slice(place * count, (place + 1) * count)
            pairs = zip(arrays, self._has_rows, strict=True)
            cut = [array[rows] if has_rows else array for array, has_rows in pairs]
            found.append(self._handed_over([*cut, np.int32(number)]))
        stacked = (slot for slot in found[0] if slot not in self._division.shapes)
        return found[0] | {slot: np.stack([each[slot] for each in found]) for slot in stacked}

    def _compiled(self, values: dict[Slot, NDArray[Any]], shapes: dict[Slot, Any]) -> _Program:
        mesh, is_per_replica = self._mesh, self._is_per_replica
        if len(self._programs) == _MANY_SHAPES:
            self._notice(
                f"{WARNING}The step has been compiled for {_MANY_SHAPES} shapes, and each further "
                "one takes as long. Pad the batches to a few fixed lengths."
            )
        is_split = [is_per_replica or self._is_split(slot) for slot in values]
        specs = {slot: tf.TensorSpec(each.shape, each.dtype) for slot, each in self._large.items()}
        for (slot, value), has_rows in zip(values.items(), is_split, strict=True):
            shape = (self._rows, *value.shape[1:]) if has_rows else value.shape
            specs[slot] = tf.TensorSpec(shape[is_per_replica:], slot.dtype)
        lowered = lower(
            self._division.device,
            self._written | self._read,
            [*self._written],
            specs,
            self._constants | shapes,
            self._plan.outputs,
            is_per_replica=is_per_replica,
        )
        after = [*map(mesh.state.sharding_of, self._written.values())]
        run = jitted(lowered, mesh, after, self._notice, is_per_replica=is_per_replica)
        return _Program(run, is_split, lowered.faults)

    def _is_split(self, slot: Slot) -> bool:
        """Any tensor that every worker has whole may be split, since XLA keeps the meaning."""
        if slot in self._arguments:
            return self._divides and self._has_rows[self._arguments.index(slot)]
        return self._divides and (slot.shape or ())[:1] == (self._rows,)
