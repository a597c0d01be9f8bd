"""Runs the callbacks' hooks, and leaves every worker with what the chief's have done."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS, TRAIN_BATCH_HOOKS, Callbacks
from tfx_convoy.training.model.changes import Change
from tfx_convoy.training.step.runner import Reporter
from tfx_convoy.training.step.state import State

TEST_HOOKS = ("on_test_begin", *TEST_BATCH_HOOKS, "on_test_end")
_ALL = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
_ALL += (*TRAIN_BATCH_HOOKS, *TEST_HOOKS)  # type: ignore[assignment]


@dataclass
class Hooks:
    """Every worker must make the same calls."""

    callbacks: Callbacks
    state: State
    workers: Reducer
    reporter: Reporter
    is_caller: bool
    """Whether the hooks run on this worker."""
    rebuild: Callable[[], None]
    """It is called after a hook that has changed what the step is."""
    calling_back: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    """A hook runs inside what this returns."""
    watchers: list[Any] = field(default_factory=list)
    """These callbacks change nothing, such as a progress bar, and so need no exchange."""
    calls: int = 0
    """It counts the hooks that have run."""

    def prepare(self, parameters: dict[str, Any], *, resuming: bool) -> None:
        """Agree on the hooks in use, since a program may give only the chief a callback."""
        for watcher in self.watchers:
            watcher.set_model(self.state.model)
            watcher.set_params(parameters)
        self.callbacks.prepare(parameters, resuming=resuming)
        own = [bool(self.callbacks), *(bool(self.callbacks.having(hook)) for hook in _ALL[1:])]
        counts = self.workers.all_reduce(np.array(own, np.int64))
        self._used = {hook for hook, count in zip(_ALL, counts, strict=True) if count}

    def uses(self, *hooks: str) -> bool:
        return not self._used.isdisjoint(hooks)

    def call(self, hook: str, *arguments: Any, before_first_step: bool = False) -> None:
        """Afterwards the model's `stop_training` is the chief's on every worker."""
        if hook in self._used:
            self.calls += 1
            self._call_callbacks(hook, arguments, before_first_step=before_first_step)
        self.show(hook, *arguments)

    def show(self, hook: str, *arguments: Any) -> None:
        for watcher in self.watchers:
            getattr(watcher, hook)(*arguments)

    def _call_callbacks(self, hook: str, arguments: Any, *, before_first_step: bool) -> None:
        callbacks, state, workers, model = (
            self.callbacks,
            self.state,
            self.workers,
            self.state.model,
        )
        is_shared, count = workers.size > 1 or state.devices.has_copies, len(callbacks.changes)
        state.devices.gather()
        changed = np.zeros(len(state.variables), bool)
        # A batch's hook is part of the step, for the watchdog and for the log of events.
        enter = (lambda _: None) if "batch" in hook else self.reporter.enter
        if self.is_caller:
            with self.calling_back():  # It may first wait for input, which is not the hook's time.
                enter("callbacks")
                find_changed = state.watch() if is_shared else changed.copy
                callbacks.call(hook, *arguments, before_first_step=before_first_step)
            changed = find_changed()
        enter("waiting")
        stops = [getattr(model, name, False) for name in ("stop_training", "stop_evaluating")]
        own = [workers.rank == 0 and bool(x) for x in (*stops, len(callbacks.changes) > count)]
        agreed = (workers.all_reduce(np.array([*own, *changed], np.int64)) > 0).tolist()
        model.stop_training, model.stop_evaluating, is_another_step, *which = agreed
        if is_another_step:
            known = broadcast_bytes(workers, plain_data.to_bytes(callbacks.changes))
            with self.calling_back():
                callbacks.catch_up(plain_data.from_bytes(known))
            self.rebuild()
        state.take_from_chief(workers, None if is_another_step else which)
        state.refresh_copies(None if is_another_step else which)

    def repeat_changes(self, changes: list[Change]) -> None:
        """Make the step what it was at a checkpoint."""
        count = len(self.callbacks.changes)
        with self.calling_back():
            self.callbacks.catch_up(changes)
        if len(self.callbacks.changes) > count:
            self.rebuild()
