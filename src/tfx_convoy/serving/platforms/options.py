"""The settings of each platform. They are stored in the serving folder, for later commands."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tfx_convoy.config.options import Count, Name, Seconds
from tfx_convoy.config.secrecy import is_secret
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError
from tfx_convoy.launchers.google_api import is_here

Percent = Annotated[int, Field(ge=0, lt=100)]


class VertexEndpoint(Settings):
    kind: Literal["vertex"] = "vertex"
    project: Name
    region: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,61}[a-z0-9]$")]
    """It is the id of both the model and the endpoint."""
    image: Name
    """TF Serving's image, in a registry that Vertex AI can read."""
    machine_type: Name = "n1-standard-2"
    min_replicas: Count = 1
    max_replicas: Count = 1
    service_account: str = ""
    canary_percent: Percent = 0
    timeout_seconds: Seconds = 3600
    emulator: Name | None = None
    """HOST:PORT on this machine."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.emulator and not is_here(self.emulator):
            raise InputError(f"the emulator {self.emulator} is not on this machine; leave it out")
        return self


class KServe(Settings):
    kind: Literal["kserve"] = "kserve"
    name: Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]*[a-z0-9])?$")]
    namespace: Name | None = None
    context: Name | None = None
    service_account: Name | None = None
    canary_percent: Percent = 0
    timeout_seconds: Seconds = 900


class MlflowRegistry(Settings):
    """The server is the one that MLFLOW_TRACKING_URI names, so that no password is stored."""

    kind: Literal["mlflow"] = "mlflow"
    name: Name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if is_secret("name", self.name) or "://" in self.name:
            raise InputError("give the model's name here, and the server as MLFLOW_TRACKING_URI")
        return self


PlatformSettings = Annotated[VertexEndpoint | KServe | MlflowRegistry, Field(discriminator="kind")]
