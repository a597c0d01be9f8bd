"""What a pipeline needs to be told when it is compiled for a remote orchestrator."""

import contextvars
import itertools
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tfx_convoy.config.clusters import Resources, check_env
from tfx_convoy.config.options import Name
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

Target = Literal["kubeflow", "vertex"]

DESCRIPTION = "Compiled by tfx-convoy for {}."
ASKED_FOR_GPUS = "TFX_CONVOY_ASKED_FOR_GPUS"
"""It is set in a task that pays for some, so that its Trainer does not fall back on the CPU."""
_SCHEMES = {"kubeflow": ("gs://", "s3://", "minio://"), "vertex": ("gs://",)}
_BEAM_CLUSTERS = "--flink_master", "--spark_master_url", "--job_endpoint"
_BEAM_ENVIRONMENTS = """
    --sdk_container_image --worker_harness_container_image --environment_type --environment_config
    --environment_option --extra_package --extra_packages --setup_file --requirements_file
""".split()  # noqa: SIM905

being_compiled: contextvars.ContextVar["Deployment | None"] = contextvars.ContextVar(
    "being_compiled", default=None
)
"""Set while the pipeline file runs, so that it can keep its own folders under the remote root."""


class SecretKey(Settings):
    secret: Name
    key: Name


class Deployment(Settings):
    target: Target
    image: Name
    root: Name
    retries: Annotated[int, Field(ge=0)] = 2
    env: dict[str, str] = Field(default_factory=dict)
    secrets: dict[Name, SecretKey] = Field(default_factory=dict)
    """They are listed by the environment variable that gets each."""
    volume_claims: dict[Name, Name] = Field(default_factory=dict)
    resources: dict[Name, Resources] = Field(default_factory=dict)
    """They are listed by component."""
    fails_on_refusal: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        schemes = _SCHEMES[self.target]
        if not self.root.startswith(schemes) or "?" in self.root:
            raise InputError(
                f"{self.target} cannot keep artifacts in {self.root}; "
                f"give a root on {' or '.join(schemes)}, with no query"
            )
        if self.target == "vertex" and (self.secrets or self.volume_claims):
            raise InputError(
                "Vertex AI Pipelines has neither Kubernetes Secrets nor volumes; "
                "use gs://, and submit with a --service-account"
            )
        check_env(self.env, "give it as --secret VARIABLE=SECRET:KEY")
        has_endpoint = {"AWS_ENDPOINT_URL", "FSSPEC_S3"} & {*self.env, *self.secrets}
        if self.root.startswith("minio://") and not has_endpoint:
            raise InputError(
                "checkpoints and models go to a minio:// root through S3's API; give its address "
                "as --env AWS_ENDPOINT_URL=…, and its keys with --secret"
            )
        return self

    @property
    def own_root(self) -> str:
        return readable(self.root.rstrip("/"))

    def reaches(self, url: str) -> bool:
        """Tell whether a task would find there what the pipeline's author does."""
        mounts = [*self.volume_claims.values(), *(["/gcs"] if self.target == "vertex" else [])]
        return "://" in url or any(f"{url}/".startswith(f"{m.rstrip('/')}/") for m in mounts)


def readable(url: str) -> str:
    """minio:// is Kubeflow's own name for an S3 store."""
    return f"s3://{url.removeprefix('minio://')}" if url.startswith("minio://") else url


def beam_runner(beam_args: Sequence[str]) -> str | None:
    """Return its name in lower case."""
    words = [word for argument in beam_args for word in argument.split("=", 1)]
    named = [after for word, after in itertools.pairwise(words) if word == "--runner"]
    return named[-1].lower() if named else None


def check_beam_workers(beam_args: Sequence[str]) -> None:
    """Beam's own image lacks this package, which would show only once a worker has started."""
    flags, runner = {each.partition("=")[0] for each in beam_args}, beam_runner(beam_args) or ""
    is_remote = "dataflow" in runner or not flags.isdisjoint(_BEAM_CLUSTERS)
    if is_remote and flags.isdisjoint(_BEAM_ENVIRONMENTS):
        raise InputError(
            "Beam's remote workers would lack tfx-convoy; build the image's beam target, and name "
            "it with --sdk_container_image (see 'Beam on other machines' in docs/pipelines.md)"
        )
