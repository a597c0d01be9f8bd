"""Works out where training ends, and where it pauses to evaluate."""

from dataclasses import dataclass
from typing import Self

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import RunDirectory


@dataclass(frozen=True)
class EpochSchedule:
    """An epoch is `eval_every_steps` steps, or without that one pass over the data."""

    last_step: int
    batch_size: int
    epoch_examples: int

    @classmethod
    def of(cls, job: JobSpec, train_records: int) -> Self:
        batch_size, every = job.training.global_batch_size, job.training.eval_every_steps
        last_step = job.steps or -(-(job.epochs or 0) * train_records // batch_size)
        return cls(last_step, batch_size, every * batch_size if every else train_records)

    def epochs_done(self, step: int) -> int:
        return step * self.batch_size // self.epoch_examples

    def ends_epoch(self, step: int) -> bool:
        return step > 0 and self.epochs_done(step) > self.epochs_done(step - 1)

    def epoch_start(self, step: int) -> int:
        """Return the steps that were done when the epoch of the next one began."""
        return -(-self.epochs_done(step) * self.epoch_examples // self.batch_size)

    def next_epoch_end(self, step: int) -> int:
        return -(-(self.epochs_done(step) + 1) * self.epoch_examples // self.batch_size)


def known_last_step(job: JobSpec, run: RunDirectory) -> int | None:
    """Return None for a job in epochs whose records have not been counted yet."""
    if job.steps:
        return job.steps
    manifests = [run.pack_manifest("train", index) for index in range(len(job.train_files))]
    counts = [sum(manifest.part_records) for manifest in manifests if manifest]
    return EpochSchedule.of(job, sum(counts)).last_step if len(counts) == len(manifests) else None


def overshoot(run: RunDirectory, step: int, last_step: int) -> str:
    return (
        f"{run.root} is already at step {step}, past the {last_step} asked for; "
        "raise --steps or --epochs, or use a new run directory"
    )
