"""The serving options that the components and the CLI share."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tfx_convoy.config.options import Count, Name, Seconds
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.platforms.options import PlatformSettings

Label = Literal["stable", "canary"]
ModelName = Annotated[str, Field(pattern=r"^[^/:]+$")]  # TF Serving's URLs demand this.

SERVING_VERSION = "2.20.0"
_ADDRESS = re.compile(r"(?:(grpcs?|https?)://)?([^/\s]+?)/?")


class Demands(Settings):
    """What a model must meet, besides loading and answering."""

    signature: Name = DEFAULT_SIGNATURE
    max_latency_ms: Annotated[float, Field(gt=0)] | None = None
    """It holds for 95% of single requests, on the machine that checks."""
    max_size_mb: Annotated[float, Field(gt=0)] | None = None
    allow_xla: bool = False
    """It is for servers that run with --xla_cpu_compilation_enabled."""
    server_version: Annotated[str, Field(pattern=r"^2\.(1[89]|[2-9]\d)(\.\d+)?$")] = SERVING_VERSION
    """It is TF Serving's, from 2.18 on. A model may have no op that came later."""
    allow_breaking_change: bool = False
    timeout_seconds: Seconds = 600


class Server(Settings):
    """A running TF Serving."""

    address: str
    """HOST:PORT for gRPC, or a URL that starts with grpc://, grpcs://, http:// or https://."""
    deadline_seconds: Seconds = 10
    """It holds for one request."""
    load_timeout_seconds: Seconds = 300
    ca_file: Name | None = None
    cert_file: Name | None = None
    key_file: Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not _ADDRESS.fullmatch(self.address):
            raise InputError(
                f"the server's address is {self.address!r}; give HOST:PORT for gRPC, or "
                "http://HOST:PORT for REST, or grpcs:// or https:// for TLS"
            )
        if (self.ca_file or self.cert_file) and not self.uses_tls:
            raise InputError(
                f"certificates are given, but {self.address} is not grpcs:// or https://"
            )
        if bool(self.cert_file) != bool(self.key_file):
            raise InputError("a client certificate needs both its file and its key's file")
        return self

    @property
    def scheme(self) -> str:
        return self.address.partition("://")[0] if "://" in self.address else "grpc"

    @property
    def host(self) -> str:
        return self.address.rpartition("://")[2].rstrip("/")

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("grpcs", "https")


class Promotion(Settings):
    """How a pushed version reaches TF Serving."""

    label: Label = "stable"
    model_name: ModelName | None = None
    """By default it is that of earlier pushes, or else the name of the destination's folder."""
    config_file: Name | None = None
    """By default it is that of earlier pushes, or else models.config in the destination."""
    served_from: Name | None = None
    """It is the destination's path as the server sees it, if that differs."""
    keep: Count = 5
    server: Server | None = None
    config_poll_seconds: Annotated[float, Field(ge=0)] = 1
    """It is the server's --model_config_file_poll_wait_seconds."""
    platform: PlatformSettings | None = None
    """The labels also take effect there. By default it is that of earlier pushes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.server and self.platform:
            raise InputError("a platform confirms a push by itself; leave the server out")
        return self
