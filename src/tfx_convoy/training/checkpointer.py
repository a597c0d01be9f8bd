"""Saves in the background. Replicas hold the same state, so the chief alone does this."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.core.errors import DivergedError
from tfx_convoy.core.events import Assignment, Saved
from tfx_convoy.core.rundir import CheckpointId, RunDirectory
from tfx_convoy.training import state
from tfx_convoy.training.checkpoint_format import write_checkpoint
from tfx_convoy.training.plain_data import Encoded

_SHORTEST_INTERVAL = 1.0
_FAULT_INTERVALS = (30.0, 600.0)  # the least and the most seconds that are assumed between faults


def save_interval(cost_seconds: float, seconds_between_faults: float | None) -> float:
    """Young's formula, which balances the time spent saving against the time lost to faults."""
    least, most = _FAULT_INTERVALS
    between_faults = min(most, max(least, seconds_between_faults or most))
    return max(_SHORTEST_INTERVAL, math.sqrt(2 * cost_seconds * between_faults))


class Checkpointer:
    def __init__(
        self,
        run_state: state.RunState,
        run: RunDirectory,
        assignment: Assignment,
        restored: CheckpointId | None,
        report: Callable[[Saved], None],
    ) -> None:
        self._run = run
        self._assignment = assignment
        self._options = assignment.job.checkpoints
        self._report = report
        self._variables = run_state.variables
        self._trainable = {id(weight) for weight in run_state.model.trainable_weights}
        # The one extra copy of the state. Reusing it saves faulting in new pages on every save.
        self._copies: list[NDArray[Any]] = [
            np.empty(v.shape, v.value.dtype.as_numpy_dtype) for v in self._variables
        ]
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="convoy_save")
        self._writing: Future[None] | None = None
        self._due_at = time.monotonic() + _SHORTEST_INTERVAL
        committed = run.checkpoints()
        self.kept = committed[: committed.index(restored) + 1] if restored else []
        self._delete_others()

    def is_due(self, step: int) -> bool:
        """Also raises the error of a background save that has failed."""
        if self._writing and self._writing.done():
            self.wait()
        if self._options.every_steps:
            return step % self._options.every_steps == 0
        return self._writing is None and time.monotonic() >= self._due_at

    def save(self, step: int, callbacks: Encoded) -> None:
        """Return as soon as the state is copied."""
        started = time.monotonic()
        self.wait()
        for variable, copy in zip(self._variables, self._copies, strict=True):
            tensor = variable.value.read_value()
            shares_memory = "CPU" in tensor.device and copy.dtype.kind in "fiu"
            np.copyto(copy, np.asarray(memoryview(tensor)) if shares_memory else tensor.numpy())
        self._writing = self._writer.submit(
            self._write, step, callbacks, time.monotonic() - started
        )

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, callbacks: Encoded, stall_seconds: float) -> None:
        started = time.monotonic()
        for variable, copy in zip(self._variables, self._copies, strict=True):
            # The least and the greatest value show any NaN or infinity, and need no scratch array.
            trained = id(variable) in self._trainable and copy.size
            if trained and not (np.isfinite(copy.min()) and np.isfinite(copy.max())):
                raise diverged(step, f"{variable.path} is")
        assignment = self._assignment
        checkpoint = CheckpointId(step=step, term=assignment.term, attempt=assignment.attempt)
        variables = state.describe(self._variables)
        write_checkpoint(self._run, checkpoint, variables, self._copies, callbacks)
        self.kept = [*self.kept, checkpoint][-self._options.keep :]
        self._delete_others()
        seconds = time.monotonic() - started
        interval = save_interval(stall_seconds + seconds, assignment.seconds_between_faults)
        self._due_at = started + interval
        self._report(
            Saved(step=step, kept=self.kept, stall_seconds=stall_seconds, write_seconds=seconds)
        )

    def _delete_others(self) -> None:
        """Old, damaged and unfinished ones; never those of a later owner of the directory."""
        for checkpoint in self._run.checkpoints(committed_only=False):
            if checkpoint not in self.kept and checkpoint.term <= self._assignment.term:
                self._run.delete_checkpoint(checkpoint)


def diverged(step: int, subject: str) -> DivergedError:
    return DivergedError(
        f"{subject} NaN or infinite at step {step}, so that step was not saved and nothing was "
        "exported; check the data for such values, lower the learning rate or clip the gradients, "
        "then start again in a new run directory"
    )
