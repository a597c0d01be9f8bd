"""What happens at the end of an epoch: evaluation, and the callbacks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.run.schedule import Schedule
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.model.callbacks import Callbacks
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.program import Reporter
from tfx_convoy.training.step.state import RunState


class Epochs:
    """Every worker must make the same calls.

    A checkpoint holds the state before its step's epoch has ended, so a resume there ends that
    epoch again, and reaches the same decisions.
    """

    def __init__(
        self,
        job: JobSpec,
        schedule: Schedule,
        callbacks: Callbacks,
        state: RunState,
        evaluate: Callable[[int], Metrics],
        workers: Reducer,
        reporter: Reporter,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._module = job.module
        self._schedule = schedule
        self._callbacks = callbacks
        self._state = state
        self._evaluate = evaluate
        self._workers = workers
        self._reporter = reporter
        self._checkpointer = checkpointer
        self._logs: dict[str, Any] = {}
        evaluates = job.eval_files and (job.epochs or job.training.eval_every_steps)
        self._wanted = bool(evaluates or callbacks)

    def is_end(self, step: int) -> bool:
        return self._wanted and self._schedule.ends_epoch(step)

    def next_end(self, step: int) -> int:
        return self._schedule.next_epoch_end(step) if self._wanted else self._schedule.last_step

    def begin(self, saved: Encoded | None) -> None:
        def begin_training() -> None:
            count = self._schedule.epochs_done(self._schedule.last_step - 1) + 1
            self._callbacks.begin_training(count, saved)
            if saved is None:
                self._callbacks.begin_epoch(0)

        self._call_back(begin_training)

    def end(self, step: int) -> bool:
        """End the epoch that `step` closes, and begin the next. True if there is none."""
        is_last = step == self._schedule.last_step
        if is_last and not self._callbacks:
            return True
        metrics = self._evaluate(step)
        self._logs = {"loss": self._state.take_epoch_loss()} | {
            f"val_{name}": math.nan if value is None else value for name, value in metrics.items()
        }

        def turn() -> bool:
            stop = self._callbacks.end_epoch(self._schedule.epochs_done(step - 1), self._logs)
            if stop and not is_last:
                self._reporter.notice(f"A callback ended training at step {step}.")
            elif not is_last:
                self._callbacks.begin_epoch(self._schedule.epochs_done(step))
            return stop

        return self._call_back(turn) or is_last

    def finish(self, step: int) -> Metrics:
        """Settle the weights to export, and evaluate those."""
        model = self._state.model
        model.optimizer.finalize_variable_values(model.trainable_weights)
        self._call_back(lambda: self._callbacks.end_training(self._logs))
        return self._evaluate(step)

    def _call_back(self, action: Callable[[], bool | None]) -> bool:
        """Run wherever state is saved, then give everyone the chief's answer and changes."""
        if not self._callbacks:
            return False
        answer = None
        if self._checkpointer:
            self._reporter.enter("callbacks")
            self._checkpointer.wait()  # it may still be reading the callbacks' arrays
            with blaming_module(self._module, "a callback failed"):
                answer = action()
        self._reporter.enter("waiting")
        self._state.take_from_chief(self._workers)
        return bool(self._workers.broadcast(np.array(bool(answer))))
