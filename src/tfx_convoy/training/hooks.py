"""Runs the callbacks' hooks, and leaves every worker with what the chief's have done."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import Callbacks
from tfx_convoy.training.model.changes import Change
from tfx_convoy.training.reduce.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.step.program import Reporter
from tfx_convoy.training.step.state import State


@dataclass
class Hooks:
    """Every worker must make the same calls."""

    callbacks: Callbacks
    state: State
    workers: Reducer
    reporter: Reporter
    is_caller: bool
    """Whether the hooks run on this worker."""
    calling_back: Callable[[], AbstractContextManager[None]]
    """What a hook runs inside."""
    rebuild: Callable[[], None]
    """Follows a hook that changes the step."""

    def call(self, hook: str, *arguments: Any, before_first_step: bool = False) -> bool:
        """Tell whether training must end."""
        callbacks, state, workers = self.callbacks, self.state, self.workers
        is_shared, count = workers.size > 1 and not state.is_spread, len(callbacks.changes)
        changed = np.zeros(len(state.variables), bool)
        # A batch's hook is part of the step, for the watchdog and for the log of events.
        enter = (lambda _: None) if "batch" in hook else self.reporter.enter
        if self.is_caller:
            enter("callbacks")
            find_changed = state.watch() if is_shared else changed.copy
            with self.calling_back():
                callbacks.call(hook, *arguments, before_first_step=before_first_step)
            changed = find_changed()
        enter("waiting")
        verdicts = [state.model.stop_training, len(callbacks.changes) > count]
        own = [workers.rank == 0 and bool(each) for each in verdicts]
        stop, is_another_step, *which = workers.sum(np.array([*own, *changed], np.int64)) > 0
        if is_another_step:
            known = broadcast_bytes(workers, plain_data.to_bytes(callbacks.changes))
            with self.calling_back():
                callbacks.catch_up(plain_data.from_bytes(known))
            self.rebuild()
        self.state.take_from_chief(workers, None if is_another_step else which)
        return bool(stop)

    def repeat_changes(self, changes: list[Change]) -> None:
        """Make the step what it was at a checkpoint."""
        count = len(self.callbacks.changes)
        with self.calling_back():
            self.callbacks.catch_up(changes)
        if len(self.callbacks.changes) > count:
            self.rebuild()
