"""An object store cannot append, so logs are written on the node and copied now and then."""

import contextlib
import time

from tfx_convoy.errors import StorageError, SupersededError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store
from tfx_convoy.system.latest_only import LatestOnly

_UPLOAD_SECONDS = 30.0
_GROWTH = 1.125  # TensorBoard needs whole files; so the copies add up to 9 times the last one


class LogUploader:
    """A log's new bytes go up as a piece of their own. At the end, one file replaces the pieces."""

    def __init__(self, run: RunDirectory, local_folder: str) -> None:
        self._run = run
        self._local = Store(local_folder)
        self._thread: LatestOnly[bool] = LatestOnly(lambda is_last: self.upload(is_last=is_last))
        self._uploaded = time.monotonic()
        self._sent: dict[str, int] = {}
        self._pieces: dict[str, list[str]] = {}
        self._inherited: dict[str, int] | None = None

    def tick(self) -> None:
        if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
            self._uploaded = time.monotonic()
            self._thread.offer(False)

    def close(self) -> None:
        self._thread.offer(True)
        self._thread.close()

    def upload(self, *, is_last: bool) -> None:
        if self._local.root == self._run.root:
            return
        with contextlib.suppress(StorageError, SupersededError):
            if self._inherited is None:  # This node may replace another, and inherits from that.
                logs = self._run.logs().items()
                self._inherited = {name: max(p.stop for p in log) for name, log in logs}
            self._run.at_once(lambda item: self._add(*item, is_last), self._sizes(rundir.LOGS))
            for name, size in self._sizes(rundir.TENSORBOARD):
                if size > self._sent.get(name, 0) * (1 if is_last else _GROWTH):
                    self._run.copy_from(self._local, name, name)
                    self._sent[name] = size

    def _sizes(self, folder: str) -> list[tuple[str, int]]:
        return [(f"{folder}/{file}", size) for file, size in self._local.files(folder).items()]

    def _add(self, name: str, size: int, is_last: bool) -> None:
        sent, before = self._sent.get(name), (self._inherited or {}).get(name, 0)
        pieces = self._pieces.setdefault(name, [])
        if is_last and not before and (pieces or size != sent):
            self._run.copy_from(self._local, name, name)
            self._run.at_once(self._run.delete_file, pieces)
        elif size != sent:
            piece = rundir.log_piece(name, before + (sent or 0))
            self._run.write(piece, *self._local.read_ranges([(name, sent or 0, size)]))
            pieces += [piece] if piece != name else []
        self._sent[name] = size
