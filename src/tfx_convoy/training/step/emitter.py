"""Writes a plan into the graph that is being traced, with its exchanges."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from tfx_convoy.training import graphs
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.partition.buffers import Buffer, size_of
from tfx_convoy.training.step.partition.placements import LocalShape, Replica, Shape, Split
from tfx_convoy.training.step.partition.plan import (
    BARRIER,
    COLLECTIVES,
    REDUCE_SCATTER,
    WHOLE_INPUT,
    Instruction,
    Plan,
    Slot,
)
from tfx_convoy.training.step.partition.planning import partition
from tfx_convoy.training.step.partition.schedule import needs_of, schedule

BUCKET_NUMBERS = 1 << 17
"""The least in a bucket. Sending them takes longer than the Python around it, even at 10 Gbit/s."""
# With less work than this, a call into XLA costs more than it saves, and slows each restart.
_MANY_OPS, _OPS_OF_AN_UPDATE = 250, 20
_MANY_WEIGHTS, _MANY_NUMBERS = 10, 50_000

Fusing = Literal["none", "where it pays", "all"]


@dataclass(frozen=True)
class Options:
    fusing: Fusing = "none"
    """What XLA compiles. It follows from the graph and never from timing, so the bits repeat."""
    wire: tf.DType | None = None
    """The type to which gradients are compressed."""
    pinned: frozenset[Slot] = frozenset()
    """These variables are on another device than the step, so XLA cannot touch them."""


class Stages:
    """A plan in its order of running: for each stage, the instructions and then the buffers."""

    def __init__(self, plan: Plan, devices: Devices, options: Options) -> None:
        self.plan, self.options = plan, options
        self.instructions: list[list[Instruction]] = []
        self.buffers: list[list[Buffer]] = []
        self.queued: dict[Instruction, Buffer] = {}
        """By its packing, each buffer that leaves as soon as it is full."""
        self.scattered: set[Buffer] = set()
        stages, arrived = schedule(plan), list[Instruction]()
        is_nested = any(each.exchanges for each in plan.instructions)
        self.overlaps = devices.is_plain_host and devices.reducer.is_remote and not is_nested
        self.overlaps &= options.fusing != "all"
        for stage in stages:
            is_last = len(stages) > 1 and stage is stages[-2]
            barriers = [each for each in stage.collectives if each.kind == BARRIER]
            sent = [each for each in stage.collectives if each.kind != BARRIER]
            buffers = self._buffers(sent, in_buckets=is_last and self.overlaps)
            own = [*arrived, *stage.instructions]
            for buffer in buffers:
                places = [n + 1 for n, x in enumerate(own) if {*x.outputs} & {*buffer.pack.inputs}]
                places += [n + 1 for n, each in enumerate(own) if each in self.queued]
                own.insert(
                    max(places, default=0) if buffer.pack in self.queued else len(own), buffer.pack
                )
            self.instructions.append(own)
            self.buffers.append(buffers)
            arrived = [*(buffer.unpack for buffer in buffers), *barriers]
        gradients = [
            x.outputs[0] for x in plan.of_kind(*COLLECTIVES) if x.is_gradient or x.kind == BARRIER
        ]
        self.has_large_update = (
            bool(gradients)
            and (
                len(gradients) >= _MANY_WEIGHTS
                or sum(map(size_of, gradients)) >= _MANY_NUMBERS
                or devices.placement.device_type != "CPU"
            )
        ) or bool(self.scattered)

    def _buffers(self, due: list[Instruction], *, in_buckets: bool) -> list[Buffer]:
        buffers: list[Buffer] = []
        filling, rest, wire = list[Instruction](), list[Instruction](), self.options.wire
        for each in due:
            slot = each.inputs[0]
            if each.kind == REDUCE_SCATTER:
                buffers.append(Buffer([each]))
                self.scattered.add(buffers[-1])
            elif (
                each.is_gradient
                and slot.is_static
                and slot.dtype == tf.float32
                and (wire or in_buckets)
            ):
                filling.append(each)
                if in_buckets and sum(size_of(x.inputs[0]) for x in filling) >= BUCKET_NUMBERS:
                    buffers.append(Buffer(filling, wire))
                    filling = []
            else:
                rest.append(each)
        self.queued |= {buffer.pack: buffer for buffer in buffers}
        if wire and filling:
            buffers.append(Buffer(filling, wire))
            filling = []
        return [*buffers, Buffer(filling + rest)] if filling or rest else buffers

    def in_turn(self) -> tuple[list[Instruction], list[Instruction]] | None:
        """If shards can run one after another, part the first stage into shared work and theirs."""
        if [*map(len, self.buffers)] != [1, 0]:
            return None
        first, later = self.instructions
        own: dict[Instruction, None] = {}
        for each, needs in needs_of(first, self.plan.inputs).items():
            if each.is_local or any(earlier in own for earlier in needs):
                own[each] = None
        made = {slot for each in own for slot in each.outputs}
        needed = {*self.plan.outputs, *(slot for each in later for slot in each.inputs)}
        if (
            made & needed
            or any(x.exchanges for x in (*first, *later))
            or any(x.has_effect for x in own)
        ):
            return None
        return [each for each in first if each not in own], list(own)


class Emitter:
    """It serves one lane, and one call of `emit`."""

    def __init__(self, devices: Devices, slots: list[range], lane: Lane, replica: Any) -> None:
        """`slots` are each replica's rows. `replica` is the lane's first, perhaps as a tensor."""
        self.seconds: list[Any] = []
        """The time of each exchange, but for those inside a loop or a branch."""
        self._devices, self._slots, self._lane = devices, slots, lane
        self._first_replica = replica
        self._graph = tf.compat.v1.get_default_graph()
        self._last_exchange: list[Any] = []
        self._token: Any = None
        devices.restart_keys()

    def emit(
        self, stages: Stages, inputs: Sequence[Any], *, first_row: int | None, in_turn: bool
    ) -> list[Any]:
        """The inputs begin at `first_row` of the batch, or for None at the lane's own."""
        first = self._replica(self._first_replica, len(self._slots[self._lane.start]))
        first = dataclasses.replace(
            first, first_given_row=first.first_row if first_row is None else first_row
        )
        return self._run_stages(stages, first, inputs, in_turn=in_turn)

    def _replica(self, number: Any, rows: int, first_given_row: Any = 0) -> Replica:
        starts = [each.start for each in self._slots]
        if not isinstance(number, int):
            number = tf.cast(number, tf.int32)
        first = starts[number] if isinstance(number, int) else tf.gather(starts, number)
        return Replica(number, len(starts), first, rows, self._slots[-1].stop, first_given_row)

    def _run_stages(
        self, stages: Stages, replica: Replica, inputs: Sequence[Any], *, in_turn: bool = False
    ) -> list[Any]:
        tensors = Tensors()
        for slot, tensor in zip(stages.plan.inputs, inputs, strict=True):
            if tensor is not None and slot.constant is None:
                tensors[slot] = tensor
                if tf.compat.v1.get_default_graph() is not self._graph:
                    _tell_shape(tensor, slot, replica)
        for instructions, buffers in zip(stages.instructions, stages.buffers, strict=True):
            if in_turn and buffers:
                self._run_shards(stages, replica, tensors)
                continue
            self._run(stages, instructions, replica, tensors)
            if buffers:
                self._exchange(stages, buffers, tensors)
        return [tensors[slot] for slot in stages.plan.outputs]

    def _run_shards(self, stages: Stages, first: Replica, tensors: "Tensors") -> None:
        """Only one shard's activations are in memory at a time."""
        (shared, own), ((buffer,), _) = stages.in_turn() or ([], []), stages.buffers
        self._run(stages, shared, first, tensors)
        shard = tf.cast(first.number, tf.int64)
        for rows, alike in itertools.groupby(self._slots[self._lane.start : self._lane.stop], len):

            def add(shard: Any, rows: int = rows) -> Any:
                local = Tensors(tensors)
                self._run(stages, own, self._replica(shard, rows, first.first_given_row), local)
                with tf.control_dependencies([self._devices.add(local[buffer.sent], shard)]):
                    return [shard + 1]

            end = shard + len(list(alike))
            (shard,) = tf.while_loop(
                lambda n, end=end: n < end, add, [shard], parallel_iterations=1
            )
        shard, before = graphs.clocked(shard)
        with tf.control_dependencies([shard]):
            total = self._devices.total(tf.TensorSpec(buffer.sent.shape, buffer.sent.dtype))
        tensors[buffer.received], after = graphs.clocked(total)
        self.seconds.append(after - before)

    def _exchange(self, stages: Stages, buffers: list[Buffer], tensors: "Tensors") -> None:
        devices, queued = self._devices, [each for each in buffers if each.pack in stages.queued]
        given = [*(tensors[each.sent] for each in buffers[len(queued) :]), self._token]
        with tf.control_dependencies(self._last_exchange):
            (*vectors, token), before = graphs.clocked(given)
        token, self._token = devices.counted(token) if queued else None, None
        sums = [
            devices.queued.finish(token, tf.TensorSpec(each.received.shape, each.received.dtype))
            for each in queued
        ]
        for vector in vectors:
            with tf.control_dependencies(sums[-1:]):
                sums.append(devices.all_reduce(vector))
        sums, after = graphs.clocked(sums[::-1])
        tensors.update(zip((each.received for each in buffers), sums[::-1], strict=True))
        if tf.compat.v1.get_default_graph() is self._graph:
            self.seconds.append(after - before)
        self._last_exchange = [after]

    def _run(
        self, stages: Stages, some: list[Instruction], replica: Replica, tensors: "Tensors"
    ) -> None:
        for group, is_fused in _grouped(stages, some):
            if is_fused:
                self._run_fused(stages, group, replica, tensors)
                continue
            for each in group:
                # Nothing else needs a weight's gradient, so TensorFlow might leave it for last.
                holds = [self._token] if self._token is not None and each.is_local else []
                with tf.control_dependencies(
                    [*holds, *(self._last_exchange if each.exchanges else ())]
                ):
                    self._run_one(each, replica, tensors)
                if each.exchanges:
                    self._last_exchange = [tensors[slot] for slot in each.outputs[:1]]
                if buffer := stages.queued.get(each):
                    with tf.control_dependencies(self._last_exchange):
                        after = tf.identity(True) if self._token is None else self._token
                    scatters = buffer in stages.scattered
                    self._token = self._devices.queued.start(
                        tensors[buffer.sent], after, scatters=scatters
                    )

    def _run_fused(
        self, stages: Stages, group: list[Instruction], replica: Replica, tensors: "Tensors"
    ) -> None:
        inside = set(group)
        others = (each for some in stages.instructions for each in some if each not in inside)
        needed = {*stages.plan.outputs, *(slot for each in others for slot in each.inputs)}
        needed |= {each.sent for buffers in stages.buffers for each in buffers}
        losses = [each for each in group if each.kind == "SparseSoftmaxCrossEntropyWithLogits"]
        needed |= {each.inputs[1] for each in losses}
        outputs = [slot for each in group for slot in each.outputs if slot in needed]

        def fused() -> list[Any]:
            local = Tensors(tensors)
            for each in group:
                self._run_one(each, replica, local)
            return [local[slot] for slot in outputs]

        results = tf.function(fused, jit_compile=True, autograph=False)()
        tensors.update(zip(outputs, results, strict=True))
        for each in losses:
            _check_labels(tensors[each.inputs[1]], each.inputs[0].shape)

    def _run_one(self, instruction: Instruction, replica: Replica, tensors: "Tensors") -> None:
        def run_plan(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
            outer, self._last_exchange, self._token = (self._last_exchange, self._token), [], None
            results = self._run_stages(Stages(plan, self._devices, Options()), replica, inputs)
            self._last_exchange, self._token = outer
            return results

        given = [tensors[slot] for slot in instruction.inputs]
        made = instruction.run(dataclasses.replace(replica, run_plan=run_plan), *given)
        for slot, tensor in zip(instruction.outputs, tf.nest.flatten(made), strict=False):
            tensors[slot] = _tell_shape(tensor, slot, replica)


def on_own_rows(
    function: Any, has_rows: Sequence[bool], slots: list[range], devices: Devices
) -> tuple[Callable[[Lane, Sequence[Any]], list[Any]] | None, str | None]:
    """Return a way to emit a function of a batch for one lane's rows, or what prevents that."""
    rows = slots[-1].stop
    if not all(each.shape.rank and each.shape[0] == rows for each in function.outputs):
        return None, "it returns a tensor that is not known to have a row for each record"
    plan = partition(function, has_rows, rows, len(slots), "all", result=Split(0))
    if plan.exchanges or any(plan.of_kind(WHOLE_INPUT)):
        return None, f"{f'its op {plan.unsplit[0]}' if plan.unsplit else 'it'} takes all rows"
    stages = Stages(plan, devices, Options())

    def emit(lane: Lane, arguments: Sequence[Any]) -> list[Any]:
        emitter, inputs = Emitter(devices, slots, lane, lane.start), function.captured_inputs
        return emitter.emit(stages, [*arguments, *inputs], first_row=None, in_turn=False)

    return emit, None


class Tensors(dict[Slot, Any]):
    def __missing__(self, slot: Slot) -> Any:
        """Each use of a constant gets its own, since XLA must see it inside what it compiles."""
        return tf.constant(slot.constant, slot.dtype)


def _tell_shape(tensor: Any, slot: Slot, replica: Replica) -> Any:
    if slot.shape is not None and not tensor.shape.is_fully_defined() and slot.dtype != tf.resource:
        shape, split = list(slot.shape), slot.placement
        if isinstance(split, Split) and slot.dtype != tf.variant and (length := shape[split.axis]):
            shape[split.axis] = length // replica.batch_size * replica.rows
        if not isinstance(split, LocalShape):
            tensor.set_shape(shape)
    return tensor


def _check_labels(labels: Any, logits: Shape | None) -> None:
    """XLA would turn a label that is out of range into a NaN, where the plain op names it."""
    if classes := logits and logits[-1]:
        least, most = tf.reduce_min(labels), tf.reduce_max(labels)
        message = f"The model has {classes} classes, but got labels from and to"
        tf.raw_ops.Assert(condition=(least >= 0) & (most < classes), data=[message, least, most])


def _may_compile(instruction: Instruction) -> bool:
    """Even under `jit_compile`, XLA cannot take lists that were not traced for it."""
    has_lists = any(x.dtype == tf.variant for x in (*instruction.inputs, *instruction.outputs))
    is_foreign = "PyFunc" in instruction.kind or instruction.kind == "DisableCopyOnRead"
    return not (has_lists or is_foreign or instruction.exchanges)


def _grouped(stages: Stages, some: list[Instruction]) -> list[tuple[list[Instruction], bool]]:
    """Part a stage into groups that run in turn, and tell of each whether XLA compiles it."""
    fusing, is_update = stages.options.fusing, some is stages.instructions[-1]
    least = _OPS_OF_AN_UPDATE if is_update and stages.has_large_update else _MANY_OPS
    least = 1 if fusing == "all" else least
    has_buckets = stages.overlaps and any(each in stages.queued for each in some)
    if fusing == "none" or len(some) < least or has_buckets:
        return [(some, False)]
    phases: dict[Instruction, int] = {}
    groups: dict[int, list[Instruction]] = collections.defaultdict(list)
    for each, needs in needs_of(some, stages.plan.inputs).items():
        may_fuse = each.may_fuse or (fusing == "all" and _may_compile(each))
        may_fuse &= each not in stages.queued and stages.options.pinned.isdisjoint(each.inputs)
        phase = max((phases[earlier] for earlier in needs), default=0)
        phases[each] = phase + (phase % 2 != may_fuse)
        groups[phases[each]].append(each)
    ordered = [(group, bool(n % 2) and len(group) >= least) for n, group in sorted(groups.items())]
    return ordered if any(is_fused for _, is_fused in ordered) else [(some, False)]
