"""Runs the agent as a child process on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.status import Status
from tfx_convoy.system import mpi_launch
from tfx_convoy.system.linux import describe_exit


class LocalJob:
    """The status comes through a pipe, so it arrives even when the disk is full."""

    def __init__(self, job: JobSpec) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = ""
        self.news: list[str] = []
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tfx_convoy.agent", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            pass_fds=mpi_launch.launcher_descriptors() if job.has_external_ranks else (),
            # The terminal's Ctrl-C is for the supervisor alone, which turns it into a clean stop.
            start_new_session=True,
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(job.to_bytes())

    def follow(self) -> Iterator[Status]:
        assert self._process.stdout
        with self._errors, self._process:
            try:
                for line in self._process.stdout:
                    if line.endswith(b"\n"):
                        yield Status.model_validate_json(line)
            except BaseException:
                self.kill()
                raise
            self._errors.seek(0)
            self._output = self._errors.read().decode(errors="replace").strip()

    def stop(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._process.kill()

    def describe_end(self) -> str:
        return f"the agent {describe_exit(self._process.wait())}\n{self._output}".strip()


class LocalLauncher:
    def render(self, job: JobSpec) -> str:
        return job.concealed().to_bytes().decode()

    def submit(self, job: JobSpec) -> LocalJob:
        return LocalJob(job)
