"""What a run stores of each `fit`: checkpoints while it goes on, and its end for good."""

import contextlib
from collections.abc import Callable
from typing import Literal, TypedDict

from tfx_convoy.run import events
from tfx_convoy.run.rundir import CheckpointId, FitEnd
from tfx_convoy.storage.permissions import PRIVATE
from tfx_convoy.training.checkpoint.format import read_manifest
from tfx_convoy.training.checkpoint.memory import InMemory
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program.resume.fingerprint import Parts, differing
from tfx_convoy.training.frontends.program.resume.saved_files import Marks
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.step.state import State

Course = Literal["train", "resume", "pass over", "repeat"]
"""To repeat a finished fit is to train it for its hooks' sake, and to store nothing of it."""


class Effects(TypedDict):
    """What a fit's hooks have done outside the state that is saved."""

    files: Marks
    """Those that they have saved. The marks are empty until the fit has ended."""
    paths: list[str] | None
    """Where they were told to save, if that is known."""
    are_lost: bool
    """Whether they have changed something that only running them again brings back."""


class Records:
    """Every worker must make one for each fit, and make the same calls."""

    def __init__(self, session: Session, fingerprint: Parts) -> None:
        self._session = session
        self._fit = session.fits
        self._saver: Saver | None = None
        own = (each for each in session.ends if each.fit == self._fit)
        self._ends: list[CheckpointId] = sorted(own, key=lambda each: each.age)
        verdict = self._judge(fingerprint) if session.is_chief else None
        sent = broadcast_bytes(session.workers, plain_data.to_bytes(verdict))
        self.course: Course
        self.course, self.replaced_files, session.step = plain_data.from_bytes(sent)
        self.has_ended = self.course == "pass over"
        self.candidates = {"pass over": self._ends, "resume": session.candidates}.get(
            self.course, []
        )
        if self.course == "train":
            self._set_aside([*self._ends, *session.candidates])

    def _judge(self, fingerprint: Parts) -> tuple[Course, list[str], int]:
        """Return what to do, the saved files that need their copies, and the step to count from."""
        session, others, is_repeated = self._session, [], False
        if self._ends:
            saved, effects = self._notes_of(self._ends)
            if not (others := differing(saved, fingerprint)):
                replaced = session.saved_files.replaced_among(effects["files"])
                if replaced is not None and not effects["are_lost"]:
                    return "pass over", replaced, session.step
                self._tell("is trained again, since what its callbacks did cannot be brought back")
                if session.candidates:  # which are a later fit's, and stay
                    return "repeat", [], session.step
                is_repeated = True
        if session.candidates:
            saved, effects = self._notes_of(session.candidates)
            others = differing(saved, fingerprint)
            if effects["files"].keys() & session.saves.written:
                others = [*others, "saved files"]
            if not others:
                return "resume", [], session.step
        if "initial state" in others and session.saves.loads and not self._fit:
            session.agent.notice(
                "The program has loaded a state of its own, and goes on from that. Without such "
                "code, the run would resume it with the very same bits."
            )
            return "train", [], max(each.step for each in [*session.ends, *session.candidates])
        if others and not is_repeated:
            self.tell_of(others)
        return "train", [], session.step

    def _notes_of(self, candidates: list[CheckpointId]) -> tuple[Parts, Effects]:
        """From the newest manifest. With none, the restore finds out whose state it is."""
        for each in (each for each in reversed(candidates) if not isinstance(each, InMemory)):
            with contextlib.suppress(DamagedCheckpointError):
                notes = read_manifest(self._session.run, each).callbacks
                return plain_data.entry(notes, "fingerprint"), plain_data.entry(notes, "effects")
        return {}, Effects(files={}, paths=None, are_lost=False)

    def _tell(self, fact: str) -> None:
        if self._session.is_chief:
            self._session.agent.notice(f"Fit {self._fit + 1} {fact}.")

    def tell_of(self, others: list[str]) -> None:
        self._tell(
            f"has other settings or data than the stored one (it differs in: {', '.join(others)}), "
            "so it starts from its beginning. The stored one is set aside"
        )

    def discard(self, others: list[str]) -> None:
        """For a record that has turned out to be another fit's only while it was restored."""
        self.tell_of(others)
        self._set_aside_from_here()

    def warn_of(self, lost: str) -> None:
        self._tell(f"cannot be resumed, since its hooks change {lost}, which cannot be saved")

    def discard_for(self, lost: str) -> None:
        self._tell(f"is trained again, since {lost} cannot be brought back")
        self._set_aside_from_here()

    def _set_aside_from_here(self) -> None:
        # Each of the later fits could cost another start of the program.
        later = [each for each in self._session.ends if each.fit > self._fit]
        self._set_aside([*self.candidates, *later])

    def _set_aside(self, states: list[CheckpointId]) -> None:
        session = self._session
        has_candidates = any(each in session.candidates for each in states)
        if session.is_chief and states:
            session.agent.enter("saving")
            session.agent.send(events.SetAside())
            for each in (each for each in states if not isinstance(each, InMemory)):
                session.run.set_aside(each)
        session.agent.enter("waiting")
        session.workers.barrier()
        if has_candidates:
            session.candidates, session.kept = [], []
            session.memory.forget()

    def begin_saving(self, state: State, restored: CheckpointId | None) -> Saver | None:
        session = self._session
        if self.course == "repeat":
            return None
        given = session.memory, session.workers, session.agent, restored
        # A shuffle's buffer holds training records, and the rights of their source are not known.
        self._saver = Saver(session.assignment, state, *given, mode=PRIVATE)
        if self._saver.checkpointer:
            session.kept = self._saver.checkpointer.kept or session.kept
        session.candidates = []
        session.begin_counting()
        return self._saver

    def save_end(self, remembered: Callable[[], plain_data.Encoded]) -> None:
        session, given = self._session, self._session.assignment
        if self._saver and self._saver.keeper:
            self._saver.keeper.compare(session.step)
        if self._saver and self._saver.checkpointer:
            end = FitEnd(fit=self._fit, step=session.step, term=given.term, attempt=given.attempt)
            self._saver.checkpointer.save_aside(end, remembered())
            self._set_aside_own_ends()
            self.note_end(end)
            kept = session.kept
            session.agent.send(
                events.Saved(step=end.step, kept=kept, stall_seconds=0, write_seconds=0)
            )

    def _set_aside_own_ends(self) -> None:
        """A program that skips finished work may have resumed a later fit in their place."""
        for each in self._ends if self.course == "resume" else ():
            self._session.run.set_aside(each)

    def note_end(self, end: CheckpointId) -> None:
        self._session.kept = [CheckpointId(step=end.step, term=end.term, attempt=end.attempt)]
