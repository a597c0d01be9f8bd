"""The workers' devices as one mesh, and the rows of a batch that each worker must read."""

from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import multihost_utils
from numpy.typing import NDArray

from tfx_convoy.config.options import BATCH_AXIS
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import InputError
from tfx_convoy.training.collectives.reducer import Counting, Reducer


class _Processes(Reducer):
    """Arrays are sent as bytes, since JAX would cut 64-bit numbers in half."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._order: Any = slice(None)
        ranks, processes = self.all_gather(np.array([rank, jax.process_index()])).T
        self._order = np.argsort(ranks)
        self.rank_of = dict(zip(processes.tolist(), ranks.tolist(), strict=True))
        """By JAX's number for a process, which on a TPU follows from the wiring."""

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.size == 1:
            return array[None]
        rows = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
        stacked = np.frombuffer(rows.tobytes(), array.dtype).reshape(-1, *array.shape)
        return np.asarray(stacked[self._order])

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.all_gather(array).sum(0))

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        if self.size == 1 or not array.size:
            return array
        own = np.frombuffer(array.tobytes(), np.uint8)
        sent = multihost_utils.broadcast_one_to_all(own, is_source=self.rank == root)
        return np.array(sent, np.uint8).view(array.dtype).reshape(array.shape)


def _narrowed(numbers: NDArray[Any]) -> NDArray[Any]:
    """JAX would do the same, and wrap large ones around without a word."""
    narrow = numbers.astype(np.int32)
    if (narrow != numbers).any():
        raise InputError(
            f"the data holds the integer {numbers[narrow != numbers][0]}, and JAX has 32 bits for "
            "it; hash or scale that feature in inputs_fn or Transform"
        )
    return narrow


class Mesh:
    """XLA sums within a step. The batch axis comes first, so a worker's rows are consecutive."""

    def __init__(self, placement: Placement, rank: int) -> None:
        self.steps_begun = 0
        self.placement = placement
        self.replicas = placement.replicas
        processes = _Processes(rank, placement.workers)
        self.workers = Counting(processes)
        axes = placement.mesh or {}
        devices = sorted(
            jax.devices(), key=lambda each: (processes.rank_of[each.process_index], each.id)
        )
        self.devices = keras.distribution.DeviceMesh(tuple(axes.values()), list(axes), devices)
        self.replicated = self.sharding()
        per_replica, own = len(devices) // self.replicas, placement.devices_of(rank)
        self.own_replicas = range(own[0] // per_replica, own[-1] // per_replica + 1)

    def sharding(self, *axes: str) -> Any:
        return jax.sharding.NamedSharding(
            self.devices.backend_mesh, jax.sharding.PartitionSpec(*axes)
        )

    def own_rows(self, rows: int) -> range:
        """Of a batch that does not divide, every device takes all."""
        if rows % self.replicas:
            return range(rows)
        share = rows // self.replicas
        return range(self.own_replicas.start * share, self.own_replicas.stop * share)

    def spread(self, batch: Any, rows: int) -> Any:
        """From TensorFlow's tensors of this worker's rows to arrays of the whole batch."""
        sharding = self.replicated if rows % self.replicas else self.sharding(BATCH_AXIS)

        def place(tensor: Any) -> Any:
            own = np.asarray(memoryview(tensor)) if tensor.dtype != tf.bfloat16 else tensor.numpy()
            if own.dtype == np.int64:
                own = _narrowed(own)
            return jax.make_array_from_process_local_data(sharding, own, (rows, *own.shape[1:]))

        return jax.tree.map(place, batch)

    def on_all(self, value: NDArray[Any]) -> Any:
        return jax.make_array_from_callback(value.shape, self.replicated, value.__getitem__)
