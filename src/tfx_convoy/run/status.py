"""Where a run stands. The agent keeps it current; anyone may read it."""

import time
from typing import Literal

from pydantic import Field, JsonValue

from tfx_convoy.config.placement import Placement
from tfx_convoy.documents import Document, Record, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Failure, Phase, StepSeconds
from tfx_convoy.run.rundir import CheckpointId, Metrics, RunDirectory
from tfx_convoy.storage.lease import POLL_SECONDS, RENEW_SECONDS
from tfx_convoy.system.linux import ProcessIdentity

State = Literal[
    "starting",
    "training",
    "recovering",
    "evaluating",
    "exporting",
    "finished",
    "stopped",
    "failed",
    "interrupted",
]
FINAL_STATES = ("finished", "stopped", "failed", "interrupted")
_SILENT_SECONDS = 5 * RENEW_SECONDS  # It holds for a reader, who takes nothing over.
WARNING = "WARNING: "
"""It begins a notice that is shown wherever the run is."""


class WorkerStatus(Record):
    rank: int
    pid: int
    host: str | None = None
    batch_size: int | None
    phase: Phase
    exit_code: int | None = None


class Restart(Record):
    cause: str
    step: int
    """It is the last step that was reported before the fault."""
    resumed_step: int | None = None
    lost_steps: int | None = None
    recovery_seconds: float | None = None


class Status(Document):
    # 2 adds training_metrics, loop and global_batch_size, and 3 shards and mismatches.
    migrations = (unchanged, unchanged)

    state: State = "starting"
    loop: Literal["model_fn", "fit", "own"] | None = "model_fn"
    """It is what runs the steps. None until a program has shown it."""
    global_batch_size: int | None = None
    step: int = 0
    total_steps: int | None
    """It is None until a run in epochs has counted its records."""
    loss: float | None = None
    metrics: Metrics = Field(default_factory=dict)
    training_metrics: Metrics = Field(default_factory=dict)
    examples_per_second: float | None = None
    elapsed_seconds: float = 0
    lost_seconds: float = 0
    seconds: dict[str, float] = Field(default_factory=dict)
    """They are listed by what the chief was doing. Redone steps are counted in training as well."""
    rank_seconds: list[StepSeconds] = Field(default_factory=list)
    placement: Placement | None = None
    """It is None until the workers have looked at their hardware."""
    workers: list[WorkerStatus] = Field(default_factory=list)
    restart_log: list[Restart] = Field(default_factory=list)
    saved: list[CheckpointId] = Field(default_factory=list)
    """They are remembered here so that a checkpoint whose manifest is lost counts as damaged."""
    notices: list[str] = Field(default_factory=list)
    failure: Failure | None = None
    launch: str | None = None
    """On a cluster, it is the job's name there."""
    faults_in_a_row: int = 0
    """It counts those since the last progress that would outlive a restart."""
    needs_new_ranks: bool = False
    """The failure is one that a restart could mend, but only mpirun or srun can make that."""
    owner: ProcessIdentity = Field(default_factory=ProcessIdentity.own)
    updated_at: float = Field(default_factory=time.time)
    """It is by the owner's clock. That it changes is a sign of life, and its value is none."""

    @property
    def restarts(self) -> int:
        return len(self.restart_log)

    @property
    def warnings(self) -> list[str]:
        return [notice for notice in self.notices if notice.startswith(WARNING)]

    @property
    def counts_steps(self) -> bool:
        return self.loop in ("model_fn", "fit")

    @property
    def goodput(self) -> float | None:
        """Return the share of the run's time that went neither to recovery nor to redone steps."""
        if not self.counts_steps:
            return None
        return max(0, 1 - self.lost_seconds / self.elapsed_seconds) if self.elapsed_seconds else 1

    def has_ended(self) -> bool:
        """Tell whether that is certain.

        The reader must time a silence, since its clock is another.
        """
        return self.state in FINAL_STATES or self.owner.is_known_dead()


def status_of_term(run: RunDirectory, term: int) -> Status | None:
    return run.read_document(rundir.status_file(term), Status, replaceable=True)


def newest_status(run: RunDirectory) -> Status | None:
    statuses = (status_of_term(run, term) for term in reversed(run.terms(".json")))
    return next(filter(None, statuses), None)


def no_run_in(run: RunDirectory) -> InputError:
    return InputError(f"there is no run in {run.root}; give the folder named by --run-dir")


def read_status(run: RunDirectory) -> Status:
    """Return the status as it is now, allowing for an agent that died without a word.

    So it waits for a live run's next write.
    """
    status = first = newest_status(run)
    if not (status and first):
        raise no_run_in(run)
    deadline = time.monotonic() + _SILENT_SECONDS
    while status == first and not status.has_ended() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS if run.is_on_disk else RENEW_SECONDS / 4)
        status = newest_status(run) or first
    if status.state not in FINAL_STATES and (status == first or status.has_ended()):
        status.state = "interrupted"
    status.saved = run.checkpoints()
    return status


def public_fields(status: Status, run: RunDirectory) -> dict[str, JsonValue]:
    """Return what `status --json` prints."""
    internal = {"saved", "owner", "failure", "faults_in_a_row", "needs_new_ranks"}
    return status.model_dump(mode="json", exclude=internal) | {
        "format_version": 1,  # This output only ever gains fields.
        "warnings": [warning.removeprefix(WARNING) for warning in status.warnings],
        "restarts": status.restarts,
        "goodput": status.goodput,
        "checkpoints": [{"step": c.step, "path": run.url(c.folder)} for c in status.saved],
        "error": status.failure.message if status.failure else None,
    }
