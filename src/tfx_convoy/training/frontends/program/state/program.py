"""The state of a program during one fit, as far as its hooks and its data can reach."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training.frontends.program.state.baseline import Baseline, Changes, Scalars, named
from tfx_convoy.training.frontends.program.state.coding import LostError
from tfx_convoy.training.frontends.program.state.holders import Walk


class ProgramState:
    """A fit that has ended is passed over with no hook, and any other calls on_train_begin again.

    So there are two baselines, before that hook and after it.
    """

    def __init__(self, user_files: set[str], model: Any, data: list[Any], hooks: list[Any]) -> None:
        self.traced_with: dict[str, Scalars] = {}
        """By each trace's name, it has the plain values that the trace has seen."""
        self._user_files, self._model, self._data, self._hooks = user_files, model, data, hooks
        self._before = self._after = self._baseline()
        self._latest: tuple[Any, Changes] | None = None

    def _baseline(self) -> Baseline:
        walk = Walk(self._user_files, trained=self._model)
        walk.add("data", self._data)
        of_the_data = {*walk.holders}
        counts = collections.Counter[str]()
        for callback in self._hooks:
            counts[name := type(callback).__name__] += 1
            walk.add(name if counts[name] == 1 else f"{name} {counts[name]}", callback)
        if self._hooks:
            walk.add("model", self._model)
        return Baseline(walk, of_the_data)

    def is_own(self, callback: Any) -> bool:
        return Walk(self._user_files).is_own(type(callback))

    def note_train_begin(self) -> None:
        self._after = self._baseline()

    def note_first_step(self, saved: list[tf.Variable]) -> None:
        """Call it before a replay, so that what tracing has changed is not blamed on the data."""
        self._of_the_first_step = {path for path, _ in self._after.changed(saved)}

    def changes(self, saved: list[tf.Variable], moment: object) -> Changes:
        """The program's code has not run since the last call with an equal `moment`."""
        if not self._latest or self._latest[0] != moment:
            self._latest = moment, self._after.changes(saved)
        return self._latest[1]

    def changes_at_the_end(self, saved: list[tf.Variable]) -> Changes:
        return self._before.changes(saved)

    def restore(
        self, changes: Changes, saved: list[tf.Variable], *, is_chief: bool, is_replayed: bool
    ) -> None:
        """It raises LostError if a replay has changed what a hook can reach as well.

        A generator may have read ahead, so neither of the two values is known to be right.
        """
        replayed = self._after.changed(saved) if is_replayed else ()
        replayed = (each for each in replayed if each[0] not in self._of_the_first_step)
        if both := [path for path, _ in replayed if path not in self._after.of_the_data]:
            raise LostError(f"{named(both[0])}, which both a hook and the data use,")
        self._after.restore(changes, saved, is_chief=is_chief)

    @contextlib.contextmanager
    def tracing(self, name: str) -> Iterator[None]:
        """A trace that is made again after a restart sees the constants that it saw at first."""
        if name in self.traced_with:
            with self._after.having(self.traced_with[name]):
                yield
        else:
            self.traced_with[name] = self._after.scalars()
            yield
