"""How replicas are joined and run. The model lives outside any tf.distribute scope."""

import concurrent.futures
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.reduce.collective import Group, HostGroup
from tfx_convoy.training.step.mirrors import Mirrors

INDEX = tf.TensorSpec([], tf.int64)
FLAG = tf.TensorSpec([], tf.bool)
_FIRST_WORKER_SUM = 1 << 20  # instance keys below it are for the sums inside a step


class ReplicaStep(NamedTuple):
    fetch: Callable[[Any, Any, Any], tuple[Any, Any]]
    """Takes an iterator, the replica's number and the step. Gives a batch, and the wait for it."""
    run: Callable[..., Any]
    """Takes the batch, the replica's number, the step, and the flags to pause and to stop."""
    iterator_spec: Any
    batch_spec: Any


Drive = Callable[[Callable[..., Any], Any, Any, Any], Any]
"""Loops over steps, given a function for the next one, the first, the last and the stop flag."""


class Strategy:
    """For CPUs and GPUs: a thread for each device, and by default TensorFlow's collective ops.

    Every worker must make the same calls in the same order.
    """

    def __init__(
        self,
        placement: Placement,
        rank: int = 0,
        *,
        in_steps: HostGroup | None = None,
        between_steps: HostGroup | None = None,
    ) -> None:
        self.placement = placement
        self.rank = rank
        self.workers = placement.workers
        self.replicas = placement.replicas
        self.own_replicas = placement.replicas_of(rank)
        self.mirrors = Mirrors(self._make_copies)
        self._devices = [f"{placement.device_type}:{n}" for n in range(len(self.own_replicas))]
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self._devices), "convoy_device")
        # The groups' keys are clear of those that tf.distribute hands out.
        self._replica_group = in_steps or Group(1001, self.replicas, placement.device_type == "GPU")
        self._worker_group = between_steps or Group(1002, self.workers)
        self._worker_keys = itertools.count(_FIRST_WORKER_SUM)
        self.restart_keys()
        with tf.device("CPU:0"):
            self._exchanges = tf.Variable(0, dtype=tf.int64, trainable=False)
        # Sums that name it start in the order of their tracing, or NCCL could deadlock.
        self._order = tf.Variable(0.0, trainable=False)
        self.mirrors.add([self._order])

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def count_exchanges(self) -> int:
        """Safe from any thread, and so a sign of progress from inside a long call."""
        return int(self._exchanges.numpy())

    def restart_keys(self) -> None:
        """Call before tracing a replica's gradients: sums pair up by their place in the trace."""
        self.sums_traced = 0

    def sum(self, tensor: Any, key: int | None = None) -> Any:
        """Inside a step, the sum over all replicas, with the same bits on each."""
        tensor = self._counted(tensor)
        if self.replicas == 1:
            return tensor
        if key is None:
            key = self.sums_traced = self.sums_traced + 1
        return self._replica_group.sum(tensor, key, self._order)

    def clocked(self, tensor: Any) -> tuple[Any, Any]:
        """Inside a step, the tensor and the time at which it was there."""
        return graphs.clocked(tensor)

    def sum_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Between steps, the sum over all workers."""
        with tf.device("CPU:0"):
            tensor = self._counted(tf.constant(array))
            if self.workers > 1:
                tensor = self._worker_group.sum(tensor, next(self._worker_keys))
        return np.asarray(tensor)

    def barrier(self) -> None:
        self.sum_array(np.zeros(1, np.int64))

    def from_chief(self, array: NDArray[Any]) -> NDArray[Any]:
        """Summed as integers with zeros, which is exact for any type."""
        words = np.zeros(array.nbytes // 8 + 1, np.int64)
        if self.is_chief:
            words.view(np.uint8)[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        return np.frombuffer(self.sum_array(words), array.dtype, array.size).reshape(array.shape)

    def check_batch(self, batch_spec: Any) -> None:
        """Refuse what the devices cannot take."""

    def trace_steps(self, steps: Sequence[ReplicaStep], drive: Drive) -> Callable[..., Any]:
        """Return `drive` as a function of an iterator for each device and its other arguments."""

        def trace(step: ReplicaStep) -> Any:
            def run(iterator: Any, replica: Any, *rest: Any) -> Any:
                def advance(number: Any, *flags: Any) -> Any:
                    batch, waited = step.fetch(iterator, replica, number)
                    return waited, *step.run(batch, replica, number, *flags)

                return drive(advance, *rest)

            return self._trace(run, step.iterator_spec, *[INDEX] * 3, FLAG)

        distinct = {id(step): step for step in steps}
        traced = {key: trace(step) for key, step in distinct.items()}

        def run_all(iterators: Sequence[Any], *rest: Any) -> Any:
            calls = [
                (traced[id(step)], (iterator, tf.constant(replica, tf.int64), *rest))
                for step, iterator, replica in zip(steps, iterators, self.own_replicas, strict=True)
            ]
            return self._call_each(calls)[0]

        return run_all

    def trace_evaluation(
        self, evaluate: Callable[[Any, Any], Any], rows: int
    ) -> Callable[[Any], NDArray[Any]]:
        """Return a function that evaluates up to `rows` records, and adds up the results.

        `evaluate` takes the records, and what to call in the model's place, if anything.
        """
        traced = self._trace(lambda some: evaluate(some, None), tf.TensorSpec([None], tf.string))

        def run_all(records: Any) -> NDArray[Any]:
            parts = split_evenly(len(records), min(len(records), len(self._devices)))
            calls = [(traced, (tf.constant(records[p.start : p.stop]),)) for p in parts]
            return np.asarray(np.sum(self._call_each(calls), axis=0))

        return run_all

    def fetch_state(self) -> None:
        """Bring the model's own variables up to date. Here the first device trains those."""

    def values_of(self, variable: Any) -> list[NDArray[Any]]:
        """What a variable and each of its copies hold."""
        return [each.numpy() for each in (variable, *self.mirrors.copies_of(variable))]

    def whole(self, variable: Any) -> NDArray[Any]:
        """Every worker must ask, where the variable may be sharded."""
        return np.asarray(variable.numpy())

    def _demand_dense_numbers(self, batch_spec: Any, taker: str) -> None:
        for path, spec in keras.tree.flatten_with_path(batch_spec):
            dense = isinstance(spec, tf.TensorSpec) and spec.dtype != tf.string
            if spec is None or (dense and spec.shape.is_fully_defined()):
                continue
            name = "/".join([("inputs", "labels", "weights")[path[0]], *map(str, path[1:])])
            raise InputError(
                f"{taker} takes dense numbers of a fixed shape, but {name} is {spec}; look up text "
                "and pad sequences in inputs_fn or Transform, which run on the host"
            )

    def _counted(self, tensor: Any) -> Any:
        with tf.control_dependencies([tensor]):
            entered = self._exchanges.assign_add(1, read_value=False)
        with tf.control_dependencies([] if tf.executing_eagerly() else [entered]):
            return tf.identity(tensor)

    def _make_copies(self, variable: Any) -> list[Any]:
        copies = []
        for device in self._devices[1:]:
            with tf.device(device):
                copies.append(tf.Variable(variable.numpy(), dtype=variable.dtype, trainable=False))
        return copies

    def _trace(self, function: Callable[..., Any], *specs: Any) -> Any:
        traced = graphs.trace(function, *specs)
        self.mirrors.add(traced.variables)
        return traced

    def _call_each(self, calls: list[tuple[Any, Any]]) -> list[Any]:
        if len(self._devices) == 1:
            return [function(*arguments) for function, arguments in calls]

        def call(index: int, function: Any, arguments: Any) -> Any:
            with tf.device(self._devices[index]):
                if index == 0:
                    return function(*arguments)
                return self.mirrors.call(function, index - 1, arguments)

        running = [self._threads.submit(call, n, *item) for n, item in enumerate(calls)]
        # After an error the other devices may wait for ever, so they are not waited for.
        for future in concurrent.futures.as_completed(running):
            future.result()
        return [future.result() for future in running]
