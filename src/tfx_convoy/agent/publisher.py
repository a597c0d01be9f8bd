"""Sends the status to the supervisor and the run directory, off the watchdog's thread."""

import time
from collections.abc import Callable
from typing import Self

from tfx_convoy.agent.log_uploader import LogUploader
from tfx_convoy.agent.recorder import StatusRecorder
from tfx_convoy.errors import StorageError, SupersededError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import FINAL_STATES, Status
from tfx_convoy.storage.lease import RENEW_SECONDS
from tfx_convoy.system.latest_only import LatestOnly

_PUBLISH_SECONDS = 0.2


class Publisher:
    """Each write of the status also renews the claim on the run directory."""

    def __init__(
        self,
        run: RunDirectory,
        recorder: StatusRecorder,
        local_folder: str,
        report: Callable[[Status], None],
    ) -> None:
        self._run = run
        self._is_on_disk = run.is_on_disk
        self._recorder = recorder
        self._report = report
        self._writer = LatestOnly(self._write)
        self._logs = LogUploader(run, local_folder)
        self._superseded: SupersededError | None = None
        self._published = self._written = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        status = self._recorder.snapshot()
        if status.state in FINAL_STATES:
            self._logs.close()
            self._writer.offer(status)
            self._writer.close()

    def tick(self) -> None:
        if self._superseded:
            raise self._superseded
        now = time.monotonic()
        if now - self._published < _PUBLISH_SECONDS:
            return
        self._published = now
        status = self._recorder.snapshot()
        self._report(status)
        if self._is_on_disk or now - self._written > RENEW_SECONDS:
            self._written = now
            self._writer.offer(status)
        self._logs.tick()

    def _write(self, status: Status) -> None:
        assert self._run.term
        try:
            self._run.write(rundir.status_file(self._run.term), status.to_bytes())
        except SupersededError as error:
            self._superseded = error
        except StorageError:
            pass  # If the store stays down, the next checkpoint fails and names the cause.
