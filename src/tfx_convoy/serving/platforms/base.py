"""What a platform must do. The serving folder stays the record of versions, labels and lineage."""

from collections.abc import Callable, Mapping
from typing import Protocol

from tfx_convoy.serving.platforms.options import KServe, VertexEndpoint
from tfx_convoy.serving.registry import Registry


class ServingPlatform(Protocol):
    def point(self, labels: Mapping[str, int]) -> None:
        """Return once the platform confirms these labels. A repeat finishes what was cut short."""

    def forget(self, version: int) -> None:
        """Delete a version that has no label, if the platform has it."""


def platform_of(registry: Registry, say: Callable[[str], None]) -> ServingPlatform | None:
    if not (settings := registry.history.platform):
        return None
    if isinstance(settings, VertexEndpoint):
        from tfx_convoy.serving.platforms.vertex import VertexServing

        return VertexServing(settings, registry, say)
    if isinstance(settings, KServe):
        from tfx_convoy.serving.platforms.kserve import KServePlatform

        return KServePlatform(settings, registry, say)
    from tfx_convoy.serving.platforms.mlflow_registry import MlflowPlatform

    return MlflowPlatform(settings, registry)
