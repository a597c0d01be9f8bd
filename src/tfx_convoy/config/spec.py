"""A job spec holds all that a worker is told."""

import hashlib
import json
from typing import Self

from pydantic import Field, JsonValue, model_validator

from tfx_convoy import storage
from tfx_convoy.config import secrecy
from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.config.data_files import DataFile, Split
from tfx_convoy.config.migrations import JOB_MIGRATIONS
from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.config.options import (
    BATCH_AXIS,
    NODE_GRACE_SECONDS,
    Checkpoints,
    Count,
    Diagnostics,
    Distribution,
    Packing,
    Recipe,
    Recovery,
    check_batch_split,
    check_length,
    split_evenly,
)
from tfx_convoy.config.run_fn import RunFn
from tfx_convoy.config.script import Script
from tfx_convoy.documents import Document, Record, Settings
from tfx_convoy.errors import InputError
from tfx_convoy.system import mpi_launch


class PinnedInput(Record):
    """A file or folder, with a digest of its content."""

    url: str
    digest: str

    @classmethod
    def of(cls, kind: str, url: str | None) -> Self | None:
        if url is None:
            return None
        store = storage.Store(url)
        if not store.exists(""):
            raise InputError(f"the {kind} {url} does not exist; check its path")
        digests = [(name, storage.file_digest(store.url(name))) for name in store.files("") or [""]]
        return cls(url=store.root, digest=hashlib.sha256(json.dumps(digests).encode()).hexdigest())


class JobSpec(Settings, Document):
    migrations = JOB_MIGRATIONS

    run_dir: str
    module: ModuleSources
    train_files: list[DataFile] = Field(default_factory=list)
    eval_files: list[DataFile] = Field(default_factory=list)
    schema_file: PinnedInput | None = None
    transform_graph: PinnedInput | None = None
    base_model: PinnedInput | None = None
    recipe: Recipe | None = None
    run_fn: RunFn | None = None
    script: Script | None = None
    """A job has one of these three. A recipe is for the module's model_fn."""
    steps: Count | None = None
    epochs: Count | None = None
    eval_steps: Count | None = None
    distribution: Distribution = Field(default_factory=Distribution)
    checkpoints: Checkpoints = Field(default_factory=Checkpoints)
    recovery: Recovery = Field(default_factory=Recovery)
    diagnostics: Diagnostics = Field(default_factory=Diagnostics)
    packing: Packing = Field(default_factory=Packing)
    mix_keys: dict[Split, list[int]] = Field(default_factory=dict)
    """Each data file's packed copy is shuffled with this key. By default all are 0."""
    cluster: AnyCluster | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if [self.recipe, self.run_fn, self.script].count(None) != 2:
            raise InputError("a job needs either a recipe or a run_fn or a script")
        if not (self.script or self.train_files):
            raise InputError("there are no train files; give --train")
        if self.recipe and not self.distribution.share_fit:
            raise InputError("share_fit is for a script or a run_fn; leave out --no-share-fit")
        if not self.recipe and self.packing != Packing():
            raise InputError("a run_fn reads its data by itself; leave out the packing options")
        if not self.recipe and self.distribution.update == "sliced":
            raise InputError("--update sliced needs a model_fn; leave it out")
        if not self.recipe and self.has_external_ranks:
            raise InputError(
                "a script or a run_fn may have to start over, which ranks of your own mpirun or "
                "srun cannot; leave --strategy at auto"
            )
        if self.packing.cache_size_gb and not self.packing.cache_dir:
            raise InputError("a cache size is set, but there is no cache; give --cache-dir too")
        if self.eval_steps and not self.eval_files:
            raise InputError("eval steps are set, but there is no eval data; give --eval too")
        if self.recipe:
            check_length(self.steps, self.epochs)
            check_batch_split(self.recipe.global_batch_size, self.distribution)
        elif self.distribution.is_on_mesh:
            self._check_program_on_mesh()
        elif self.script and self.script.is_on_jax:
            raise InputError(
                f"strategy {self.distribution.strategy} is TensorFlow's, and the script picks JAX; "
                "leave out --strategy, or choose tpu"
            )
        if self.cluster:
            self.cluster.check_fit(self.distribution)
        elif self.distribution.strategy == "tpu" and self.distribution.workers > 1:
            raise InputError(
                "strategy tpu runs one worker on each host; for a slice of several, give a "
                "--launcher, or else leave out --workers"
            )
        return self

    def _check_program_on_mesh(self) -> None:
        distribution = self.distribution
        if not distribution.share_fit:
            raise InputError(
                f"only a fit that is shared out reaches the devices of strategy "
                f"{distribution.strategy}; leave out --no-share-fit"
            )
        if any(size > 1 for axis, size in (distribution.mesh or {}).items() if axis != BATCH_AXIS):
            raise InputError(
                "only a model module's layout_fn can shard variables; for a script or a run_fn, "
                "leave out --mesh"
            )

    @model_validator(mode="after")
    def _check_min_workers(self) -> Self:
        if not self.distribution.min_workers:
            if self.recovery.node_grace_seconds is not None:
                raise InputError("a grace time is for going on without a node; give --min-workers")
        elif not self.cluster:
            raise InputError(
                "on one machine a lost worker is replaced at once; "
                "leave out --min-workers, or give a --launcher"
            )
        elif self.recipe and self.recipe.rate_scaling != "none" and not self.distribution.shards:
            raise InputError(
                "the learning rate would depend on how many nodes come first; "
                "give --shards, or leave out --rate-scaling"
            )
        return self

    @property
    def pinned_inputs(self) -> dict[str, PinnedInput | None]:
        return {
            "schema": self.schema_file,
            "transform_graph": self.transform_graph,
            "base_model": self.base_model,
        }

    @property
    def goal(self) -> str:
        """Return the length asked for, in words."""
        plural = "s" if self.epochs != 1 else ""
        return f"to step {self.steps}" if self.steps else f"for {self.epochs} epoch{plural}"

    @property
    def splits(self) -> dict[Split, list[DataFile]]:
        return {"train": self.train_files, "eval": self.eval_files}

    @property
    def training(self) -> Recipe:
        """Return the recipe, where the job is known to have one."""
        assert self.recipe
        return self.recipe

    @property
    def program(self) -> RunFn | Script:
        """Return the program, where the job is known to have no recipe."""
        program = self.run_fn or self.script
        assert program
        return program

    @property
    def global_batch_size(self) -> int | None:
        return self.recipe.global_batch_size if self.recipe else None

    @property
    def hyperparameter_values(self) -> dict[str, JsonValue]:
        """KerasTuner's format has them beside the search space."""
        holder = self.recipe or self.run_fn
        given = (holder and holder.hyperparameters) or {}
        return values if isinstance(values := given.get("values"), dict) else given

    def with_hyperparameters(self, hyperparameters: dict[str, JsonValue]) -> Self:
        name = "recipe" if self.recipe else "run_fn"
        changed = getattr(self, name).model_copy(update={"hyperparameters": hyperparameters})
        return self.model_copy(update={name: changed})

    def concealed(self) -> Self:
        """Return the job as it is stored, which is only ever compared and never run."""
        changes = {}
        for part, name, conceal in (
            ("script", "arguments", secrecy.concealed_words),
            ("recipe", "custom_config", secrecy.concealed),
            ("run_fn", "custom_config", secrecy.concealed),
            ("packing", "beam_args", secrecy.concealed),
        ):
            if old := getattr(self, part):
                changes[part] = old.model_copy(update={name: conceal(getattr(old, name))})
        return self.model_copy(update=changes)

    @property
    def has_external_ranks(self) -> bool:
        """Tell whether the user's mpirun or srun has started the ranks, and not an agent."""
        return self.distribution.strategy == "mpi" and mpi_launch.external_rank() is not None

    @property
    def agents(self) -> int:
        if self.cluster is None or self.distribution.strategy == "mpi":
            return 1
        return self.cluster.agents(self.distribution.workers)

    @property
    def least_agents(self) -> int:
        distribution = self.distribution
        return -(-(distribution.min_workers or distribution.workers) // len(self.ranks_of(0)))

    @property
    def node_grace_seconds(self) -> float:
        given = self.recovery.node_grace_seconds
        return NODE_GRACE_SECONDS if given is None else given

    def on_agents(self, count: int) -> Self:
        """Return the job as the workers see it while only so many nodes take part."""
        if count == self.agents:
            return self
        workers = count * len(self.ranks_of(0))
        return self.model_copy(
            update={"distribution": self.distribution.model_copy(update={"workers": workers})}
        )

    @property
    def seconds_for_a_node(self) -> float:
        """Return how long the others wait for one to come."""
        held_back = self.cluster.longest_back_off_seconds if self.cluster else 0
        return self.recovery.startup_timeout_seconds + held_back

    @property
    def reads_through_chief(self) -> bool:
        """Tell whether what all workers need is better passed on than read by each."""
        return bool(self.cluster) or not storage.is_on_disk(self.run_dir)

    def ranks_of(self, agent: int) -> range:
        return split_evenly(self.distribution.workers, self.agents)[agent]

    @property
    def input_urls(self) -> list[str]:
        pinned = [item.url for item in self.pinned_inputs.values() if item]
        return pinned + [file.url for file in self.train_files + self.eval_files]

    @property
    def is_local(self) -> bool:
        places = [self.run_dir, self.packing.cache_dir or "", *self.input_urls]
        return all(map(storage.is_local, places)) and not self.packing.beam_args
