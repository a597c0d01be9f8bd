"""Joins the workers' JAX processes, and says which rows of a batch each must read."""

import math
from collections.abc import Callable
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
from tfx_convoy.run.events import Assignment
from tfx_convoy.training.process import cluster, cuda, hardware
from tfx_convoy.training.reduce.reducer import Counting, Reducer


def join(assignment: Assignment, notice: Callable[[str], None]) -> "Mesh":
    placement = hardware.choose_placement(assignment, cuda.count_gpus(), notice)
    place, neighbours = hardware.place_of(assignment)
    tf.config.set_visible_devices([], "GPU")  # TensorFlow only parses
    own = None
    if placement.device_type == "CPU":
        hardware.pin(place, neighbours)
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", placement.devices_per_worker)
    else:
        own = list(placement.replicas_of(place))
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    cluster.set_tf_config(assignment)  # only so that a module can learn its rank in the same way
    if placement.workers > 1:
        jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
        if assignment.rank:
            cluster.wait_until_listening(assignment.addresses[0])
        jax.distributed.initialize(
            assignment.addresses[0],
            placement.workers,
            assignment.rank,
            local_device_ids=own,
            cluster_detection_method="deactivate",  # which would ask cloud metadata hosts
            initialization_timeout=math.ceil(2 * assignment.job.recovery.startup_timeout_seconds),
        )
    if placement.device_type == "GPU" and jax.default_backend() != "gpu":
        raise InputError(
            "this machine has GPUs, and JAX finds none; install jax[cuda12] or jax[cuda13], or set "
            "CUDA_VISIBLE_DEVICES to nothing to train on the CPU"
        )
    hardware.switch_threads_sooner()
    return Mesh(placement, assignment.rank)


class _Processes(Reducer):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def gather(self, array: NDArray[Any]) -> NDArray[Any]:
        """Sent as bytes, since JAX would cut 64-bit numbers in half."""
        if self.size == 1:
            return array[None]
        rows = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
        return np.frombuffer(rows.tobytes(), array.dtype).reshape(-1, *array.shape)

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.gather(array).sum(0))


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
        self.workers = Counting(_Processes(rank, placement.workers))
        axes = placement.mesh or {}
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        self.devices = keras.distribution.DeviceMesh(tuple(axes.values()), list(axes), devices)
        self.replicated = self.sharding()
        per_replica, own = len(devices) // self.replicas, placement.replicas_of(rank)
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
