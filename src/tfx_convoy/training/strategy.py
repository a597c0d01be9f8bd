"""How replicas are joined. The model lives outside any strategy's scope, as plain variables."""

import abc
import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.core.events import Assignment


class Strategy(abc.ABC):
    """Every replica must make the same calls in the same order."""

    def __init__(self, rank: int, replicas: int) -> None:
        self.rank = rank
        self.replicas = replicas
        with tf.device("CPU:0"):
            self._exchanges = tf.Variable(0, dtype=tf.int64, trainable=False)

    @abc.abstractmethod
    def _all_reduce(self, tensor: Any) -> Any: ...

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def count_exchanges(self) -> int:
        """Safe from any thread, and so a sign of progress from inside a long call."""
        return int(self._exchanges.numpy())

    def sum(self, tensor: Any) -> Any:
        """The sum over all replicas, with the same bits on each."""
        with tf.control_dependencies([tensor]):
            entered = self._exchanges.assign_add(1, read_value=False)
        with tf.control_dependencies([] if tf.executing_eagerly() else [entered]):
            return self._all_reduce(tf.identity(tensor))

    def sum_array(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.sum(tf.constant(array)))

    def barrier(self) -> None:
        self.sum_array(np.zeros(1, np.int64))

    def from_chief(self, array: NDArray[Any]) -> NDArray[Any]:
        """Summed as integers with zeros, which is exact for any type."""
        words = np.zeros(array.nbytes // 8 + 1, np.int64)
        if self.is_chief:
            words.view(np.uint8)[: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        return np.frombuffer(self.sum_array(words), array.dtype, array.size).reshape(array.shape)


class Single(Strategy):
    def __init__(self) -> None:
        super().__init__(rank=0, replicas=1)

    def _all_reduce(self, tensor: Any) -> Any:
        return tensor


class MultiWorker(Strategy):
    def __init__(self, rank: int, addresses: list[str]) -> None:
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
        )
        if rank:
            _wait_until_listening(addresses[0])
        # A ring sums in an order that only the ranks decide, so every run gives the same bits.
        ring = tf.distribute.experimental.CommunicationOptions(
            implementation=tf.distribute.experimental.CommunicationImplementation.RING
        )
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=ring)
        super().__init__(rank, len(addresses))

    def _all_reduce(self, tensor: Any) -> Any:
        return self._strategy.reduce(tf.distribute.ReduceOp.SUM, tensor, axis=None)


def _wait_until_listening(address: str) -> None:
    """TensorFlow would wait too, but it backs off for a second after the first refusal."""
    host, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.01)


def join(assignment: Assignment, notice: Callable[[str], None]) -> Strategy:
    """Must run before any TensorFlow op. Returns once every peer has arrived."""
    # With more, the order in which TensorFlow adds up a gradient's parts can depend on timing.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if assignment.job.distribution.chosen_strategy == "single":
        return Single()
    if tf.config.list_physical_devices("GPU"):  # which local workers would all claim
        notice("Several workers train on the CPU only; one worker would use a GPU.")
        tf.config.set_visible_devices([], "GPU")
    return MultiWorker(assignment.rank, assignment.addresses)
