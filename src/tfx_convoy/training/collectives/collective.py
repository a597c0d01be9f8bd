"""Wraps TensorFlow's collective op, for GPUs and for several devices in a worker.

CPUs with one device each do not use it, since gRPC takes longer than a small model's whole step.
"""

import zlib
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.placement import Placement
from tfx_convoy.training.collectives.reducer import Reducer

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

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.size == 1:
            return array
        with tf.device("CPU:0"):
            return np.asarray(self.all_reduce_in_graph(tf.constant(array), _BETWEEN_STEPS, None))

    def all_reduce_in_graph(self, tensor: Any, key: int, order: Any) -> Any:
        if tensor.shape.is_fully_defined():
            return self._run(tensor, key, order)
        return tf.reshape(self._run(tf.reshape(tensor, [-1]), key, order), tf.shape(tensor))

    def _run(self, tensor: Any, key: int, order: Any) -> Any:
        """An instance of an op keeps its first shape for ever, so each shape has its own."""
        instance = zlib.crc32(f"{key} {tensor.shape} {tensor.dtype.name}".encode()) >> 6 << 5
        length = None
        if not tensor.shape.is_fully_defined():
            length = tf.shape(tensor)[-1]  # rounded up to a power of two, so the instances are few
            powers = 2 ** tf.range(31)
            exponent = tf.searchsorted(powers, [length])[0]
            padding = [[0, powers[exponent] - length]]
            tensor, instance = tf.pad(tensor, padding), instance + exponent
        result = tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            merge_op="Add",
            final_op="Id",
            group_size=self.size,
            group_key=self._group,
            instance_key=instance,
            ordering_token=[] if order is None else [order.handle],
            # A ring adds in an order that the devices' names decide, so each run has the same bits.
            communication_hint="nccl" if self._on_gpus else "ring",
        )
        return result if length is None else result[:length]
