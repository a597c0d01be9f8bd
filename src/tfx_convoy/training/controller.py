"""The outer loop: trains to an absolute step, and reports, saves and evaluates between calls."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_convoy.run.events import Progress, StepSeconds, Timed
from tfx_convoy.training.backends.tensorflow.program import BaseReplica, Chief
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer, diverged
from tfx_convoy.training.epochs import Epochs
from tfx_convoy.training.step.train_step import StepsResult

# How steps are grouped into calls depends on timing, and has no effect on the result.
_CALL_SECONDS = 0.2
_SUMMARY_SECONDS = 1.0


class Loop:
    def __init__(
        self,
        replica: BaseReplica,
        epochs: Epochs,
        read_from: Callable[[int], list[Any]],
        last_step: int,
        chief: Chief | None,
        saver: Checkpointer | None,
    ) -> None:
        self._saver = saver
        self._replica = replica
        self._epochs = epochs
        self._read_from = read_from
        self._iterators: list[Any] = []
        self._last_step = last_step
        self._chief = chief
        self._call_length = 0
        self._last_report = time.monotonic()
        self._last_summary = -math.inf

    def run(self, step: int) -> int | None:
        """Return the step at which training ended, or None if told to stop. Either is saved."""
        step, has_ended = self._run(step)
        if self._chief:
            self._chief.profiler.stop(step)
        return step if has_ended else None

    def _run(self, step: int) -> tuple[int, bool]:
        self._iterators = self._read_from(step)
        mirrors = self._replica.strategy.mirrors
        mirrors.refresh()
        while True:
            if step == self._last_step or self._epochs.is_end(step):
                if step == self._last_step:
                    # A peer that failed in evaluation would otherwise end the chief's last save.
                    self._replica.wait_for_peers()
                if self._epochs.end(step):
                    return step, True
                mirrors.refresh()
                self._last_report = time.monotonic()
            result = self._train_from(step)
            if self._chief:
                self._report(self._chief, result, result.step - step)
            if self._saver:
                self._save_if_due(self._saver, result)
            step = result.step
            if result.stop and step < self._last_step:
                return step, False

    def _train_from(self, step: int) -> StepsResult:
        replica, agent = self._replica, self._replica.agent
        agent.enter("training" if self._call_length else "compiling")
        length = max(1, self._call_length)
        every = replica.job.checkpoints.every_steps or self._last_step
        next_save = (step // every + 1) * every
        pause_at = min(step + length, self._last_step, next_save, self._epochs.next_end(step))
        if self._chief:
            pause_at = min(pause_at, self._chief.profiler.before(step))
        started = time.monotonic()
        result = replica.step(self._iterators, step, pause_at, stop=agent.stop_requested.is_set())
        seconds = time.monotonic() - started
        if self._chief:
            self._chief.profiler.after(result.step)
        if not result.finite:
            if self._saver:
                agent.enter("saving")
                self._saver.wait()
            replica.wait_for_peers()  # a report from any rank ends the chief's last good save
            replica.explain_divergence(self._read_from(result.step - 1))
            replica.wait_for_peers()
            finite_loss = math.isfinite(result.mean_loss)
            raise diverged(result.step, "a gradient is" if finite_loss else "the loss is")
        if self._call_length:  # the first call is mostly compiling
            waits = {"input": result.input_seconds, "exchange": result.exchange_seconds}
            agent.send(
                Timed(spent=StepSeconds(compute=max(0, seconds - sum(waits.values())), **waits))
            )
        fitting = int(_CALL_SECONDS * (result.step - step) / seconds)
        chosen = replica.user_model.model.steps_per_execution
        self._call_length = chosen if chosen > 1 else max(1, min(fitting, 4 * length))
        agent.enter("training")
        return result

    def _report(self, chief: Chief, result: StepsResult, steps: int) -> None:
        now, step, loss = time.monotonic(), result.step, result.mean_loss
        seconds, self._last_report = now - self._last_report, now
        self._replica.agent.send(Progress(step=step, loss=loss, steps=steps, seconds=seconds))
        if now - self._last_summary > _SUMMARY_SECONDS or step == self._last_step:
            self._last_summary = now
            rate = self._replica.state.learning_rate(step)
            chief.summaries.write("train", step, {"loss": loss, "learning_rate": rate})

    def _save_if_due(self, checkpointer: Checkpointer, result: StepsResult) -> None:
        step, is_due = result.step, checkpointer.is_due(result.step)
        if self._replica.state.is_spread:  # all save together, and their clocks differ
            is_due = bool(self._replica.strategy.from_chief(np.array(is_due)))
        leaving = result.stop or step == self._last_step
        # With a save before each evaluation, a stop request need not wait for its end.
        if is_due or leaving or self._epochs.is_end(step):
            self._replica.agent.enter("saving")
            self._replica.strategy.fetch_state()
            checkpointer.save(step, self._replica.user_model.callbacks.state())
            if leaving:
                checkpointer.wait()
            else:
                self._replica.agent.enter("training")
