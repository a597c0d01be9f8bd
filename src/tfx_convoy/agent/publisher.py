"""Sends the status to the supervisor and the run directory, off the watchdog's thread."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from tfx_convoy.agent.recorder import StatusRecorder
from tfx_convoy.errors import StorageError, SupersededError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import FINAL_STATES, Status
from tfx_convoy.storage import Store
from tfx_convoy.storage.lease import RENEW_SECONDS

_PUBLISH_SECONDS = 0.2
_UPLOAD_SECONDS = 30.0

T = TypeVar("T")


class LatestOnly(Generic[T]):
    """Hands values to a slow consumer, and drops those that a newer one overtakes."""

    def __init__(self, consume: Callable[[T], None]) -> None:
        self._consume = consume
        self._waiting: list[T] = []
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def offer(self, value: T) -> None:
        with self._changed:
            self._waiting = [value]
            self._changed.notify()

    def close(self) -> None:
        """Wait until the last value has been consumed."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                value = self._waiting.pop()
            self._consume(value)


class LogUploader:
    """An object store cannot append, so logs are written on the node and copied now and then."""

    def __init__(self, run: RunDirectory, local_folder: str) -> None:
        self._run = run
        self._local = Store(local_folder)
        self._thread: LatestOnly[None] = LatestOnly(lambda _: self._upload())
        self._uploaded = time.monotonic()
        self._sizes: dict[str, int] = {}

    def tick(self) -> None:
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            self._thread.offer(None)

    def close(self) -> None:
        self._thread.offer(None)
        self._thread.close()

    def _upload(self) -> None:
        if self._run.is_local:
            return
        with contextlib.suppress(StorageError, SupersededError):
            for folder in (rundir.LOGS, rundir.TENSORBOARD):
                for file, size in self._local.files(folder).items():
                    name = f"{folder}/{file}"
                    if self._sizes.get(name) != size:
                        self._run.copy_from(self._local, name, name)
                        self._sizes[name] = size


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
        if self._run.is_local or now - self._written > RENEW_SECONDS:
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
            pass  # if the store stays down, the next checkpoint fails and names the cause
