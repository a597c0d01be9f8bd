"""The outer loop: trains to an absolute step, and reports and saves between calls."""

import math
import time
from dataclasses import dataclass
from typing import Any

import keras

from tfx_convoy.core.events import Progress
from tfx_convoy.core.spec import JobSpec
from tfx_convoy.training.checkpointer import Checkpointer, diverged
from tfx_convoy.training.link import Link
from tfx_convoy.training.step import TrainStep
from tfx_convoy.training.summaries import Summaries

# How steps are grouped into calls depends on timing, and has no effect on the result.
_CALL_SECONDS = 0.2
_SUMMARY_SECONDS = 1.0


@dataclass(frozen=True)
class Chief:
    """What only rank 0 has."""

    checkpointer: Checkpointer
    summaries: Summaries


def train(
    job: JobSpec,
    model: keras.Model,
    train_step: TrainStep,
    iterator: Any,
    step: int,
    link: Link,
    chief: Chief | None,
) -> bool:
    """Return True at the job's last step, or False when told to stop; either way it is saved."""
    link.enter("compiling")
    every = job.checkpoints.every_steps or job.steps
    fixed_length = model.steps_per_execution if model.steps_per_execution > 1 else None
    length = 1
    stopped = False
    last_report, last_summary = time.monotonic(), -math.inf
    while step < job.steps and not stopped:
        pause_at = min(step + length, job.steps, (step // every + 1) * every)
        started = time.monotonic()
        stretch = train_step(iterator, step, pause_at, stop=link.stop_requested.is_set())
        now = time.monotonic()
        if not stretch.finite:
            if chief:
                link.enter("saving")
                chief.checkpointer.wait()
            train_step.strategy.barrier()  # a report from any rank ends the chief's last good save
            finite_loss = math.isfinite(stretch.mean_loss)
            raise diverged(stretch.step, "a gradient is" if finite_loss else "the loss is")
        steps, step, stopped = stretch.step - step, stretch.step, stretch.stop
        fitting = int(_CALL_SECONDS * steps / (now - started))
        length = fixed_length or max(1, min(fitting, 4 * length))
        link.enter("training")
        if chief is None:
            continue

        link.send(
            Progress(step=step, loss=stretch.mean_loss, steps=steps, seconds=now - last_report)
        )
        last_report = now
        if now - last_summary > _SUMMARY_SECONDS or step == job.steps:
            last_summary = now
            rate = float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))
            chief.summaries.write("train", step, {"loss": stretch.mean_loss, "learning_rate": rate})
        last = stopped or step == job.steps
        if chief.checkpointer.is_due(step) or last:
            link.enter("saving")
            chief.checkpointer.save(step)
            if last:
                chief.checkpointer.wait()
            else:
                link.enter("training")
    return step == job.steps
