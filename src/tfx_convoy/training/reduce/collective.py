"""TensorFlow's collective op: over gRPC between workers, and over NCCL between GPUs."""

import zlib
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.placement import Placement
from tfx_convoy.training.reduce.reducer import Reducer

_REPLICAS, _WORKERS = 1001, 1002  # clear of the group keys that tf.distribute hands out
_BETWEEN_STEPS = -1


class Collective(Reducer):
    def __init__(self, group: int, rank: int, size: int, *, on_gpus: bool = False) -> None:
        self.rank, self.size = rank, size
        self._group = group
        self._on_gpus = on_gpus

    @classmethod
    def of_workers(cls, placement: Placement, rank: int) -> Self:
        return cls(_WORKERS, rank, placement.workers)

    @classmethod
    def of_replicas(cls, placement: Placement, rank: int) -> Self:
        """For use in graphs. One object serves all the devices of a worker."""
        first, on_gpus = placement.replicas_of(rank)[0], placement.device_type == "GPU"
        return cls(_REPLICAS, first, placement.replicas, on_gpus=on_gpus)

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.size == 1:
            return array
        with tf.device("CPU:0"):
            return np.asarray(self.sum_in_graph(tf.constant(array), _BETWEEN_STEPS, None))

    def sum_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        """An instance of the op keeps its first shape for ever, so each shape has its own."""
        instance = zlib.crc32(f"{key} {tensor.shape} {tensor.dtype.name}".encode()) >> 6 << 5
        if tensor.shape.is_fully_defined():
            return self._reduce(tensor, instance, order)
        size = tf.size(tensor)  # rounded up to a power of two, which keeps the instances few
        powers = 2 ** tf.range(31)
        exponent = tf.searchsorted(powers, [size])[0]
        padded = tf.pad(tf.reshape(tensor, [-1]), [[0, powers[exponent] - size]])
        return tf.reshape(self._reduce(padded, instance + exponent, order)[:size], tf.shape(tensor))

    def _reduce(self, tensor: Any, instance: Any, order: Any) -> Any:
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=self.size,
            group_key=self._group,
            instance_key=instance,
            ordering_token=[] if order is None else [order.handle],
            merge_op="Add",
            final_op="Id",
            # A ring adds in an order that the devices' names decide, so each run has the same bits.
            communication_hint="nccl" if self._on_gpus else "ring",
        )
