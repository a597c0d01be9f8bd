"""One submission of a job to a cluster, as the run directory records it.

The supervisor and the nodes know of each other through these files alone.
"""

import secrets
from typing import Self

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.documents import Document, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.storage import Store

RECORD = "launch.json"
MEETING_POINT = "chief.json"
STOP = "stop"
END = "end.json"


class MeetingPoint(Document):
    """Where the chief's agent listens for the others."""

    hosts: list[str]
    port: int
    token: str


class Launch(Document):
    migrations = (unchanged,)  # 2 keeps out readers that ignore the job's own version

    number: int
    name: str
    """It is the job's name on the platform, by which a later supervisor finds it."""
    job: JobSpec

    @classmethod
    def following(cls, job: JobSpec) -> Self:
        """Return the run's next launch, not yet recorded."""
        number = max(launch_numbers(job.run_dir), default=0) + 1
        return cls(number=number, name=f"convoy-{secrets.token_hex(5)}", job=job)

    @property
    def folder(self) -> Store:
        return _folder(self.job.run_dir, self.number)

    @property
    def command(self) -> list[str]:
        """Return what each node runs."""
        assert self.job.cluster
        join = ["-P", "-m", "tfx_convoy.cli", "join", self.job.run_dir]
        return [self.job.cluster.python, *join, f"--launch={self.number}"]

    def record(self) -> None:
        if not self.folder.create("claim"):
            raise InputError(f"another command is submitting {self.job.run_dir}; run this again")
        self.folder.write(RECORD, self.to_bytes())

    def files(self) -> list[str]:
        """List the folder, since NFS remembers for up to a minute that a name was missing."""
        return self.folder.children("")


def _folder(run_dir: str, number: int) -> Store:
    return Store(f"{run_dir}/{rundir.LAUNCHES}/{number:06d}")


def launch_numbers(run_dir: str) -> list[int]:
    return [int(name) for name in Store(run_dir).children(rundir.LAUNCHES) if name.isdecimal()]


def read_launch(run_dir: str, number: int | None = None) -> Launch | None:
    """Read the newest, unless another is named."""
    numbers = [number] if number else reversed(launch_numbers(run_dir))
    records = (_folder(run_dir, each).read_document(RECORD, Launch) for each in numbers)
    return next(filter(None, records), None)
