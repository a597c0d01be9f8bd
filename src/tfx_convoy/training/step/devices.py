"""Runs a traced step on each of a worker's devices. The model is in no tf.distribute scope.

Inside a scope, Keras would clip before the all-reduce, deadlock on a one-sided overflow, and
exchange gradients a second time. Each device has a thread and an input pipeline of its own.
"""

import concurrent.futures
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tfx_convoy.config.placement import Placement
from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.queued import QueuedReductions
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.collectives.shards import ShardSums
from tfx_convoy.training.diagnostics.profiler import Tracer
from tfx_convoy.training.step.mirrors import Mirrors

if TYPE_CHECKING:
    from tfx_convoy.training.step.xla.mesh import Mesh

INDEX = tf.TensorSpec([], tf.int64)
FLAG = tf.TensorSpec([], tf.bool)
_LANE = tf.TensorSpec([2], tf.int64)
_TRACER = tf.profiler.experimental.start, tf.profiler.experimental.stop

Lane = range
"""Replicas that run one after another, on a thread and a set of variables of their own."""


class Devices:
    """The `reducer` joins the devices of all workers, or with shards or a mesh the workers."""

    def __init__(
        self, placement: Placement, rank: int, reducer: Reducer, mesh: "Mesh | None" = None
    ) -> None:
        self.placement, self.mesh = placement, mesh
        self.replicas = placement.replicas
        self.own_replicas = placement.replicas_of(rank)
        self._mirrors = Mirrors()
        self._by_device = placement.replicas_by_device(rank)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self.own_replicas), "convoy_lane")
        self.reducer = reducer
        self.queued = QueuedReductions(reducer)
        self.is_plain_host = placement.device_type == "CPU" and not (placement.shards or mesh)
        """Whether each of several workers is one replica, whose sums are Python's."""
        self.is_plain_host &= self.replicas == placement.workers > 1
        self._shard_sums = ShardSums(placement, reducer) if placement.shards else None
        self._lane_count = len(self.own_replicas)  # of the function that is being traced
        self.restart_keys()
        with tf.device("CPU:0"):
            self._exchanges = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._lane = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        # Sums that name it start in the order of their tracing, or NCCL could deadlock.
        self._order = tf.Variable(0.0, trainable=False)

    @property
    def handles(self) -> list[Any]:
        """List those of the variables that its all-reduces put into a graph."""
        return [variable.handle for variable in (self._exchanges, self._lane, self._order)]

    @property
    def python_functions(self) -> list[Callable[..., Any]]:
        """List those that its all-reduces put into the graph of a lone lane."""
        of_shards = self._shard_sums.python_functions if self._shard_sums else []
        return [
            self.reducer.all_reduce,
            self.reducer.all_gather_rows,
            *self.queued.python_functions,
            *of_shards,
        ]

    def lanes(self, *, side_by_side: bool) -> list[Lane]:
        """Each device has one, or each replica if they must wait for each other."""
        return [range(n, n + 1) for n in self.own_replicas] if side_by_side else self._by_device

    def count_exchanges(self) -> int:
        """Any thread may ask, so this is a sign of progress from inside a long call."""
        return int(self._exchanges.numpy()) + (self.mesh.steps_begun if self.mesh else 0)

    @property
    def has_copies(self) -> bool:
        """Tell whether a step runs on other variables than the model's own."""
        return bool(self.mesh or self._mirrors)

    @property
    def tracer(self) -> Tracer:
        return self.mesh.tracer if self.mesh else _TRACER

    def refresh(self, unchanged: Collection[int] = ()) -> None:
        """Call it after any change that no step has made. `unchanged` has variables' `key_of`."""
        self._mirrors.refresh(unchanged)
        if self.mesh:
            self.mesh.state.refresh(unchanged)

    def of_the_hosts(self) -> "Devices":
        """Return the hosts' CPUs, with a shard for each of the mesh's replicas."""
        placement = Placement(workers=self.placement.workers, shards=self.replicas)
        return Devices(placement, self.reducer.rank, self.reducer)

    def gather(self) -> None:
        """Every worker must call it before any reads a variable that may be sharded."""
        if self.mesh:
            self.mesh.state.gather()

    def is_pinned(self, handle: Any) -> bool:
        """A user may keep a large table on the host, and TensorFlow keeps int32 variables there."""
        return bool(handle.dtype == tf.resource and handle.device != self._order.device)

    def restart_keys(self) -> None:
        """Call before tracing a step, since all-reduces pair up by their places in the trace."""
        self._keys = itertools.count(1)

    def all_reduce(self, tensor: Any) -> Any:
        """Inside a step, add up a tensor over all lanes, with the same bits on each.

        A lane of several shards may give only what adds up exactly. For the rest it has `add`.
        """
        tensor = self.counted(tensor)
        if self.replicas == 1:
            return tensor
        key = next(self._keys)
        if not self._shard_sums:
            return self.reducer.all_reduce_in_graph(tensor, key, self._order)
        vector = tf.reshape(tensor, [-1])
        if len(self.own_replicas) == 1:
            total = self._shard_sums.over_workers([vector], key)
        else:
            with tf.control_dependencies([self._shard_sums.add(vector, self._lane.read_value())]):
                total = self._total(tf.TensorSpec(vector.shape, vector.dtype), key)
        self._hold_next_sum(total)
        return tf.ensure_shape(tf.reshape(total, tf.shape(tensor)), tensor.shape)

    def add(self, vector: Any, shard: Any) -> Any:
        """Give one shard's part of the next `total`, and return the op."""
        assert self._shard_sums
        return self._shard_sums.add(vector, tf.stack([shard, shard + 1]))

    def total(self, like: tf.TensorSpec) -> Any:
        with tf.control_dependencies([self.counted(tf.zeros([]))]):
            total = self._total(like, next(self._keys))
        self._hold_next_sum(total)
        return total

    def trace_each(
        self, functions: Mapping[Lane, Callable[..., Any]], *specs: Any
    ) -> Callable[..., Any]:
        """Return a function that runs one in each lane, and gives the first's result."""
        return self.running_each(self.traces(functions, *specs))

    def traces(
        self, functions: Mapping[Lane, Callable[..., Any]], *specs: Any, own: Any = None
    ) -> dict[Lane, Any]:
        """Each takes its lane's first replica, then its `own` argument if any, then the same."""
        traced: dict[Any, Any] = {}
        self._lane_count = len(functions)
        try:
            for lane, function in functions.items():
                if function not in traced:
                    first = [own[lane]] if own else []
                    traced[function] = graphs.trace(self._in_lane(function), _LANE, *first, *specs)
                self._mirror(traced[function], lane)
        finally:
            self._lane_count = len(self.own_replicas)
        return {lane: traced[function] for lane, function in functions.items()}

    def running_each(self, traces: Mapping[Lane, Any]) -> Callable[..., Any]:
        ends = {lane: tf.constant([lane.start, lane.stop], tf.int64) for lane in traces}

        def run_all(*arguments: Any, own: Any = None) -> Any:
            given = {n: (ends[n], *([own[n]] if own else []), *arguments) for n in traces}
            return self._call_each({n: (each, given[n]) for n, each in traces.items()})[0]

        return run_all

    def _total(self, like: tf.TensorSpec, key: int) -> Any:
        assert self._shard_sums
        return self._shard_sums.total(like, key, self._lane_count)

    def _hold_next_sum(self, total: Any) -> None:
        """It begins by reading this variable, and so only after the total is there."""
        with tf.control_dependencies([total]):
            self._lane.assign_add([0, 0], read_value=False)

    def counted(self, tensor: Any) -> Any:
        """Return the same tensor, once the watchdog can see that an exchange has begun."""
        with tf.control_dependencies([tensor]):
            entered = self._exchanges.assign_add(1, read_value=False)
        with tf.control_dependencies([entered]):
            return tf.identity(tensor)

    def _in_lane(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(ends: Any, *arguments: Any) -> Any:
            if self._shard_sums:
                self._lane.assign(ends, read_value=False)
            return function(ends[0], *arguments)

        return run

    def _device_of(self, lane: Lane) -> str:
        number = next(n for n, own in enumerate(self._by_device) if lane.start in own)
        kind = self.placement.device_type
        return "CPU:0" if self._shard_sums and kind == "CPU" else f"{kind}:{number}"

    def _mirror(self, traced: Any, lane: Lane) -> None:
        if lane.start != self.own_replicas.start:
            for variable in (*traced.variables, self._order):
                device = (
                    variable.device if self.is_pinned(variable.handle) else self._device_of(lane)
                )
                self._mirrors.add(variable, lane.start, device)

    def _call_each(self, calls: dict[Lane, tuple[Any, Any]]) -> list[Any]:
        if len(self._by_device) == len(calls) == 1:
            return [function(*arguments) for function, arguments in calls.values()]

        def call(lane: Lane, function: Any, arguments: Any) -> Any:
            with tf.device(self._device_of(lane)):
                if lane.start == self.own_replicas.start:
                    return function(*arguments)
                return self._mirrors.call(function, lane.start, arguments)

        running = [self._threads.submit(call, lane, *item) for lane, item in calls.items()]
        # After an error the other lanes may wait for ever, so they are not waited for.
        for future in concurrent.futures.as_completed(running):
            future.result()
        return [future.result() for future in running]
