"""TensorFlow's collective op: over gRPC between workers, and over NCCL between GPUs."""

import functools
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
        op = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op="Add", final_op="Id")
        if tensor.shape.is_fully_defined():
            return self._run(op, tensor, str(key), order)
        return tf.reshape(
            self._run(op, tf.reshape(tensor, [-1]), str(key), order), tf.shape(tensor)
        )

    def gather_in_graph(self, vector: Any, key: int) -> Any:
        gathered = self._run(tf.raw_ops.CollectiveGatherV2, vector[None], f"gather {key}")
        return tf.ensure_shape(gathered, [self.size, *vector.shape])

    def deal_in_graph(self, rows: Any, key: int) -> Any:
        return self._run(tf.raw_ops.CollectiveAllToAllV2, rows, f"deal {key}", hint="auto")

    def _run(self, op: Any, tensor: Any, key: str, order: Any = None, hint: str = "ring") -> Any:
        """An instance of an op keeps its first shape for ever, so each shape has its own."""
        instance = zlib.crc32(f"{key} {tensor.shape} {tensor.dtype.name}".encode()) >> 6 << 5
        length = None
        if not tensor.shape.is_fully_defined():
            length = tf.shape(tensor)[-1]  # rounded up to a power of two, so the instances are few
            powers = 2 ** tf.range(31)
            exponent = tf.searchsorted(powers, [length])[0]
            padding = [*[[0, 0]] * (tensor.shape.rank - 1), [0, powers[exponent] - length]]
            tensor, instance = tf.pad(tensor, padding), instance + exponent
        result = op(
            input=tensor,
            group_size=self.size,
            group_key=self._group,
            instance_key=instance,
            ordering_token=[] if order is None else [order.handle],
            # A ring adds in an order that the devices' names decide, so each run has the same bits.
            communication_hint="nccl" if self._on_gpus else hint,
        )
        return result if length is None else result[..., :length]
