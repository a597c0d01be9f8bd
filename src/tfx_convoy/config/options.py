"""The options of a run, each declared once.

A field's flag, its Trainer argument and its row in docs/options.md follow from it.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from tfx_convoy import storage
from tfx_convoy.config.flags import Flag, json_like, parse_axes, parse_keys, parse_step_range
from tfx_convoy.config.strategies import STRATEGIES, Strategy, StrategyName
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

MAX_WORKERS = 256  # The agent holds a socket for each, and waits on them with select.
MAX_DEVICES = 64  # Each has a thread and an input pipeline in its worker.
MAX_SHARDS = 1024  # The same goes for shards that exchange within a step.
BATCH_AXIS = "batch"
CACHE_SIZE_GB = 50
NODE_GRACE_SECONDS = 10

Count = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0)]
Name = Annotated[str, Field(min_length=1)]
RateScaling = Literal["none", "linear", "sqrt"]
Problem = Literal["binary", "multiclass", "regression"]
Compression = Literal["none", "float16", "bfloat16"]
StepRange = tuple[Count, Count]
"""It is the first and the last step, counted from 1."""


class Distribution(Settings):
    """How many processes train, and how they are joined."""

    workers: Annotated[Count, Field(le=MAX_WORKERS), Flag(shows_default=False)] = Field(
        1, description="Worker processes. By default 1, or under mpirun its count."
    )
    devices_per_worker: Annotated[Count, Field(le=MAX_DEVICES)] | None = Field(
        None, description="By default the GPUs, shared out. Without any, these are logical CPUs."
    )
    shards: Annotated[Count, Field(le=MAX_SHARDS)] | None = Field(
        None,
        description="Cut each batch into this many parts. Any number of workers and devices then "
        "gives the same bits.",
    )
    min_workers: Count | None = Field(
        None, description="On a cluster, go on with as few as these while a node is missing."
    )
    strategy: StrategyName = Field("auto", description="auto picks one from the hardware.")
    mesh: Annotated[dict[Name, Count] | None, Flag(metavar="AXES", parse=parse_axes)] = Field(
        None,
        description="For keras-distribution or tpu, the devices along each axis, as in "
        "batch=2,model=2. By default all are along batch.",
    )
    deterministic_ops: bool = Field(
        False, description="On GPUs, use the slower kernels that always give the same bits."
    )
    xla: bool = Field(True, description="Compile the gradients and the update where that gains.")
    shared_memory: bool = Field(
        True, description="For multi-worker on CPUs: exchange in memory inside a node."
    )
    compression: Compression = Field(
        "none", description="Round the gradients to this type on their way between workers."
    )
    update: Literal["whole", "sliced"] = Field(
        "whole",
        description="With sliced, each worker updates only its part of a large weight. "
        "That is quicker, but no peer can then check its result.",
    )
    share_fit: bool = Field(
        True, description="For a script or a run_fn: share out fit, and resume it."
    )
    private_network: bool = Field(
        True,
        description="Where workers open ports that admit anyone, give them a network of their own.",
    )

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.traits.has_one_worker and self.workers > 1:
            raise InputError(
                f"strategy {self.strategy} runs one worker, not {self.workers}; "
                "use multi-worker, or lower --workers"
            )
        if self.strategy == "single" and self.least_devices > 1:
            raise InputError(
                f"strategy single runs one device, not {self.devices_per_worker}; "
                "use mirrored, or lower --devices-per-worker"
            )
        if self.strategy == "mpi" and (self.devices_per_worker or 1) > 1:
            raise InputError(
                "strategy mpi runs one device in each process; raise --workers instead"
            )
        return self

    @model_validator(mode="after")
    def _check_exchange(self) -> Self:
        is_joined = self.chosen_strategy in ("multi-worker", "mpi")
        if self.wire_type and not is_joined:
            raise InputError(
                "compression is for strategy multi-worker or mpi; raise --workers, or leave it out"
            )
        if self.update == "sliced" and (self.wire_type or self.shards or not is_joined):
            raise InputError(
                "a sliced update is for strategy multi-worker or mpi, with neither --shards nor "
                "--compression; leave out --update"
            )
        return self

    @model_validator(mode="after")
    def _check_shards(self) -> Self:
        if not self.shards:
            return self
        if self.is_on_mesh:
            raise InputError(
                f"with strategy {self.strategy}, XLA chooses the order of each sum; "
                "leave out --shards, or the strategy"
            )
        if self.wire_type:
            raise InputError("compression rounds each worker's sum; leave it out, or --shards")
        if not self.share_fit:
            raise InputError("only a fit that is shared out has shards; leave out --no-share-fit")
        if self.shards < self.least_devices:
            raise InputError(
                f"{self.shards} shards are too few for {self.least_devices} devices, which need "
                "one each; lower --workers, or start a new run with more --shards"
            )
        return self

    @model_validator(mode="after")
    def _check_min_workers(self) -> Self:
        if self.min_workers and self.min_workers > self.workers:
            raise InputError(
                f"min_workers is {self.min_workers}, of only {self.workers} workers; lower it"
            )
        if self.min_workers and (self.is_on_mesh or self.strategy == "mpi"):
            raise InputError(
                f"strategy {self.strategy} cannot go on without a node; "
                "leave out --min-workers, or use multi-worker"
            )
        return self

    @model_validator(mode="after")
    def _check_mesh(self) -> Self:
        if self.is_on_mesh and not self.xla:
            raise InputError(f"strategy {self.strategy} always compiles; leave out --no-xla")
        if self.mesh is None:
            return self
        if not self.is_on_mesh:
            raise InputError(
                "a mesh is for strategy keras-distribution or tpu; choose one, or leave it out"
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
        """Count those for each worker."""
        return (
            math.prod(self.mesh.values()) // self.workers if self.mesh else self.devices_per_worker
        )

    @property
    def wire_type(self) -> str | None:
        return None if self.compression == "none" else self.compression

    @property
    def traits(self) -> Strategy:
        return STRATEGIES[self.strategy]

    @property
    def is_on_mesh(self) -> bool:
        return self.traits.is_on_mesh

    @property
    def least_devices(self) -> int:
        return self.workers * (self.devices_per_worker or 1)

    @property
    def least_replicas(self) -> int:
        if self.mesh:
            return self.mesh.get(BATCH_AXIS, 1)
        return self.shards or self.least_devices

    @property
    def chosen_strategy(self) -> StrategyName:
        """Choose as far as the number of workers decides it. `Placement` adds the devices."""
        if self.strategy != "auto":
            return self.strategy
        return "single" if self.workers == 1 else "multi-worker"


class Checkpoints(Settings):
    """When state is saved, and how much of it is kept."""

    every_steps: Annotated[Count | None, Flag("checkpoint_every_steps")] = Field(
        None, description="By default the interval follows from the measured cost of a save."
    )
    keep: Annotated[Count, Flag("keep_checkpoints")] = Field(
        3, description="How many of the newest to keep."
    )
    in_memory: Annotated[bool, Flag("state_in_memory")] = Field(
        True, description="Also keep the newest state in memory, so that a fault loses no step."
    )

    def is_fixed_at(self, step: int) -> bool:
        return bool(self.every_steps and step % self.every_steps == 0)

    def next_fixed(self, step: int) -> int | None:
        return (step // self.every_steps + 1) * self.every_steps if self.every_steps else None


class Recovery(Settings):
    """When workers count as hung, and how often they are restarted."""

    max_restarts: Annotated[int, Field(ge=0, strict=True)] = Field(
        5, description="Restarts in a row with no new checkpoint between them."
    )
    hang_timeout_seconds: Annotated[Seconds, Flag("hang_timeout", "SECONDS")] = Field(
        60, description="Restart after this long without a step."
    )
    startup_timeout_seconds: Annotated[Seconds, Flag("startup_timeout", "SECONDS")] = Field(
        600, description="How long workers wait for a late peer."
    )
    node_timeout_seconds: Annotated[
        Seconds, Field(ge=1, le=3600), Flag("node_timeout", "SECONDS")
    ] = Field(
        15, description="On a cluster, give up a node after this long without a word from it."
    )
    node_grace_seconds: Annotated[float | None, Field(ge=0), Flag("node_grace", "SECONDS")] = Field(
        None,
        description="With --min-workers, how long to wait for a lost node. "
        f"By default {NODE_GRACE_SECONDS}.",
    )


_Steps = Annotated[StepRange | None, Flag(metavar="FIRST-LAST", parse=parse_step_range)]


class Diagnostics(Settings):
    """Closer looks at some of the steps. Neither changes the model."""

    profile_steps: _Steps = Field(None, description="Trace these steps, for TensorBoard.")
    audit_steps: _Steps = Field(None, description="Note their records, for tfx-convoy audit.")

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        for name, steps in self:
            if steps and steps[0] > steps[1]:
                raise InputError(f"{name} runs from {steps[0]} back to {steps[1]}; swap the two")
        return self


class Packing(Settings):
    """Where the seekable copy of the data is kept, and who makes it. Neither changes the model."""

    cache_dir: Annotated[
        Annotated[Name, AfterValidator(storage.absolute)] | None, Flag(metavar="DIR")
    ] = Field(None, description="Keep packed data here, for other runs too.")
    cache_size_gb: Annotated[float, Field(gt=0)] | None = Field(
        None, description=f"The cache's limit. By default {CACHE_SIZE_GB}."
    )
    beam_args: Annotated[
        list[str] | None, Flag("beam_arg", "ARG", lambda _, given: given, repeatable=True)
    ] = Field(None, description="Pack on Beam, as in --beam-arg=--runner=FlinkRunner. Repeatable.")


_Keys = Annotated[
    Name | Annotated[dict[Name, Name], Field(min_length=1)] | None,
    Flag(metavar="KEY", parse=parse_keys, repeatable=True),
]


def _features_in(keys: str | dict[str, str] | None) -> list[str]:
    return [keys] if isinstance(keys, str) else list((keys or {}).values())


class Recipe(Settings):
    """The settings that shape the model, and so cannot change when a run resumes."""

    label_key: _Keys = Field(
        None, description="The label's feature, if any. Repeat as OUTPUT=KEY for several outputs."
    )
    sample_weight_key: _Keys = Field(
        None, description="The feature that weighs each example. Repeat as OUTPUT=KEY likewise."
    )
    global_batch_size: Count = Field(description="Examples in a step, over all workers.")
    class_weight: Annotated[
        dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=0)]] | None,
        Flag(metavar="JSON", parse=json_like('{"0": 1, "1": 5}')),
    ] = Field(None, description="""Training weights by class, as in '{"0": 1, "1": 5}'.""")
    rate_scaling: RateScaling = Field(
        "none", description="Multiply the learning rate by the replica count, or by its root."
    )
    warmup_steps: Annotated[int, Field(ge=0, strict=True)] = Field(
        0, description="Raise the learning rate over this many steps."
    )
    # Part of the recipe because callbacks act on each evaluation.
    eval_every_steps: Count | None = Field(
        None, description="Also evaluate, and run callbacks, this often."
    )
    seed: Annotated[int, Field(ge=0, lt=2**32, strict=True)] = Field(
        0, description="Fixes initial weights, data order and dropout."
    )
    custom_config: Annotated[
        dict[str, JsonValue],
        Flag(metavar="JSON", parse=json_like('{"units": 64}'), default_text="{}"),
    ] = Field(
        default_factory=dict, description="An object that model_fn gets as context.custom_config."
    )
    hyperparameters: dict[str, JsonValue] | None = None
    """They come from the Trainer's input of that name.

    A field without a description has no flag.
    """

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        if self.class_weight and not self.label_key:
            raise InputError("class weights go by the label; give label_key (--label-key) too")
        return self

    @property
    def label_keys(self) -> list[str]:
        return _features_in(self.label_key)

    @property
    def target_keys(self) -> list[str]:
        """Return the features that training reads and the model must not see."""
        return [*self.label_keys, *_features_in(self.sample_weight_key)]


OPTION_GROUPS: dict[str, type[Settings]] = {
    "distribution": Distribution,
    "checkpoints": Checkpoints,
    "recovery": Recovery,
    "diagnostics": Diagnostics,
    "packing": Packing,
}
"""They have these names in the job spec and among the Trainer's arguments."""


def split_evenly(total: int, parts: int) -> list[range]:
    """Cut `range(total)` into consecutive parts whose sizes differ by at most one."""
    edges = [-(-total * part // parts) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def check_batch_split(global_batch_size: int, distribution: Distribution) -> None:
    if global_batch_size < (count := distribution.least_replicas):
        parts, flag = ("shards", "--shards") if distribution.shards else ("replicas", "--workers")
        raise InputError(
            f"global batch size {global_batch_size} is smaller than the {count} {parts}; "
            f"raise --global-batch-size or lower {flag}"
        )


def check_length(steps: int | None, epochs: int | None) -> None:
    if (steps is None) == (epochs is None):
        raise InputError("say how long to train with either steps or epochs, not both or neither")
