"""What a run stores of each `fit`: checkpoints while it goes on, and its end for good."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_convoy.documents import Document
from tfx_convoy.run import events, rundir
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.checkpoint.keeper import Keeper
from tfx_convoy.training.fit import adapted
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.model import changes, plain_data
from tfx_convoy.training.reduce.reducer import broadcast_bytes
from tfx_convoy.training.step.state import State

_START = f"{rundir.FITS}/start.json"


def _folder(fit: int) -> str:
    return f"{rundir.FITS}/{fit:06d}"


class FitEnd(CheckpointId):
    fit: int

    @property
    def folder(self) -> str:
        return f"{_folder(self.fit)}/{super().folder}"


class Start(Document):
    """Of the first fit, by which to tell a program that has resumed by itself."""

    weights_sha256: str
    initial_epoch: int
    loads: int
    step: int = 0


def settle_start(session: Session, model: Any, initial_epoch: int, loads: int) -> None:
    """If the program has loaded other weights than last time, its later fits are others too."""
    run, has_resumed = session.run, False
    if session.is_chief:
        digest, weights = hashlib.sha256(), model.trainable_weights if model.built else []
        for weight in weights:
            digest.update(np.asarray(weight.numpy()).tobytes())
        now = Start(weights_sha256=digest.hexdigest(), initial_epoch=initial_epoch, loads=loads)
        if before := run.read_document(_START, Start):
            now.step = before.step
            has_resumed = bool(loads) and (now != before or not weights)
        if has_resumed:
            now.step = max([now.step, *(each.step for each in session.candidates)])
            _delete_from(run, 0)
            session.agent.notice(
                "The program has loaded a state of its own, and goes on from that. Without such "
                "code, the run would resume it with the very same bits."
            )
        if has_resumed or not before:
            run.write(_START, now.to_bytes())
        session.step = now.step
    session.agent.enter("waiting")
    session.step = int(session.workers.broadcast(np.array(session.step)))


def _delete_from(run: RunDirectory, fit: int) -> None:
    """The newest first, so that a kill leaves no gap."""
    for folder in (rundir.CHECKPOINTS, rundir.SPLIT_CHECKS):
        run.delete_folder(folder)
    for name in sorted(filter(str.isdecimal, run.children(rundir.FITS)), reverse=True):
        if int(name) >= fit:
            run.delete_folder(_folder(int(name)))


def settings_of(model: Any, epochs: int) -> int:
    """A checksum of the numbers that tell one fit from another, such as a search's trials."""
    numbers = [
        value for value in changes.python_values(model, []) if type(value[1]) in (int, float)
    ]
    rate = getattr(model.optimizer, "learning_rate", None)
    rate = float(np.asarray(rate)) if hasattr(rate, "numpy") else None
    return zlib.crc32(repr([numbers, rate, epochs, adapted.vocabularies(model)]).encode())


class Records:
    """Every worker must make one for each fit."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._fit = session.fits
        self._checkpointer: Checkpointer | None = None
        ends = []
        if session.is_chief:
            found = RunDirectory(session.run.url(_folder(self._fit))).checkpoints()
            ends = [each.model_dump() for each in found]
        ends = plain_data.from_bytes(broadcast_bytes(session.workers, plain_data.to_bytes(ends)))
        self.has_ended = bool(ends)
        self.candidates: list[CheckpointId] = [FitEnd(fit=self._fit, **each) for each in ends]
        if not ends:
            self.candidates = [each for each in session.candidates if each.step > session.step]

    def forget(self) -> None:
        """The program has skipped or changed something, so this is not the recorded fit."""
        session = self._session
        self.has_ended, self.candidates = False, []
        if session.is_chief:
            _delete_from(session.run, self._fit)
            session.agent.notice(
                f"Fit {self._fit + 1} has other settings or data than before the restart, so it "
                "starts from its beginning."
            )
        session.workers.barrier()  # all have read it
        session.memory.forget()

    def begin_saving(self, state: State, restored: CheckpointId | None) -> None:
        session, given = self._session, self._session.assignment
        self._keeper = Keeper(given, state, session.memory, session.workers, session.agent)
        if session.is_chief:
            self._checkpointer = Checkpointer(
                state,
                session.run,
                session.job.checkpoints,
                session.agent.send,
                attempt=given.attempt,
                restored=restored,
                seconds_between_faults=given.seconds_between_faults,
            )
            session.kept = self._checkpointer.kept or session.kept
        session.candidates = []

    def keep(self, remembered: Callable[[], dict[str, Any]], *, is_leaving: bool) -> bool:
        """After a call. Tell whether to save, which only a state that all agree on may be."""
        step = self._session.step
        if not (is_leaving or self._keeper.is_due(step)):
            return False
        self._keeper.keep(step, lambda: plain_data.encode(remembered()), shows=is_leaving)
        return is_leaving or bool(self._checkpointer and self._checkpointer.is_due(step))

    def save(self, remembered: dict[str, Any], *, waits: bool) -> None:
        if self._checkpointer:
            self._checkpointer.save(self._session.step, _copied(remembered))
            if waits:
                self._checkpointer.wait()

    def save_end(self, remembered: dict[str, Any]) -> None:
        session, given = self._session, self._session.assignment
        self._keeper.compare(session.step)
        if self._checkpointer:
            end = FitEnd(fit=self._fit, step=session.step, term=given.term, attempt=given.attempt)
            self._checkpointer.save_aside(end, _copied(remembered))
            self.note_end(end)
            kept = session.kept
            session.agent.send(
                events.Saved(step=end.step, kept=kept, stall_seconds=0, write_seconds=0)
            )

    def note_end(self, end: CheckpointId) -> None:
        self._session.kept = [CheckpointId(step=end.step, term=end.term, attempt=end.attempt)]


def _copied(remembered: dict[str, Any]) -> plain_data.Encoded:
    """The program's callbacks may change their arrays while the save goes on."""
    tree, arrays = plain_data.encode(remembered)
    return plain_data.Encoded(tree, [array.copy() for array in arrays])
