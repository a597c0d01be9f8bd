"""What the supervisor needs from any platform."""

from collections.abc import Iterator
from typing import Protocol

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.status import Status


class SubmittedJob(Protocol):
    @property
    def news(self) -> list[str]:
        """Return what there is to tell of the submission."""

    def follow(self) -> Iterator[Status]:
        """Yield the status as it changes. If the last one is not final, the agent died."""

    def stop(self) -> None:
        """Ask the workers to save and stop. Idempotent, and safe in a signal handler."""

    def kill(self) -> None:
        """End the job at once. Idempotent, and safe in a signal handler."""

    def describe_end(self) -> str:
        """Return why the agent died, once `follow` has ended."""


class Launcher(Protocol):
    def render(self, job: JobSpec) -> str:
        """Return what `submit` would send. Nothing is changed or contacted."""

    def submit(self, job: JobSpec) -> SubmittedJob:
        """Submit the job, or return the one that is already there."""
