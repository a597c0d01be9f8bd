"""What a run holds of one call of `fit`, and how that comes back after a restart."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.training import keras_internals
from tfx_convoy.training.checkpoint.restore import restore_newest_good
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.fit_internals import FitData
from tfx_convoy.training.frontends.program import adapted, data, seeding
from tfx_convoy.training.frontends.program.resume.bookmarks import Bookmarks, Marks
from tfx_convoy.training.frontends.program.resume.fingerprint import (
    STEP,
    Fingerprint,
    differing,
    is_array_like,
)
from tfx_convoy.training.frontends.program.resume.records import Effects, Records
from tfx_convoy.training.frontends.program.resume.rereading import Rereading
from tfx_convoy.training.frontends.program.resume.saved_files import marks_of
from tfx_convoy.training.frontends.program.runners.base import ProgramRunner
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.state.baseline import Changes
from tfx_convoy.training.frontends.program.state.coding import LostError
from tfx_convoy.training.frontends.program.state.program import ProgramState
from tfx_convoy.training.inputs.batches import Batches
from tfx_convoy.training.inputs.feed import UNREPEATABLE
from tfx_convoy.training.loop.hooks import Hooks
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.patching import replacing


@dataclass
class Position:
    """How far a fit has come. A checkpoint holds these fields under their names."""

    epoch: int = 0
    calls: int = 0
    """Those that Keras would have made of its train function in this epoch."""
    checksum: int = 0
    """It covers all batches so far."""
    is_noisy: bool = False
    is_cut: bool = False
    """Whether a callback has ended the epoch early."""
    logs: dict[str, Any] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)


class _AnotherFitError(Exception):
    """The checkpoint is that of another fit. The argument lists the parts that differ."""


class StoredFit:
    """Every worker must make one before any hook has run, and make the same calls."""

    def __init__(
        self, session: Session, hooks: Hooks, given: dict[str, Any], callbacks: list[Any]
    ) -> None:
        self._session, self._hooks, self._model = session, hooks, hooks.state.model
        saver = keras_internals.library_of(self._model).callbacks.ModelCheckpoint
        self._paths = [os.path.abspath(x.filepath) for x in callbacks if isinstance(x, saver)]
        self._reads_arrays = is_array_like(given["x"]) and is_array_like(given["validation_data"])
        self._began_at, self._saves_before = time.time(), len(session.saves.written)
        self._earlier_files: dict[str, str] = {}
        self._fingerprint = Fingerprint(session, self._model, given, callbacks)
        self._records = Records(session, self._fingerprint.parts)
        self._rereading = Rereading(session)
        self._given, self._callbacks = given, callbacks
        self._marks: Marks | None = None
        self._restored: CheckpointId | None = None
        self.is_resuming, self.has_ended = bool(self._records.candidates), self._records.has_ended
        self.skips_data = False
        """Whether the fit has ended, and its data need not be read to know that it is the same."""

    def watching_reads(self) -> contextlib.AbstractContextManager[None]:
        return self._rereading.watching() if self.is_resuming else contextlib.nullcontext()

    @contextlib.contextmanager
    def watching_the_program(self, opened: FitData) -> Iterator[None]:
        """Enter it once Keras has opened the data."""
        session, self._data = self._session, opened
        roots = [data.python_in(self._given[name]) for name in ("x", "validation_data")]
        self.program = ProgramState(session.job.module.paths, self._model, roots, self._callbacks)
        self._bookmarks = Bookmarks(session, opened)
        self._random = seeding.random_state()
        session.files.note_fit()
        with replacing(session, "tracing", self.program.tracing):
            yield

    def add_first_step(self, runner: ProgramRunner, first: Batches) -> None:
        # For arrays that are passed over unread, the first batch stands for their order.
        counts = self._reads_arrays and not first.differ
        self._fingerprint.add_first_step(runner.variables, first.checksums[0] if counts else None)

    def restore(self, step_digest: Callable[[], str]) -> Position:
        """Call it at the first batch, so that another fit's state is found out early."""
        session, state = self._session, self._hooks.state

        def prepare(encoded: plain_data.Encoded) -> None:
            saved = plain_data.decode(encoded)
            if not (others := differing(saved["fingerprint"], self._fingerprint.parts)):
                self._hooks.repeat_changes(saved["changes"])
                others = differing(saved["fingerprint"], {STEP: step_digest()})
            if others:
                raise _AnotherFitError(others)
            session.agent.enter("restoring")

        session.agent.enter("restoring")
        try:
            self._restored, encoded = restore_newest_good(
                state,
                session.workers,
                session.run,
                self._records.candidates,
                session.agent.notice,
                prepare,
                memory=session.memory,
                through_chief=session.job.reads_through_chief,
            )
        except _AnotherFitError as error:
            self._records.discard(*error.args)
            session.start_over()
        self._saved = saved = plain_data.decode(encoded)
        # On its way to the position, validation resets the metrics.
        self._values = state.snapshot()
        self.skips_data = self.has_ended and self._reads_arrays and "data" in saved["fingerprint"]
        self._position = Position(**{x.name: saved[x.name] for x in dataclasses.fields(Position)})
        return self._position

    def marks_to_seek(self) -> Marks | None:
        """Return them if the data is known to be the stored fit's without reading it again."""
        session, saved, restored = self._session, self._saved, self._restored
        assert restored
        marks: Marks | None = saved.get("bookmarks")
        is_known = False
        if marks and session.is_chief and self._bookmarks.fit(marks):
            parts = self._fingerprint.parts
            is_known = self._reads_arrays or self._rereading.is_unchanged(restored, saved, parts)
        self._marks = marks if session.workers.broadcast(np.array(is_known)) else None
        if self._marks:
            self._bookmarks.open_validation(self._marks)
        else:
            self.program.note_first_step(self._variables())
        return self._marks

    def end_resume(self, reached: Position) -> Position:
        """Return only if the data is the stored fit's, but for any noise."""
        session, saved, model, restored = self._session, self._saved, self._model, self._restored
        assert restored
        is_noisy = reached.is_noisy or saved["is_noisy"]
        is_noisy |= not self._marks and self._check_data(restored, reached)
        for variable, value in zip(self._hooks.state.variables, self._values, strict=True):
            variable.assign(value)
        del self._values
        model.history.epoch, model.history.history = saved["epochs"], saved["history"]
        model.stop_training = saved["stop"]
        self._began_at = min(self._began_at, saved["began_at"])
        adapted.normalize_as_chief(model, session.workers)
        self._bring_back_the_program()
        if self._marks:
            self._bookmarks.seek(self._marks, has_ended=self.has_ended)
        # A generator that has drawn from them may have read ahead, and would be set back.
        if self.has_ended or self._marks or seeding.is_state(self._random):
            seeding.set_random_state(saved["random"])
        session.step = restored.step
        if self.has_ended:
            self._records.note_end(restored)
            session.saved_files.note_end(self._earlier_files)
        return dataclasses.replace(self._position, is_noisy=is_noisy)

    def _bring_back_the_program(self) -> None:
        """If that fails on any worker, the program starts over, and the fit is trained again."""
        session, saved, lost = self._session, self._saved, ""
        changes, effects = saved.get("program"), saved["effects"]
        but = self.program.is_own if changes else None
        self._hooks.callbacks.recall(saved, has_ended=self.has_ended, but=but)
        try:
            moves = dict(zip(effects["paths"] or (), self._paths, strict=False))
            self._earlier_files = session.saved_files.bring_back(
                effects["files"], self._records.replaced_files, moves
            )
            if changes:
                session.files.bring_back(saved["own_files"])
                is_replayed = not (self._marks or self.has_ended)
                variables = self._variables()
                self.program.restore(
                    changes, variables, is_chief=session.is_chief, is_replayed=is_replayed
                )
                self.program.traced_with = saved["traced_with"]
        except LostError as error:
            lost = str(error)
        session.agent.enter("waiting")
        if len(ranks := np.flatnonzero(session.workers.all_gather(np.array(bool(lost))))):
            lost = broadcast_bytes(session.workers, lost.encode(), ranks[0]).decode()
            self._records.discard_for(lost)
            session.start_over()

    def _variables(self) -> list[Any]:
        return [each.value for each in self._hooks.state.variables]

    def _check_data(self, restored: CheckpointId, reached: Position) -> bool:
        """Tell whether it differs by noise."""
        session, finding = self._session, ""
        if session.is_chief:
            checksum = self._saved["checksum"] if self.skips_data else reached.checksum
            given = restored, self._saved, self._fingerprint.parts, checksum
            finding = self._rereading.judge(*given, is_noisy=reached.is_noisy)
        finding = broadcast_bytes(session.workers, finding.encode()).decode()
        if finding == "changed":
            self._records.discard(["data"])
        if finding in ("changed", "read again"):
            session.start_over()
        if finding == "noise" and session.is_chief:
            session.agent.notice(UNREPEATABLE)
        return finding == "noise"

    def begin_saving(self) -> Saver | None:
        self._bookmarks.warn()
        return self._records.begin_saving(self._hooks.state, self._restored)

    def remembered(self, position: Position, runner: ProgramRunner) -> plain_data.Encoded:
        """Return what a checkpoint holds in the middle of the fit."""
        feed = self._data.feed
        with feed.between_reads():
            moment = self._hooks.calls, position.epoch, feed.has_state and self._session.step
            changes = self.program.changes(self._variables(), moment)
            files = dict.fromkeys(self._files(), "")
            effects = Effects(files=files, paths=self._paths, are_lost=False)
            return self._notes(position, runner, effects, changes, self._bookmarks.marks(moment))

    def _notes(
        self,
        position: Position,
        runner: ProgramRunner,
        effects: Effects,
        changes: Changes,
        marks: Marks | None,
    ) -> plain_data.Encoded:
        history = self._model.history
        if changes["lost"]:
            self._records.warn_of(changes["lost"])
        notes = self._hooks.callbacks.remembered(but=self.program.is_own) | vars(position)
        notes |= {
            "fingerprint": self._fingerprint.parts | {STEP: runner.digest},
            "began_at": self._began_at,
            "effects": effects,
            "program": changes,
            "traced_with": self.program.traced_with,
            "bookmarks": None if changes["replayed"] else marks,
            "own_files": self._session.files.remembered(),
            "stop": bool(self._model.stop_training),
            "epochs": list(history.epoch),
            "history": {k: v for k, v in history.history.items() if plain_data.is_plain(v)},
            "random": seeding.random_state(),
        }
        # The program's callbacks may change their arrays while a save goes on.
        tree, arrays = plain_data.encode(notes)
        return plain_data.Encoded(tree, [array.copy() for array in arrays])

    def save_end(self, position: Position, runner: ProgramRunner) -> None:
        def remembered() -> plain_data.Encoded:
            self._session.saved_files.note_end(marks := marks_of(self._files()))
            changes = self.program.changes_at_the_end(self._variables())
            effects = Effects(files=marks, paths=self._paths, are_lost=bool(changes["lost"]))
            return self._notes(position, runner, effects, changes, self._bookmarks.at_the_end())

        self._records.save_end(remembered)

    def _files(self) -> list[str]:
        """List those that have been saved during this fit, also before a restart."""
        return [*self._earlier_files, *self._session.saves.written[self._saves_before :]]
