"""Where a replay has read other batches than the fit was trained on, tells noise from new data."""

import contextlib
import os
import threading
from typing import Any, Literal

from tfx_convoy.documents import Document
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.run.status import status_of_term
from tfx_convoy.training.frontends.program.resume.fingerprint import SOURCE, STATISTICS, Parts
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.process.reads import watching_reads

Finding = Literal["same", "noise", "changed", "read again"]


class Reading(Document):
    """What a replay has read on its way to a stored state."""

    state: list[int]
    content: list[str | int]


class Rereading:
    """For the chief. Data counts as noise only if two readings differ, and its source does not."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._newest_file = 0.0

    def watching(self) -> contextlib.AbstractContextManager[None]:
        agent = self._session.agent

        def note(path: str) -> None:
            # Hooks run on the main thread too, and what they read is no data.
            is_main = threading.current_thread() is threading.main_thread()
            is_data = not is_main or agent.is_reading or agent.phase == "building"
            with contextlib.suppress(OSError):
                if is_data and os.path.isfile(path):
                    self._newest_file = max(self._newest_file, os.path.getctime(path))

        return watching_reads(self._session.assignment, note)

    def is_unchanged(self, state: CheckpointId, saved: dict[str, Any], now: Parts) -> bool:
        """Tell whether the data's definition, and each file that is known of it, is as it was."""
        then = now | saved["fingerprint"]
        is_same = all(then.get(part) == now.get(part) for part in (SOURCE, STATISTICS))
        is_old = self._newest_file <= saved["began_at"]
        return is_same and is_old and not self._has_finished_since(state)

    def judge(
        self,
        state: CheckpointId,
        saved: dict[str, Any],
        now: Parts,
        checksum: int,
        *,
        is_noisy: bool,
    ) -> Finding:
        """`is_noisy` says that the workers have just read different batches."""
        then = now | saved["fingerprint"]
        content = [checksum, now[STATISTICS]]
        if content == [saved["checksum"], then[STATISTICS]]:
            return "same"
        is_new = then.get(SOURCE) != now.get(SOURCE) or self._newest_file > saved["began_at"]
        if is_new or self._has_finished_since(state):
            return "changed"
        if is_noisy or saved["is_noisy"]:
            return "noise"
        run, name = self._session.run, f"{rundir.FITS}/{self._session.fits:06d}/reading.json"
        earlier = run.read_document(name, Reading, replaceable=True)
        if earlier and earlier.state == [*state.age]:
            return "changed" if earlier.content == content else "noise"
        run.write(name, Reading(state=[*state.age], content=content).to_bytes())
        return "read again"

    def _has_finished_since(self, state: CheckpointId) -> bool:
        """No progress is at stake then, and a source that we cannot see may well have changed."""
        terms = range(state.term, self._session.assignment.term)
        statuses = (status_of_term(self._session.run, term) for term in terms)
        return any(status and status.state == "finished" for status in statuses)
