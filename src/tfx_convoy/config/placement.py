"""Picks the devices that train, from the options and the hardware that the workers found."""

import itertools
from collections.abc import Callable
from typing import Literal, Self

from tfx_convoy.config.options import BATCH_AXIS, MAX_SHARDS, Distribution, split_evenly
from tfx_convoy.config.strategies import StrategyName
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError

DeviceType = Literal["CPU", "GPU", "TPU"]


class Placement(Record):
    """A replica is one device, or one shard. A worker's replicas have consecutive numbers."""

    strategy: StrategyName = "single"
    workers: int = 1
    devices_per_worker: int = 1
    device_type: DeviceType = "CPU"
    mesh: dict[str, int] | None = None
    """With one, a replica is all the devices that work on the same rows."""
    shards: int | None = None

    @classmethod
    def choose(
        cls,
        distribution: Distribution,
        gpus: int,
        global_batch_size: int | None,
        notice: Callable[[str], None],
        neighbours: int | None = None,
    ) -> Self:
        """The `neighbours`, by default all workers, share the machine's `gpus`, or else its CPU."""
        workers, asked = neighbours or distribution.workers, distribution.devices_asked
        if asked and 0 < gpus < asked * workers:
            raise InputError(
                f"{workers} x {asked} devices are asked for, and this machine's GPU count is "
                f"{gpus}; lower --workers or --devices-per-worker, or set CUDA_VISIBLE_DEVICES to "
                "nothing to train on the CPU"
            )
        if 0 < gpus < workers:
            notice(
                f"The {workers} workers train on the CPU, since there are GPUs for only {gpus}. "
                "Lower --workers to use those."
            )
            gpus = 0
        usable = (
            1 if distribution.traits.has_one_device_each else min(gpus, global_batch_size or gpus)
        )
        each = min(usable // workers, (distribution.shards or MAX_SHARDS) // distribution.workers)
        return cls.of(distribution, asked or max(1, each), "GPU" if gpus else "CPU")

    @classmethod
    def of(cls, distribution: Distribution, devices: int, device_type: DeviceType) -> Self:
        strategy = distribution.chosen_strategy
        if distribution.strategy == "auto" and distribution.workers == 1 and devices > 1:
            strategy = "mirrored"
        mesh = None
        if distribution.is_on_mesh:
            mesh = {BATCH_AXIS: 1} | (
                distribution.mesh or {BATCH_AXIS: distribution.workers * devices}
            )
        return cls(
            mesh=mesh,
            shards=distribution.shards,
            strategy=strategy,
            workers=distribution.workers,
            devices_per_worker=devices,
            device_type=device_type,
        )

    @property
    def replicas(self) -> int:
        if self.mesh:
            return self.mesh[BATCH_AXIS]
        return self.shards or self.workers * self.devices_per_worker

    def devices_of(self, rank: int) -> range:
        return range(rank * self.devices_per_worker, (rank + 1) * self.devices_per_worker)

    def replicas_by_device(self, rank: int) -> list[range]:
        shares = split_evenly(self.replicas, self.workers * self.devices_per_worker)
        return [shares[device] for device in self.devices_of(rank)]

    def replicas_of(self, rank: int) -> range:
        if self.replicas < self.workers:  # On a mesh, several workers may hold one replica.
            return range(first := rank * self.replicas // self.workers, first + 1)
        return split_evenly(self.replicas, self.workers)[rank]

    def slots(self, global_batch_size: int) -> list[range]:
        """Return each replica's rows of the global batch."""
        if not self.shards:
            return split_evenly(global_batch_size, self.replicas)
        # The longer ones first, so that a device's shards of one length lie together.
        rows, longer = divmod(global_batch_size, self.shards)
        edges = [shard * rows + min(shard, longer) for shard in range(self.shards + 1)]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def __str__(self) -> str:
        text = f"{self.workers} worker{'s' if self.workers > 1 else ''}"
        if (self.device_type, self.devices_per_worker) != ("CPU", 1):
            count = self.devices_per_worker
            text += f" with {count} {self.device_type} device{'s' if count > 1 else ''}"
            text += " each" if self.workers > 1 else ""
        axes = "".join(f", {axis}={size}" for axis, size in (self.mesh or {}).items())
        shards = f", {self.shards} shard{'s' if self.shards > 1 else ''}" if self.shards else ""
        return f"{text} ({self.strategy}{axes}{shards})"
