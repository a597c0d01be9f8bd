"""Shows what a script prints on the chief, from its log, and so on any launcher."""

import codecs
import contextlib
import re
import time
from typing import IO

from tfx_convoy.errors import StorageError
from tfx_convoy.run import rundir

_OUTPUT_LOG = re.compile(rf"{rundir.LOGS}/term-(\d+)-output\.log")
_SECONDS_BETWEEN_LISTINGS = 5.0  # This holds on an object store.


class ScriptOutput:
    def __init__(self, run_dir: str, terminal: IO[str]) -> None:
        self._run = rundir.RunDirectory(run_dir)
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_in_line = False
        self._due_at = 0.0
        self._shown = {term: max(p.stop for p in log) for term, log in self._logs().items()}

    def show(self, *, is_last: bool = False) -> None:
        if is_last or self._run.is_on_disk or time.monotonic() > self._due_at:
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
            with contextlib.suppress(StorageError):
                for term, log in sorted(self._logs().items()):
                    self._show(term, log)
        if is_last:
            self.end_line()

    def end_line(self) -> None:
        if self._is_in_line:
            self._write("\n")

    def _show(self, term: int, log: list[rundir.LogPiece]) -> None:
        start = self._shown.get(term, 0)
        if data := self._run.read_log(log, start):
            self._shown[term] = start + len(data)
            self._write(self._decoder.decode(data))

    def _write(self, text: str) -> None:
        print(text, end="", file=self._terminal, flush=True)
        self._is_in_line = not text.endswith("\n")

    def _logs(self) -> dict[int, list[rundir.LogPiece]]:
        """Return them by term. The run itself reports a store that is out of reach."""
        with contextlib.suppress(StorageError):
            logs = self._run.logs().items()
            return {int(m[1]): log for name, log in logs if (m := _OUTPUT_LOG.fullmatch(name))}
        return {}
