"""Answers a program's calls that find and start a TPU, since JAX has the chips already."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfx_convoy.config.placement import Placement
from tfx_convoy.training.patching import replacing, wrapping


class _Device(NamedTuple):
    name: str
    device_type: str = "TPU"


def _resolver_for(placement: Placement) -> type:
    class TPUClusterResolver(tf.distribute.cluster_resolver.ClusterResolver):  # type: ignore[misc]
        """The real one would ask Google's metadata server and TPU API."""

        def __init__(self, *_: Any, **__: Any) -> None:
            self.task_type, self.task_id = "worker", 0

        @classmethod
        def connect(cls, *_: Any, **__: Any) -> Self:
            return cls()

        def master(self, *_: Any, **__: Any) -> str:
            return ""

        get_master = master

        def cluster_spec(self) -> Any:
            hosts = [f"host-{rank}" for rank in range(placement.workers)]
            return tf.train.ClusterSpec({"worker": hosts})

        def num_accelerators(self, *_: Any, **__: Any) -> dict[str, int]:
            return {"TPU": placement.devices_per_worker}

        def get_tpu_system_metadata(self) -> Any:
            return tf.tpu.experimental.TPUSystemMetadata(
                num_cores=placement.replicas,
                num_hosts=placement.workers,
                num_of_cores_per_host=placement.devices_per_worker,
                topology=None,
                devices=_devices(placement.replicas),
            )

    return TPUClusterResolver


def _devices(count: int) -> list[_Device]:
    return [_Device(f"/device:TPU:{number}") for number in range(count)]


@contextlib.contextmanager
def installed(placement: Placement) -> Iterator[None]:
    def start(*_: Any, **__: Any) -> Any:
        hosts, each = placement.workers, placement.devices_per_worker
        return SimpleNamespace(num_tasks=hosts, num_tpus_per_task=each)

    def list_devices(own: Callable[..., Any], device_type: str | None = None) -> list[Any]:
        chips = _devices(placement.replicas) if device_type in (None, "TPU") else []
        return [*own(device_type), *chips]

    resolver = _resolver_for(placement)
    with contextlib.ExitStack() as stack:
        for api in (tf, tf.compat.v2):
            for owner, name, stand_in in (
                (api.distribute.cluster_resolver, "TPUClusterResolver", resolver),
                (api.config, "experimental_connect_to_cluster", lambda *_, **__: None),
                (api.tpu.experimental, "initialize_tpu_system", start),
                (api.tpu.experimental, "shutdown_tpu_system", lambda *_, **__: None),
            ):
                stack.enter_context(replacing(owner, name, stand_in))
        for name in ("list_logical_devices", "list_physical_devices"):
            stack.enter_context(wrapping(tf.config, name, list_devices))
        yield
