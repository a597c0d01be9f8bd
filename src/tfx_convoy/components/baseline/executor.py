"""Copies the stable version, with what is known of it. A canary has not been approved yet."""

import posixpath
from typing import NamedTuple, Self

from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils
from tfx.utils import path_utils

from tfx_convoy.components.shared import ABSENT, FOUND_KEY, Artifacts, LookingDriver, Properties
from tfx_convoy.documents import Document
from tfx_convoy.gate.manifest import Exposure, SpanManifest
from tfx_convoy.run import rundir
from tfx_convoy.serving.registry import Lineage, Registry
from tfx_convoy.storage import Store

_NONE = "none"
_ORIGIN, _ANCHOR = "origin.json", "anchor"


class _Origin(Document):
    version: int
    lineage: Lineage


class Served(NamedTuple):
    """A model artifact. Only one that Baseline has made knows its version."""

    uri: str
    version: int | None
    lineage: Lineage

    @classmethod
    def at(cls, uri: str) -> Self:
        origin = Store(uri).read_document(_ORIGIN, _Origin)
        return cls(uri, origin.version, origin.lineage) if origin else cls(uri, None, Lineage())

    @property
    def folder(self) -> str:
        return str(path_utils.serving_model_path(self.uri))

    def anchor(self) -> "Served | None":
        found = Served.at(f"{self.uri}/{_ANCHOR}")
        return found if found.version else None

    def exposure(self, manifest: SpanManifest) -> Exposure:
        """Without a record it may have trained on any row, up to the newest span that it read."""
        spans = self.lineage.spans
        return self.lineage.exposure or Exposure(
            through=spans[-1] if spans else manifest.exposure.through
        )


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: Properties) -> str:
        registry = Registry(exec_properties["serving_dir"])
        return f"{registry.labels().get('stable', _NONE)} {registry.anchor() or _NONE}"


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        model = artifact_utils.get_single_instance(output_dict["model"])
        version, anchor = exec_properties[FOUND_KEY].split()
        Store(model.uri).write("version", version.encode())
        if version == _NONE:
            model.set_int_custom_property(ABSENT, 1)
            return
        registry = Registry(exec_properties["serving_dir"])
        _copy(registry, int(version), model.uri)
        if anchor != _NONE:
            _copy(registry, int(anchor), f"{model.uri}/{_ANCHOR}")
        model.set_string_custom_property("pushed_version", version)


def _copy(registry: Registry, version: int, uri: str) -> None:
    output, push = Store(uri), registry.history.pushes.get(version)
    folder = posixpath.basename(path_utils.serving_model_dir(uri))
    rundir.publish_model(registry.store, str(version), output, folder)
    origin = _Origin(version=version, lineage=push.lineage if push else Lineage())
    output.write(_ORIGIN, origin.to_bytes())
