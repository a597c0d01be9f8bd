"""The options that the Trainer and the CLI share."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

MAX_WORKERS = 256  # the agent holds a socket for each, and waits on them with select
MAX_DEVICES = 64  # each has a thread and an input pipeline in its worker
BATCH_AXIS = "batch"

Count = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
RateScaling = Literal["none", "linear", "sqrt"]
StrategyName = Literal[
    "auto", "single", "mirrored", "multi-worker", "tpu", "mpi", "keras-distribution"
]
Problem = Literal["binary", "multiclass", "regression"]
Compression = Literal["none", "float16"]
StepRange = tuple[Count, Count]
"""The first and the last step, counted from 1."""


class Distribution(Settings):
    """How many processes train, and how they are joined."""

    workers: Annotated[Count, Field(le=MAX_WORKERS)] = 1
    devices_per_worker: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    """By default the machine's GPUs, shared out evenly. Without any, these are parts of the CPU."""
    strategy: StrategyName = "auto"
    mesh: dict[Name, Count] | None = None
    """For keras-distribution, the devices along each axis. By default all are along batch."""
    deterministic_ops: bool = False
    """Slower GPU kernels that give the same bits in every run. CPU kernels do so anyway."""
    xla: bool = True
    """Compile the gradients of models that gain by it. `jit_compile=True` does so for any."""
    shared_memory: bool = True
    """Let workers with one CPU device each sum their gradients in memory, not over sockets."""
    compression: Compression = "none"
    private_network: bool = True
    """Keep the workers' unauthenticated ports in a network namespace of their own."""

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.strategy in ("single", "mirrored", "tpu") and self.workers > 1:
            raise InputError(
                f"strategy {self.strategy} runs one worker, not {self.workers}; "
                "use multi-worker, or lower --workers"
            )
        if self.strategy == "single" and self.least_replicas > 1:
            raise InputError(
                f"strategy single runs one device, not {self.devices_per_worker}; "
                "use mirrored, or lower --devices-per-worker"
            )
        if self.strategy == "mpi" and (self.devices_per_worker or 1) > 1:
            raise InputError(
                "strategy mpi runs one device in each process; raise --workers instead"
            )
        if self.compression != "none" and self.strategy != "mpi":
            raise InputError("compression is for strategy mpi; choose that, or leave it out")
        return self

    @model_validator(mode="after")
    def _check_mesh(self) -> Self:
        if self.is_on_mesh and not self.xla:
            raise InputError("strategy keras-distribution always compiles; leave out --no-xla")
        if self.mesh is None:
            return self
        if not self.is_on_mesh:
            raise InputError(
                "a mesh is for strategy keras-distribution; choose that, or leave it out"
            )
        size, each = math.prod(self.mesh.values()), self.devices_per_worker
        if size % self.workers or size != self.workers * (each or size // self.workers):
            have = f"{self.workers} x {each} devices" if each else f"{self.workers} workers"
            raise InputError(
                f"the mesh has {size} devices, which does not fit {have}; "
                "make the product of its axes that of --workers and --devices-per-worker"
            )
        batch = self.mesh.get(BATCH_AXIS, 1)
        if batch % self.workers and self.workers % batch:
            raise InputError(
                f"{self.workers} workers cannot share a batch axis of {batch} evenly; "
                "make one a multiple of the other"
            )
        if size // self.workers > MAX_DEVICES:
            raise InputError(f"a worker has at most {MAX_DEVICES} devices; raise --workers")
        return self

    @property
    def devices_asked(self) -> int | None:
        """For each worker."""
        return (
            math.prod(self.mesh.values()) // self.workers if self.mesh else self.devices_per_worker
        )

    @property
    def has_one_device_each(self) -> bool:
        return self.strategy in ("single", "mpi")

    @property
    def is_on_mesh(self) -> bool:
        return self.strategy == "keras-distribution"

    @property
    def least_replicas(self) -> int:
        if self.mesh:
            return self.mesh.get(BATCH_AXIS, 1)
        return self.workers * (self.devices_per_worker or 1)

    @property
    def chosen_strategy(self) -> StrategyName:
        """As far as the number of workers decides it; `Placement` adds the devices."""
        if self.strategy != "auto":
            return self.strategy
        return "single" if self.workers == 1 else "multi-worker"


class Checkpoints(Settings):
    """When state is saved, and how much of it is kept."""

    every_steps: Count | None = None
    """By default the interval follows from the measured cost of a save."""
    keep: Count = 3


class Recovery(Settings):
    """When workers count as hung, and how often they are restarted."""

    max_restarts: Annotated[int, Field(ge=0, strict=True)] = 5
    """Restarts in a row with no new checkpoint between them."""
    hang_timeout_seconds: Seconds = 60
    startup_timeout_seconds: Seconds = 600


class Diagnostics(Settings):
    """Closer looks at some of the steps. Neither changes the model."""

    profile_steps: StepRange | None = None
    audit_steps: StepRange | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        for name, steps in self:
            if steps and steps[0] > steps[1]:
                raise InputError(f"{name} runs from {steps[0]} back to {steps[1]}; swap the two")
        return self


class Recipe(Settings):
    """The settings that shape the model, and so cannot change when a run resumes."""

    label_key: Name | Annotated[dict[Name, Name], Field(min_length=1)]
    """The label's feature, or `{model output: feature}`."""
    sample_weight_key: Name | None = None
    global_batch_size: Count
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = 0
    class_weight: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=0)]] | None = None
    rate_scaling: RateScaling = "none"
    """Multiplies the learning rate by the run's first replica count, or by its square root."""
    warmup_steps: Annotated[int, Field(ge=0, strict=True)] = 0
    eval_every_steps: Count | None = None
    """Part of the recipe because callbacks act on each evaluation."""
    custom_config: dict[str, JsonValue] = Field(default_factory=dict)
    hyperparameters: dict[str, JsonValue] | None = None

    @property
    def target_keys(self) -> list[str]:
        """The features that training reads and the model must not see."""
        key = self.label_key
        labels = [key] if isinstance(key, str) else list(key.values())
        return [*labels, self.sample_weight_key] if self.sample_weight_key else labels


def split_evenly(total: int, parts: int) -> list[range]:
    """Cut `range(total)` into consecutive parts whose sizes differ by at most one."""
    edges = [-(-total * part // parts) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def check_batch_split(global_batch_size: int, replicas: int) -> None:
    if global_batch_size < replicas:
        raise InputError(
            f"global batch size {global_batch_size} is smaller than the {replicas} replicas; "
            "raise --global-batch-size or lower --workers"
        )


def check_length(steps: int | None, epochs: int | None) -> None:
    if (steps is None) == (epochs is None):
        raise InputError("say how long to train with either steps or epochs, not both or neither")
