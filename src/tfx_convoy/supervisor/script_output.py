"""Shows what a script prints on the chief, from its log, and so on any launcher."""

import codecs
import contextlib
import re
import time
from typing import IO

from tfx_convoy.errors import StorageError
from tfx_convoy.run import rundir
from tfx_convoy.storage import Store

_OUTPUT_LOG = re.compile(r"term-(\d+)-output\.log")
_SECONDS_BETWEEN_LISTINGS = 5.0  # on an object store


class ScriptOutput:
    def __init__(self, run_dir: str, terminal: IO[str]) -> None:
        self._run = Store(run_dir)
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_in_line = False
        self._due_at = 0.0
        self._shown = self._sizes()

    def show(self, *, is_last: bool = False) -> None:
        if is_last or self._run.is_local or time.monotonic() > self._due_at:
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
            with contextlib.suppress(StorageError):
                for term, size in sorted(self._sizes().items()):
                    self._show(term, self._shown.get(term, 0), size)
        if is_last:
            self.end_line()

    def end_line(self) -> None:
        if self._is_in_line:
            self._write("\n")

    def _show(self, term: int, start: int, end: int) -> None:
        if start < end:
            (data,) = self._run.read_ranges([(rundir.output_log(term), start, end)])
            self._shown[term] = end
            self._write(self._decoder.decode(data))

    def _write(self, text: str) -> None:
        print(text, end="", file=self._terminal, flush=True)
        self._is_in_line = not text.endswith("\n")

    def _sizes(self) -> dict[int, int]:
        """By term. The run itself reports a store that is out of reach."""
        with contextlib.suppress(StorageError):
            files = self._run.files(rundir.LOGS).items()
            return {int(m[1]): size for name, size in files if (m := _OUTPUT_LOG.fullmatch(name))}
        return {}
