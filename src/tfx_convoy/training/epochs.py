"""What `fit` does around its steps: the callbacks' hooks, and evaluation at each epoch's end."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tfx_convoy.run.rundir import Metrics
from tfx_convoy.run.schedule import Schedule
from tfx_convoy.training.hooks import Hooks
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS, TRAIN_BATCH_HOOKS, Callbacks
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.program import BatchHook, Reporter
from tfx_convoy.training.step.state import RunState


class Epochs:
    """Every worker must make the same calls.

    A checkpoint holds the state before its step's epoch has ended, so a resume there ends that
    epoch again, and reaches the same decisions.
    """

    def __init__(
        self,
        schedule: Schedule,
        callbacks: Callbacks,
        state: RunState,
        workers: Reducer,
        reporter: Reporter,
        *,
        evaluate: Callable[[int, BatchHook | None], Metrics] | None,
        evaluates_each_epoch: bool,
        calling_back: Callable[[], AbstractContextManager[None]],
        rebuild: Callable[[], None],
    ) -> None:
        self._schedule = schedule
        self._callbacks = callbacks
        self._state = state
        self._reporter = reporter
        self._evaluate = evaluate
        self._is_caller = workers.rank == 0 or state.is_spread
        self._hooks = Hooks(
            callbacks, state, workers, reporter, self._is_caller, calling_back, rebuild
        )
        self._wanted = bool((evaluate and evaluates_each_epoch) or callbacks)
        self._logs: dict[str, Any] = {}
        self._stop_at: int | None = None
        self.has_batch_hooks = bool(names := callbacks.having(*TRAIN_BATCH_HOOKS))
        if names:
            reporter.notice(
                f"{', '.join(names)} has a hook for each batch, so each step is a call of its own. "
                "That adds several milliseconds to a step; an epoch hook would add none."
            )

    def is_end(self, step: int) -> bool:
        return step == self._stop_at or (self._wanted and self._schedule.ends_epoch(step))

    def next_pause(self, step: int) -> int:
        if self.has_batch_hooks or self._stop_at:
            return step + 1
        return self._schedule.next_epoch_end(step) if self._wanted else self._schedule.last_step

    def remembered(self) -> Encoded:
        """For a checkpoint."""
        return plain_data.encode(self._callbacks.remembered() | {"stop_at": self._stop_at})

    def begin_training(self, *, resuming: bool) -> None:
        """On a resume, before the state is restored: what the hook sets must not win over that."""
        schedule = self._schedule
        count = schedule.epochs_done(schedule.last_step - 1) + 1
        parameters = {"epochs": count, "steps": schedule.next_epoch_end(0), "verbose": 0}
        self._callbacks.prepare(parameters, resuming=resuming)
        stop = self._call("on_train_begin", {}, before_first_step=True)
        if not resuming:
            self._begin_epoch(0, stop)

    def repeat_changes(self, saved: Encoded) -> None:
        """Make the step what it was at a checkpoint."""
        self._hooks.repeat_changes(plain_data.decode(saved)["changes"])

    def recall(self, saved: Encoded) -> None:
        kept = plain_data.decode(saved)
        self._stop_at = kept["stop_at"]
        if self._is_caller:
            self._callbacks.recall(kept)

    def before_step(self, step: int) -> None:
        if self._call("on_train_batch_begin", self._batch_after(step), {}):
            self._stop_at = step + 1

    def after_step(self, step: int) -> None:
        has_hook = self._is_caller and self._callbacks.having("on_train_batch_end")
        logs = self._state.logs() if has_hook else {}
        if self._call("on_train_batch_end", self._batch_after(step - 1), logs):
            self._stop_at = step

    def end(self, step: int) -> bool:
        """End the epoch that `step` closes, and begin the next. True if there is none."""
        is_last = step == self._schedule.last_step
        if is_last and not self._callbacks:
            return True
        self._logs = self._state.logs() if self._is_caller and self._callbacks else {}
        if self._evaluate:
            self._call("on_test_begin", {})
            hook = self._on_test_batch if self._callbacks.having(*TEST_BATCH_HOOKS) else None
            metrics = self._evaluate(step, hook)
            logs = {name: math.nan if value is None else value for name, value in metrics.items()}
            self._call("on_test_end", dict(logs))
            self._logs |= {f"val_{name}": value for name, value in logs.items()}
        stop = self._call("on_epoch_end", self._schedule.epochs_done(step - 1), self._logs)
        stop |= step == self._stop_at
        if stop and not is_last:
            self._reporter.notice(f"A callback ended training at step {step}.")
        elif not is_last:
            self._begin_epoch(step, stop)
        return stop or is_last

    def finish(self, step: int) -> Metrics:
        """Settle the weights to export, and evaluate those."""
        model = self._state.model
        if model.optimizer and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self._call("on_train_end", self._logs)
        return self._evaluate(step, None) if self._evaluate else {}

    def _begin_epoch(self, step: int, stop: bool) -> None:
        self._state.begin_epoch()
        number = self._schedule.epochs_done(step)
        if self._call("on_epoch_begin", number, {}, before_first_step=not step) or stop:
            self._stop_at = step + 1  # as in fit, which looks only after a step

    def _batch_after(self, step: int) -> int:
        return step - self._schedule.epoch_start(step)

    def _on_test_batch(self, number: int, logs: Callable[[], dict[str, Any]] | None) -> None:
        if logs is None:
            self._call("on_test_batch_begin", number, {})
        else:
            self._call("on_test_batch_end", number, logs() if self._is_caller else {})

    def _call(self, hook: str, *arguments: Any, before_first_step: bool = False) -> bool:
        callbacks = self._callbacks
        is_wanted = callbacks.having(hook) or (callbacks and hook == "on_train_begin")
        return bool(is_wanted) and self._hooks.call(
            hook, *arguments, before_first_step=before_first_step
        )
