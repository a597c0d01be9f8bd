"""The outer loop: trains to an absolute step, and reports, saves and evaluates between calls."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tfx_convoy.run.events import Progress, StepSeconds, Timed
from tfx_convoy.training.backends.tensorflow.program import BaseReplica, Chief
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer, diverged
from tfx_convoy.training.epochs import Rounds
from tfx_convoy.training.step.train_step import Stretch

# How steps are grouped into calls depends on timing, and has no effect on the result.
_CALL_SECONDS = 0.2
_SUMMARY_SECONDS = 1.0


class Loop:
    def __init__(
        self,
        replica: BaseReplica,
        rounds: Rounds,
        read_from: Callable[[int], list[Any]],
        last_step: int,
        chief: Chief | None,
        saver: Checkpointer | None,
    ) -> None:
        self._saver = saver
        self._replica = replica
        self._rounds = rounds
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
            if step == self._last_step or self._rounds.is_end(step):
                if step == self._last_step:
                    # A peer that failed in evaluation would otherwise end the chief's last save.
                    self._replica.wait_for_peers()
                if self._rounds.end(step):
                    return step, True
                mirrors.refresh()
                self._last_report = time.monotonic()
            stretch = self._train_from(step)
            if self._chief:
                self._report(self._chief, stretch, stretch.step - step)
            if self._saver:
                self._save_if_due(self._saver, stretch)
            step = stretch.step
            if stretch.stop and step < self._last_step:
                return step, False

    def _train_from(self, step: int) -> Stretch:
        replica, link = self._replica, self._replica.link
        link.enter("training" if self._call_length else "compiling")
        length = max(1, self._call_length)
        every = replica.job.checkpoints.every_steps or self._last_step
        next_save = (step // every + 1) * every
        pause_at = min(step + length, self._last_step, next_save, self._rounds.next_end(step))
        if self._chief:
            pause_at = min(pause_at, self._chief.profiler.before(step))
        started = time.monotonic()
        stretch = replica.step(self._iterators, step, pause_at, stop=link.stop_requested.is_set())
        seconds = time.monotonic() - started
        if self._chief:
            self._chief.profiler.after(stretch.step)
        if not stretch.finite:
            if self._saver:
                link.enter("saving")
                self._saver.wait()
            replica.wait_for_peers()  # a report from any rank ends the chief's last good save
            replica.explain_divergence(self._read_from(stretch.step - 1))
            replica.wait_for_peers()
            finite_loss = math.isfinite(stretch.mean_loss)
            raise diverged(stretch.step, "a gradient is" if finite_loss else "the loss is")
        if self._call_length:  # the first call is mostly compiling
            waits = {"input": stretch.input_seconds, "exchange": stretch.exchange_seconds}
            link.send(
                Timed(spent=StepSeconds(compute=max(0, seconds - sum(waits.values())), **waits))
            )
        fitting = int(_CALL_SECONDS * (stretch.step - step) / seconds)
        chosen = replica.task.model.steps_per_execution
        self._call_length = chosen if chosen > 1 else max(1, min(fitting, 4 * length))
        link.enter("training")
        return stretch

    def _report(self, chief: Chief, stretch: Stretch, steps: int) -> None:
        now, step, loss = time.monotonic(), stretch.step, stretch.mean_loss
        seconds, self._last_report = now - self._last_report, now
        self._replica.link.send(Progress(step=step, loss=loss, steps=steps, seconds=seconds))
        if now - self._last_summary > _SUMMARY_SECONDS or step == self._last_step:
            self._last_summary = now
            rate = self._replica.state.learning_rate(step)
            chief.summaries.write("train", step, {"loss": loss, "learning_rate": rate})

    def _save_if_due(self, checkpointer: Checkpointer, stretch: Stretch) -> None:
        step, is_due = stretch.step, checkpointer.is_due(stretch.step)
        if self._replica.state.is_spread:  # all save together, and their clocks differ
            is_due = bool(self._replica.strategy.from_chief(np.array(is_due)))
        leaving = stretch.stop or step == self._last_step
        # With a save before each evaluation, a stop request need not wait for its end.
        if is_due or leaving or self._rounds.is_end(step):
            self._replica.link.enter("saving")
            self._replica.strategy.fetch_state()
            checkpointer.save(step, self._replica.task.callbacks.state())
            if leaving:
                checkpointer.wait()
            else:
                self._replica.link.enter("training")
