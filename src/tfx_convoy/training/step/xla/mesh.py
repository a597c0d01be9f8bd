"""The workers' devices as one mesh, and the rows of a batch that each worker must read."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfx_convoy.config.options import BATCH_AXIS, split_evenly
from tfx_convoy.config.placement import Placement
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.step.xla.state import DeviceState


class Mesh:
    """The batch axis comes first, so a worker's rows are consecutive."""

    tracer = jax.profiler.start_trace, jax.profiler.stop_trace

    def __init__(self, placement: Placement, hosts: Reducer) -> None:
        self.placement, self.replicas = placement, placement.replicas
        self.own_replicas = placement.replicas_of(hosts.rank)
        self.steps_begun = 0
        # On a TPU, JAX's number for a process follows from the wiring.
        processes = hosts.all_gather(np.array(jax.process_index())).tolist()
        devices = sorted(
            jax.devices(), key=lambda each: (processes.index(each.process_index), each.id)
        )
        axes = placement.mesh or {}
        self.devices = jax.sharding.Mesh(np.reshape(devices, [*axes.values()]), [*axes])
        self.replicated, self.by_rows = self.sharding(), self.sharding(BATCH_AXIS)
        self.state = DeviceState(self.replicated, hosts, processes)
        if hosts.size > 1:  # The devices connect at their first exchange, and wait only 30 s then.
            ones = self.spread(np.ones(len(self.own_replicas), np.float32))
            jax.jit(jax.numpy.sum, out_shardings=self.replicated)(ones).block_until_ready()

    def sharding(self, *axes: str | None) -> Any:
        return jax.sharding.NamedSharding(self.devices, jax.sharding.PartitionSpec(*axes))

    def slots(self, rows: int) -> list[range]:
        """List the rows of each group of workers. Those of one group share a replica's devices."""
        return split_evenly(rows, min(self.replicas, self.placement.workers))

    def group_of(self, rank: int) -> int:
        return rank * min(self.replicas, self.placement.workers) // self.placement.workers

    def spread(self, own: NDArray[Any]) -> Any:
        """Make the array of which this worker has the part that belongs to its replicas."""
        rows = len(own) // len(self.own_replicas) * self.replicas
        return jax.make_array_from_process_local_data(self.by_rows, own, (rows, *own.shape[1:]))

    def on_all(self, value: NDArray[Any]) -> Any:
        return jax.make_array_from_callback(value.shape, self.replicated, value.__getitem__)
