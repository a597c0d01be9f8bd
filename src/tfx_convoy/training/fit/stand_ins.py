"""Takes the place of a program's own strategy and device set-up, since the run has made those."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.config.placement import Placement
from tfx_convoy.training.patching import replacing

_ONLY_BEFORE_THE_FIRST_OP = {
    "config": "set_visible_devices set_logical_device_configuration",
    "config.experimental": "set_memory_growth set_visible_devices set_virtual_device_configuration",
    "config.threading": "set_inter_op_parallelism_threads set_intra_op_parallelism_threads",
}


class _Strategy:
    """TensorFlow's default strategy, but for the replica count that the real one would have."""

    num_replicas_in_sync = 1

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cluster_resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.distribute.get_strategy(), name)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        # Under a strategy Keras 3 takes a first look at the data, which moves a shuffle on.
        return replacing(tf.distribute, "has_strategy", lambda: True)


@contextlib.contextmanager
def installed(
    placement: Placement, absent_workers: int, notice: Callable[[str], None]
) -> Iterator[None]:
    """The absent workers count, since a program may size its batch by the replicas."""
    devices = (placement.workers + absent_workers) * placement.devices_per_worker
    counts = {
        "MultiWorkerMirroredStrategy": placement.shards or devices,
        "MirroredStrategy": placement.shards or placement.devices_per_worker,
        "CentralStorageStrategy": placement.shards or placement.devices_per_worker,
        "OneDeviceStrategy": 1,
    }

    def ignored(name: str, *_: Any, **__: Any) -> None:
        notice(f"tf.{name} has no effect: the run has chosen each worker's devices and threads.")

    with contextlib.ExitStack() as stack:
        for api in (tf, tf.compat.v2):
            for owner in (api.distribute, api.distribute.experimental):
                for name in (name for name in counts if hasattr(owner, name)):
                    kind = type(name, (_Strategy,), {"num_replicas_in_sync": counts[name]})
                    stack.enter_context(replacing(owner, name, kind))
            for path, names in _ONLY_BEFORE_THE_FIRST_OP.items():
                owner = functools.reduce(getattr, path.split("."), api)
                for name in names.split():
                    function = functools.partial(ignored, f"{path}.{name}")
                    stack.enter_context(replacing(owner, name, function))
        yield
