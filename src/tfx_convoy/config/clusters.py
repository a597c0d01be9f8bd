"""Where a job runs, if not on this machine: the settings of each launcher."""

import math
import re
import sys
from typing import Annotated, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from tfx_convoy.config import secrecy
from tfx_convoy.config.options import Distribution, Name, Seconds
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

LauncherName = Literal["local", "slurm", "kubernetes", "ray", "vertex", "manual"]
Amount = Annotated[int, Field(ge=1)]  # It is not strict, since the command line gives text.
Lines = Annotated[list[Name], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Topology = Annotated[str, Field(pattern=r"^\d+x\d+(x\d+)?$")]

GKE_GPU_LABEL = "cloud.google.com/gke-accelerator"
USUAL_RAY_ADDRESS = "http://127.0.0.1:8265"
SECRET_VERSION = re.compile(r"projects/[\w.:-]+/secrets/[\w-]+/versions/[\w-]+")

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SLURM_EARLIEST_SECONDS = 60  # Slurm's warning may come this much sooner than asked.


def check_env(env: dict[str, str], place_for_secrets: str) -> None:
    for name, value in env.items():
        if not _VARIABLE.fullmatch(name):
            raise InputError(f"{name!r} cannot name an environment variable; use A-Z, 0-9, _")
        if secrecy.is_secret(name, value, is_variable=True):
            raise InputError(
                f"env is stored with the job, and {name} looks like a secret; {place_for_secrets}"
            )


class Resources(Settings):
    """What each worker gets, and for how long the job may run."""

    cpus: Amount | None = None
    memory_gb: Annotated[float, Field(gt=0)] | None = None
    gpus: Amount | None = None
    tpus: Amount | None = None
    accelerator_type: Name | None = None
    """It is in the platform's own words, such as a100 or NVIDIA_L4."""
    spot: bool = False
    time_limit_minutes: Amount | None = None

    @model_validator(mode="after")
    def _check_accelerators(self) -> Self:
        if self.gpus and self.tpus:
            raise InputError("a worker gets either gpus or tpus; leave one out")
        if self.accelerator_type and not (self.gpus or self.tpus):
            raise InputError("accelerator_type is set without a count; give gpus or tpus too")
        return self


class Cluster(Settings):
    title: ClassVar[str]
    place_for_secrets: ClassVar[str]
    closes_ports: ClassVar[bool] = False
    """It tells whether the platform keeps other hosts away from the workers."""
    joins_mpi: ClassVar[bool] = False
    longest_back_off_seconds: ClassVar[float] = 0
    """The platform may hold a node's replacement back for this long."""
    on_a_lost_node: ClassVar[str | None] = None
    """It says what the platform does, if that does not let the others go on."""

    workers_per_node: Amount = 1
    resources: Resources = Field(default_factory=Resources)
    env: dict[str, str] = Field(default_factory=dict)
    secret_env: dict[Name, Name] = Field(default_factory=dict)
    """A node finds each variable's value here: in a file, at a URL or in a secret's version."""
    python: Name = "python3"
    """It is the nodes' interpreter, which has tfx-convoy installed."""
    queue_timeout_seconds: Seconds | None = None

    @model_validator(mode="after")
    def _check_env(self) -> Self:
        check_env(self.env, f"{self.place_for_secrets}, or name its file in secret_env")
        check_env(dict.fromkeys(self.secret_env, ""), "")
        for name, place in self.secret_env.items():
            if not (
                place.startswith(("/", "~/", "s3://", "gs://")) or SECRET_VERSION.fullmatch(place)
            ):
                raise InputError(
                    f"secret_env.{name} must say where the secret is, and not be it; give a file's "
                    "absolute path, an s3:// or gs:// URL, or projects/P/secrets/S/versions/V"
                )
        return self

    def nodes(self, workers: int) -> int:
        return workers // self.workers_per_node

    def agents(self, workers: int) -> int:
        return self.nodes(workers)

    def check_fit(self, distribution: Distribution) -> None:
        workers, resources = distribution.workers, self.resources
        if workers % self.workers_per_node:
            raise InputError(
                f"{workers} workers do not fill nodes of {self.workers_per_node}; "
                "make --workers a multiple of workers_per_node"
            )
        if distribution.strategy == "mpi" and self.nodes(workers) > 1 and not self.joins_mpi:
            raise InputError(
                f"{self.title} has no MPI launcher to join several nodes; "
                f"use strategy multi-worker, or workers_per_node={workers}"
            )
        if distribution.min_workers and self.on_a_lost_node:
            raise InputError(
                f"when a node is lost, {self.title} {self.on_a_lost_node}; leave out --min-workers"
            )
        self._check_tpus(distribution)
        if distribution.strategy == "tpu" and self.workers_per_node > 1:
            raise InputError(
                "one worker drives all TPU chips of a host; leave out workers_per_node"
            )
        used = 1 if distribution.traits.has_one_device_each else distribution.devices_asked
        if resources.gpus and used not in (None, resources.gpus):
            raise InputError(
                f"each worker would get {resources.gpus} GPUs and train on {used}; "
                "change resources.gpus, the strategy or --devices-per-worker"
            )

    def _check_tpus(self, distribution: Distribution) -> None:
        if bool(self.resources.tpus) != (distribution.strategy == "tpu"):
            raise InputError("strategy tpu and resources.tpus go together; give both or neither")


def _check_slice(topology: str | None, chips_each: int | None, workers: int) -> None:
    if not topology:
        return
    if not chips_each:
        raise InputError("tpu_topology is set without resources.tpus, the chips of one host")
    if (chips := math.prod(map(int, topology.split("x")))) != chips_each * workers:
        raise InputError(
            f"a {topology} slice has {chips} chips, and the job has {workers} x {chips_each}; "
            "make --workers its number of hosts, and resources.tpus the chips of one"
        )


class Slurm(Cluster):
    title = "Slurm"
    place_for_secrets = "export it where you submit, and Slurm passes it on"
    on_a_lost_node = "ends the job's other tasks, and requeues it whole"
    joins_mpi = True

    kind: Literal["slurm"] = "slurm"
    python: Name = sys.executable
    partition: Name | None = None
    account: Name | None = None
    setup: Lines = Field(default_factory=list)
    """Shell lines that run first, such as `module load cuda`."""
    warning_seconds: Annotated[Amount, Field(le=65535)] = 120
    """It tells how long before the time limit the job saves and requeues itself."""
    native: Lines = Field(default_factory=list)
    """They are options for sbatch. They come last, and so win."""
    native_srun: Lines = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if self.resources.spot or self.resources.tpus:
            raise InputError(
                "Slurm has neither spot nodes nor TPUs; for preemptible nodes, name their "
                "partition, or their QOS as in native=['--qos=preemptible']"
            )
        minutes, lead = self.resources.time_limit_minutes, self.warning_seconds
        if minutes and minutes * 60 <= lead + _SLURM_EARLIEST_SECONDS:
            raise InputError(
                f"a job of {minutes} minutes could be told to requeue as it starts; "
                f"raise time_limit_minutes, or lower warning_seconds from {lead}"
            )
        return self

    def agents(self, workers: int) -> int:
        """Run one in each task, so that Slurm shares out a node's cores and GPUs."""
        return workers


class Kubernetes(Cluster):
    title = "Kubernetes"
    place_for_secrets = "put it in a Secret, and name that in secrets"
    closes_ports = True
    longest_back_off_seconds = 600

    kind: Literal["kubernetes"] = "kubernetes"
    image: Name
    namespace: Name | None = None
    """By default it is the kubeconfig's, or that of the Pod that submits."""
    context: Name | None = None
    service_account: Name | None = None
    volume_claims: dict[Name, Name] = Field(default_factory=dict)
    """It tells where each PersistentVolumeClaim is mounted."""
    secrets: Lines = Field(default_factory=list)
    """They are secrets whose keys become environment variables."""
    tfjob: bool = False
    runtime: Name | None = None
    """It is a ClusterTrainingRuntime of Kubeflow Trainer, on which to submit a TrainJob."""
    queue: Name | None = None
    """It is a LocalQueue of Kueue, which then decides when the job runs."""
    spot_labels: dict[Name, str] = Field(default={"cloud.google.com/gke-spot": "true"})
    accelerator_label: Name = GKE_GPU_LABEL
    """For TPUs the default stands for GKE's label for those."""
    tpu_topology: Topology | None = None
    native: dict[str, JsonValue] = Field(default_factory=dict)
    """It is merged into the Job, TFJob or TrainJob."""
    native_pod: dict[str, JsonValue] = Field(default_factory=dict)
    """It is merged into the Pods' spec."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.runtime and self.tfjob:
            raise InputError("a job is a TFJob, or a TrainJob on a runtime; leave one of them out")
        if self.runtime and self.secrets:
            raise InputError(
                "a TrainJob cannot name whole Secrets; add them as envFrom to the container of "
                f"the runtime {self.runtime}, and leave secrets out"
            )
        return self

    @property
    def job_kind(self) -> str:
        return "TrainJob" if self.runtime else "TFJob" if self.tfjob else "Job"

    def _check_tpus(self, distribution: Distribution) -> None:
        super()._check_tpus(distribution)
        _check_slice(self.tpu_topology, self.resources.tpus, distribution.workers)
        if not self.resources.tpus:
            return
        if distribution.workers > 1 and self.tfjob:
            raise InputError("GKE joins a slice's hosts only in an Indexed Job; leave out tfjob")
        is_for_gke = self.accelerator_label == GKE_GPU_LABEL
        if (is_for_gke or distribution.workers > 1) and not self.tpu_topology:
            raise InputError("a TPU's Pods must name their slice; give its tpu_topology, as 2x2")
        if is_for_gke and not self.resources.accelerator_type:
            raise InputError(
                "GKE refuses a TPU's Pod that does not name its kind; give "
                "resources.accelerator_type, as tpu-v5-lite-podslice"
            )


class Ray(Cluster):
    title = "Ray"
    place_for_secrets = "set it in the environment of Ray's nodes"

    kind: Literal["ray"] = "ray"
    address: Name = USUAL_RAY_ADDRESS
    """It is that of the cluster's Jobs API. Ray's own RAY_ADDRESS can replace only the default."""
    runtime_env: dict[str, JsonValue] = Field(default_factory=dict)
    native: dict[Name, float] = Field(default_factory=dict)
    """Custom resources for each node's bundle."""

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        parts = urlsplit(self.address)
        if parts.password:
            raise InputError("Ray's address is stored with the job; use RAY_AUTH_TOKEN to log in")
        if parts.scheme not in ("http", "https"):
            raise InputError(
                f"Ray's address is {self.address}; give its dashboard's, as in http://head:8265"
            )
        return self

    def _check_tpus(self, distribution: Distribution) -> None:
        super()._check_tpus(distribution)
        if self.resources.tpus and distribution.workers > 1:
            raise InputError(
                "launcher ray cannot keep a job to the hosts of one TPU slice; "
                "use kubernetes, vertex or manual"
            )


class Vertex(Cluster):
    title = "Vertex AI"
    place_for_secrets = "name its version in Secret Manager in secret_env"
    on_a_lost_node = "decides itself what to restart, and ends the job with its first replica"
    closes_ports = True

    kind: Literal["vertex"] = "vertex"
    project: Name
    region: Name
    image: Name
    machine_type: Name | None = None
    """By default it is the smallest N1 machine that has the resources."""
    tpu_topology: Topology | None = None
    service_account: Name | None = None
    network: Name | None = None
    endpoint: Name | None = None
    """HOST:PORT of the API, in place of the region's."""
    native: dict[str, JsonValue] = Field(default_factory=dict)
    """It is merged into the CustomJob."""
    native_pool: dict[str, JsonValue] = Field(default_factory=dict)
    """It is merged into each worker pool."""

    def _check_tpus(self, distribution: Distribution) -> None:
        super()._check_tpus(distribution)
        _check_slice(self.tpu_topology, self.resources.tpus, distribution.workers)


class Manual(Cluster):
    """Your own scheduler runs `tfx-convoy join` on each node."""

    title = "your scheduler"
    place_for_secrets = "have your scheduler set it"
    joins_mpi = True

    kind: Literal["manual"] = "manual"

    @model_validator(mode="after")
    def _check_unused(self) -> Self:
        if self.env or self.resources != Resources(cpus=self.resources.cpus):
            raise InputError(
                "with launcher manual your scheduler gives the environment and the resources; "
                "leave out all but resources.cpus, which sets the number of threads"
            )
        return self

    def _check_tpus(self, distribution: Distribution) -> None:
        """They are the scheduler's to give."""


AnyCluster = Annotated[Slurm | Kubernetes | Ray | Vertex | Manual, Field(discriminator="kind")]
CLUSTERS: dict[str, type[Slurm | Kubernetes | Ray | Vertex | Manual]] = {
    "slurm": Slurm,
    "kubernetes": Kubernetes,
    "ray": Ray,
    "vertex": Vertex,
    "manual": Manual,
}
