"""What happens between stretches of training: evaluation, and the chief's callbacks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_convoy.run.events import Evaluated
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.run.schedule import Schedule
from tfx_convoy.training.backends.tensorflow.program import BaseReplica, Chief, Evaluator
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.plain_data import Encoded


class Epochs:
    """Every replica must make the same calls.

    A checkpoint holds the state before its step's round has ended, so a resume there ends that
    round again, and reaches the same decisions.
    """

    def __init__(
        self,
        replica: BaseReplica,
        schedule: Schedule,
        evaluation: Evaluator | None,
        chief: Chief | None,
        saver: Checkpointer | None,
    ) -> None:
        self._saver = saver
        self._replica = replica
        self._schedule = schedule
        self._evaluation = evaluation
        self._chief = chief
        self._callbacks = replica.user_model.callbacks
        self._logs: dict[str, Any] = {}
        job = replica.job
        evaluates = evaluation is not None and bool(job.epochs or job.training.eval_every_steps)
        self._wanted = evaluates or bool(self._callbacks)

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
        """End the round that `step` closes, and begin the next. True if there is none."""
        is_last = step == self._schedule.last_step
        if is_last and not self._callbacks:
            return True
        metrics = self._evaluate(step)
        self._logs = {"loss": self._replica.state.take_epoch_loss()} | {
            f"val_{name}": math.nan if value is None else value for name, value in metrics.items()
        }

        def turn() -> bool:
            stop = self._callbacks.end_epoch(self._schedule.epochs_done(step - 1), self._logs)
            if stop and not is_last:
                self._replica.agent.notice(f"A callback ended training at step {step}.")
            elif not is_last:
                self._callbacks.begin_epoch(self._schedule.epochs_done(step))
            return stop

        return self._call_back(turn) or is_last

    def finish(self, step: int) -> Metrics:
        """Settle the weights to export, and evaluate those."""
        model = self._replica.user_model.model
        model.optimizer.finalize_variable_values(model.trainable_weights)
        self._call_back(lambda: self._callbacks.end_training(self._logs))
        return self._evaluate(step)

    def _evaluate(self, step: int) -> Metrics:
        if self._evaluation is None:
            return {}
        self._replica.seed_for(step)
        metrics = self._evaluation.run()
        if self._chief:
            self._replica.agent.send(Evaluated(step=step, metrics=metrics))
            self._chief.summaries.write("validation", step, metrics)
        return metrics

    def _call_back(self, action: Callable[[], bool | None]) -> bool:
        """Run wherever state is saved, then give everyone the chief's answer and changes."""
        replica, answer = self._replica, None
        if not self._callbacks:
            return False
        if self._saver:
            replica.agent.enter("callbacks")
            self._saver.wait()  # it may still be reading the callbacks' arrays
            with blaming_module(replica.job.module, "a callback failed"):
                answer = action()
        replica.agent.enter("waiting")
        replica.state.take_from_chief(replica.strategy)
        return bool(replica.strategy.from_chief(np.array(bool(answer))))
