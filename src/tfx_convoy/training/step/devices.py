"""Runs a traced step on each of a worker's devices. The model is in no tf.distribute scope."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly
from tfx_convoy.config.placement import Placement
from tfx_convoy.training import graphs
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.mirrors import Mirrors

INDEX = tf.TensorSpec([], tf.int64)
FLAG = tf.TensorSpec([], tf.bool)


class ReplicaStep(NamedTuple):
    fetch: Callable[[Any, Any, Any], tuple[Any, Any]]
    """Takes an iterator, the replica's number and the step. Gives a batch, and the wait for it."""
    run: Callable[..., Any]
    """Takes the batch, the replica's number, the step, and the flags to pause and to stop."""
    iterator_spec: Any
    batch_spec: Any


Drive = Callable[[Callable[..., Any], Any, Any, Any], Any]
"""Loops over steps, given a function for the next one, the first, the last and the stop flag."""


class Devices:
    """CPUs or GPUs, with a thread for each. `reducer` joins all the devices of all workers."""

    def __init__(self, placement: Placement, rank: int, reducer: Reducer) -> None:
        self.placement = placement
        self.replicas = placement.replicas
        self.own_replicas = placement.replicas_of(rank)
        self.mirrors = Mirrors(self._make_copies)
        self._devices = [f"{placement.device_type}:{n}" for n in range(len(self.own_replicas))]
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self._devices), "convoy_device")
        self._reducer = reducer
        self.restart_keys()
        with tf.device("CPU:0"):
            self._exchanges = tf.Variable(0, dtype=tf.int64, trainable=False)
        # Sums that name it start in the order of their tracing, or NCCL could deadlock.
        self._order = tf.Variable(0.0, trainable=False)
        self.mirrors.add([self._order])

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
        return self._reducer.sum_in_graph(tensor, key, self._order)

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

    def trace_evaluation(self, evaluate: Callable[[Any], Any]) -> Callable[[Any], NDArray[Any]]:
        """Return a function that shares records out among the devices, and adds up the results."""
        traced = self._trace(evaluate, tf.TensorSpec([None], tf.string))

        def run_all(records: Any) -> NDArray[Any]:
            parts = split_evenly(len(records), min(len(records), len(self._devices)))
            calls = [(traced, (tf.constant(records[p.start : p.stop]),)) for p in parts]
            return np.asarray(np.sum(self._call_each(calls), axis=0))

        return run_all

    def trace_each(
        self, functions: Sequence[Callable[..., Any]], *specs: Any
    ) -> Callable[..., Any]:
        """Return a function that runs one on each device, and gives the first's result.

        Each takes its replica's number, and then the same arguments.
        """
        traced = {each: self._trace(each, INDEX, *specs) for each in dict.fromkeys(functions)}

        def run_all(*arguments: Any) -> Any:
            pairs = zip(functions, self.own_replicas, strict=True)
            calls = [(traced[each], (tf.constant(n, tf.int64), *arguments)) for each, n in pairs]
            return self._call_each(calls)[0]

        return run_all

    def values_of(self, variable: Any) -> list[NDArray[Any]]:
        """What a variable and each of its copies hold."""
        return [each.numpy() for each in (variable, *self.mirrors.copies_of(variable))]

    def _counted(self, tensor: Any) -> Any:
        with tf.control_dependencies([tensor]):
            entered = self._exchanges.assign_add(1, read_value=False)
        with tf.control_dependencies([entered]):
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
