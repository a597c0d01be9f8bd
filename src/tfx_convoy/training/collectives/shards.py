"""All-reduces over shards inside a graph: first over a worker's own, then over the workers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.placement import Placement
from tfx_convoy.training.collectives import tree
from tfx_convoy.training.collectives.reducer import Reducer, in_graph


class ShardSums:
    """Each of a worker's lanes adds its shards, and then all ask for the total.

    All ops run on one thread, so a lane waits for the others in a queue, which takes none.
    """

    def __init__(self, placement: Placement, workers: Reducer) -> None:
        self._workers = workers
        self._root = root = range(placement.replicas)
        owned = [tree.whole_nodes(placement.replicas_of(n), root) for n in range(workers.size)]
        self._nodes, self._counts = owned[workers.rank], [len(nodes) for nodes in owned]
        self._add_rows = tree.adding([node for nodes in owned for node in nodes], root)
        self.python_functions: list[Callable[..., Any]] = [self._add, self._take, self._add_all]
        self._sums = tree.PartialSums(root)
        self._arrived = self._turn = 0
        self._totals: dict[int, NDArray[Any]] = {}
        with tf.device("CPU:0"):
            # Used in turn, or a quick lane could take a slow one's ticket for its next sum.
            self._gates = [tf.queue.FIFOQueue(len(root), [tf.int32], [[]]) for _ in range(2)]

    def add(self, vector: Any, shards: Any) -> Any:
        """`shards` is the first and the end of those that it stands for. Return the op."""
        return tf.numpy_function(self._add, [vector, shards], [])

    def total(self, like: tf.TensorSpec, key: int, lanes: int) -> Any:
        def exchange() -> Any:
            nodes = tf.numpy_function(self._take, [], [like.dtype] * len(self._nodes))
            shaped = [tf.ensure_shape(node, like.shape) for node in tf.nest.flatten(nodes)]
            return self.over_workers(shaped, key)

        if lanes == 1:
            return exchange()
        is_last, turn = tf.numpy_function(self._arrive, [lanes], [tf.bool, tf.int32])
        is_last, turn = tf.ensure_shape(is_last, []), tf.ensure_shape(turn, [])

        def open_gate() -> Any:
            with tf.control_dependencies([tf.numpy_function(self._keep, [turn, exchange()], [])]):
                return tf.zeros(lanes, tf.int32)

        tickets = tf.cond(is_last, open_gate, lambda: tf.zeros(0, tf.int32))
        with tf.device("CPU:0"):
            gate = tf.queue.QueueBase.from_list(turn, self._gates)
            with tf.control_dependencies([gate.enqueue_many(tickets)]):
                passed = turn + gate.dequeue()
        total = tf.numpy_function(lambda turn: self._totals[int(turn)], [passed], like.dtype)
        return tf.ensure_shape(total, like.shape)

    def over_workers(self, nodes: list[Any], key: int) -> Any:
        """The total, from the sums of this worker's nodes."""
        with tf.device("CPU:0"):
            if len(self._counts) == 1:
                return nodes[0]
            if self._counts == [1, 1]:  # two numbers have only one sum
                return self._workers.all_reduce_in_graph(nodes[0], key, None)
            return in_graph(self._add_all, tf.stack(nodes), nodes[0].shape)

    def _add_all(self, nodes: NDArray[Any]) -> NDArray[Any]:
        return self._workers.add(nodes, self._counts, self._add_rows)

    def _add(self, vector: NDArray[Any], shards: NDArray[Any]) -> None:
        first, *rest = tree.whole_nodes(range(*shards), self._root)
        self._sums.add(first, vector)
        for node in rest:
            self._sums.add(node, np.zeros_like(vector))

    def _take(self) -> list[NDArray[Any]]:
        return self._sums.take(self._nodes)

    def _arrive(self, lanes: int) -> tuple[bool, np.int32]:
        turn, self._arrived = self._turn, (self._arrived + 1) % int(lanes)
        if not self._arrived:
            self._turn ^= 1
        return not self._arrived, np.int32(turn)

    def _keep(self, turn: int, total: NDArray[Any]) -> None:
        self._totals[int(turn)] = total
