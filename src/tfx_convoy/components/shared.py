"""What the components have in common."""

import abc
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_driver
from tfx.orchestration.portable import base_driver as portable
from tfx.orchestration.portable.data_types import ExecutionInfo
from tfx.proto.orchestration import driver_output_pb2
from tfx.types import component_spec

from tfx_convoy.storage import DocumentT

Artifacts = dict[str, list[types.Artifact]]
Properties = dict[str, Any]
"""TFX hands an executor its parameters in this form."""
ChannelSpecs = dict[str, component_spec.ChannelParameter]

OPTIONS_KEY = "convoy_options"
OPTIONS_PARAMETER = {OPTIONS_KEY: component_spec.ExecutionParameter(type=str)}
FOUND_KEY = "convoy_found"

ABSENT = "absent"
"""It marks an artifact that stands for none, since a component has to make each of its outputs."""
STORED_AT = "stored_at"
"""It tells where an artifact lives, if its URI is only this Pod's copy."""


def options_in(exec_properties: Properties, kind: type[DocumentT]) -> DocumentT:
    return kind.from_bytes(exec_properties[OPTIONS_KEY].encode(), OPTIONS_KEY)


def without_absent(inputs: Artifacts) -> Artifacts:
    kept = {k: [a for a in some if not a.has_custom_property(ABSENT)] for k, some in inputs.items()}
    return {key: some for key, some in kept.items() if some}


def stored_url(path: str, inputs: Artifacts) -> str:
    """Return the URL at which other machines and later tries find a path inside an input."""
    for artifact in (each for some in inputs.values() for each in some):
        if artifact.has_custom_property(STORED_AT) and f"{path}/".startswith(f"{artifact.uri}/"):
            return (
                f"{artifact.get_string_custom_property(STORED_AT)}{path.removeprefix(artifact.uri)}"
            )
    return path


class LookingDriver(base_driver.BaseDriver, portable.BaseDriver):  # type: ignore[misc]
    """Looks at the world before the cache is asked, so that what it finds is part of the key."""

    @abc.abstractmethod
    def find(self, exec_properties: Properties) -> str: ...

    def run(self, execution_info: ExecutionInfo) -> driver_output_pb2.DriverOutput:
        output = driver_output_pb2.DriverOutput()
        output.exec_properties[FOUND_KEY].string_value = self.find(execution_info.exec_properties)
        return output
