"""Types the JSON that an orchestrator gives a task and takes back, with kfp's names."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

from pydantic import JsonValue


class RuntimeArtifact(TypedDict):
    name: NotRequired[str | None]
    uri: str
    metadata: Mapping[str, JsonValue]


class ArtifactList(TypedDict):
    artifacts: list[RuntimeArtifact]


ArtifactLists = dict[str, ArtifactList]


class Inputs(TypedDict, total=False):
    artifacts: ArtifactLists
    parameterValues: dict[str, str | float]


class Outputs(TypedDict):
    artifacts: NotRequired[ArtifactLists]
    outputFile: str


class ExecutorInput(TypedDict):
    inputs: NotRequired[Inputs]
    outputs: Outputs


class ExecutorOutput(TypedDict, total=False):
    artifacts: ArtifactLists
    parameterValues: dict[str, str]
