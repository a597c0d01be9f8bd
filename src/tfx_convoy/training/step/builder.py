"""The one builder of steps: it partitions a traced step, and emits it for each lane.

A step with one exchange loops over its device's shards. In any other, each shard gets a lane as if
it were a device. That costs copies of the state, but the graph is then the same for every layout.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfx_convoy.config.options import Distribution
from tfx_convoy.errors import listed
from tfx_convoy.run.status import WARNING
from tfx_convoy.training import graphs
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.emitter import Emitter, Fusing, Options, Stages
from tfx_convoy.training.step.partition.partitioner import Scope
from tfx_convoy.training.step.partition.placements import Split
from tfx_convoy.training.step.partition.plan import WHOLE_INPUT
from tfx_convoy.training.step.partition.planning import partition
from tfx_convoy.training.step.tracing import TracedStep

_MOST_NAMED = 4


class Stepped(NamedTuple):
    """The tensors of one step. All but the time are the same on every replica."""

    loss: Any
    is_finite: Any
    logs: list[Any]
    votes: Any
    exchange_seconds: Any


class Step:
    def __init__(
        self,
        traced: TracedStep | Callable[[list[range], int], TracedStep],
        rows: int,
        devices: Devices,
        distribution: Distribution,
        *,
        votes: int = 0,
        jit_compile: bool = False,
        may_fuse: bool = True,
    ) -> None:
        """A function for `traced` gives the trace of a replica with so many of these rows.

        Each replica adds a vector of `votes` numbers to the step's last exchange.
        """
        self.devices, self._has_votes = devices, bool(votes)
        self._distribution, self._jit_compile = distribution, jit_compile
        is_per_replica = not isinstance(traced, TracedStep)
        self.is_split = is_per_replica or rows >= devices.replicas > 1
        self.slots = (
            devices.placement.slots(rows) if self.is_split else [range(rows)] * devices.replicas
        )
        counts = {len(self.slots[replica]) for replica in devices.own_replicas}
        self._traces = {
            count: traced if isinstance(traced, TracedStep) else traced(self.slots, count)
            for count in counts
        }
        self.traced = next(iter(self._traces.values()))
        fusing: Fusing = "where it pays" if distribution.xla and may_fuse else "none"
        wire = distribution.wire_type and tf.as_dtype(distribution.wire_type)

        @functools.cache
        def staged(function: Any) -> Stages:
            scope: Scope = "done" if is_per_replica else "all" if self.is_split else "nothing"
            plan = partition(
                function, self.traced.has_rows, rows, devices.replicas, scope, votes=votes
            )
            given = plan.inputs[len(function.inputs) - len(function.captured_inputs) :]
            captures = zip(given, function.captured_inputs, strict=False)
            pinned = frozenset(slot for slot, tensor in captures if devices.is_pinned(tensor))
            options = Options("all" if jit_compile else fusing, wire or None, pinned)
            return Stages(plan, devices, options)

        self._stages = {count: staged(each.function) for count, each in self._traces.items()}
        stages = self._stages[min(counts)]
        self.plan = stages.plan
        self.needs_whole_batch = not self.is_split or any(self.plan.of_kind(WHOLE_INPUT))
        has_shards = self.is_split and bool(devices.placement.shards)
        self._in_turn = has_shards and not is_per_replica and stages.in_turn() is not None
        self.lanes = devices.lanes(side_by_side=has_shards and not self._in_turn)
        self._is_per_replica = is_per_replica

    def notices(self) -> list[str]:
        found = (
            [text] if (text := graphs.unrepeatable(graphs.op_types(self.traced.function))) else []
        )
        if self._jit_compile and not self._distribution.xla:
            found.append("The model sets jit_compile=True, which --no-xla does not override.")
        if not self.is_split or self._is_per_replica:
            return found
        if names := self.plan.unsplit:
            more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
            found.append(
                f"{WARNING}These ops get the whole batch on each replica, since no rule says how "
                f"to split them: {listed(names[:_MOST_NAMED])}{more}. The model is that of one "
                "worker, but that part gains no time."
            )
        elif not any(
            isinstance(x.placement, Split) for each in self.plan.instructions for x in each.outputs
        ):
            found.append(
                f"{WARNING}The step has no dense tensor with a row for each record, so there is no "
                "work to share out. The model is that of one worker, and comes no sooner."
            )
        return found

    def for_each_lane(self, function: Callable[..., Any]) -> dict[Lane, Callable[..., Any]]:
        """Give `function` its lane as the first argument. Lanes with the same work share one."""
        shared: dict[tuple[int, ...], Callable[..., Any]] = {}
        return {
            lane: shared.setdefault(
                tuple(len(self.slots[n]) for n in lane), functools.partial(function, lane)
            )
            for lane in self.lanes
        }

    def emit(
        self,
        lane: Lane,
        replica: Any,
        batch: Sequence[Any],
        *,
        first_row: int | None = 0,
        votes: Any = None,
        rate_factor: Any = 1.0,
    ) -> Stepped:
        """`replica` is the lane's first. With no `first_row`, the batch has only its rows."""
        count, number = len(self.slots[lane.start]), replica
        # With shards, every layout must give each the same graph, or the last bits could differ.
        if len(self.lanes) == 1 and not self.devices.placement.shards:
            number = lane.start
        for variable in self.traced.function.variables:  # Further lanes need copies of them.
            tf.compat.v1.get_default_graph().watch_variable(variable)
        emitter = Emitter(self.devices, self.slots, lane, number)
        inputs = [*batch, tf.cast(rate_factor, tf.float32), tf.cast(number, tf.int32)]
        inputs += [
            *self._traces[count].function.captured_inputs,
            *([votes] if self._has_votes else ()),
        ]
        outputs = emitter.emit(
            self._stages[count], inputs, first_row=first_row, in_turn=self._in_turn
        )
        votes = outputs.pop() if self._has_votes else None
        seconds = sum(emitter.seconds, tf.zeros([], tf.float64))
        return Stepped(outputs[0], outputs[1], outputs[2:], votes, seconds)
