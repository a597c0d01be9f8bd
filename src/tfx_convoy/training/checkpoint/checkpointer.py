"""Saves in the background. The chief alone does, unless some variables are sharded."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from tfx_convoy.config.options import Checkpoints
from tfx_convoy.errors import ConvoyError, DivergedError
from tfx_convoy.run.events import Failure, Saved
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint.format import describe, write_checkpoint
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.step.state import State, VariableBlock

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
        state: State,
        run: RunDirectory,
        options: Checkpoints,
        report: Callable[[Saved | Failure], None],
        *,
        attempt: int = 1,
        restored: CheckpointId | None = None,
        rank: int = 0,
        writers: int = 1,
        seconds_between_faults: float | None = None,
    ) -> None:
        self._state = state
        self._run = run
        self._options = options
        self._report = report
        self._term, self._attempt = run.term or 0, attempt
        self._rank, self._writers = rank, writers
        self._is_chief = rank == 0
        self._seconds_between_faults = seconds_between_faults
        self._variables: list[Any] = []
        self._is_lent_arrays = False
        # The one extra copy of the state. Reusing it saves faulting in new pages on every save.
        self._copies: list[VariableBlock] = []
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="convoy_save")
        self._writing: Future[None] | None = None
        self._due_at = time.monotonic() + _SHORTEST_INTERVAL
        committed = run.checkpoints()
        self.kept = [each for each in committed if restored and each.step <= restored.step]
        if restored and restored in committed:  # those after it are damaged
            self.kept = committed[: committed.index(restored) + 1]
        if self._is_chief:
            self._delete_others(after=None)

    def is_due(self, step: int) -> bool:
        """Also raises the error of a background save that has failed."""
        if self._writing and self._writing.done():
            self.wait()
        if self._options.every_steps:
            return self._options.is_fixed_at(step)
        return self._writing is None and time.monotonic() >= self._due_at

    def save(self, step: int, callbacks: Encoded) -> None:
        """Return as soon as the state is copied."""
        started = time.monotonic()
        self._copy()
        self._is_lent_arrays = bool(callbacks.arrays)
        self._writing = self._writer.submit(
            self._write, step, callbacks, time.monotonic() - started
        )
        if not self._is_chief:  # whose own save would wait for this one for ever
            self._writing.add_done_callback(self._report_failure)

    def save_aside(self, checkpoint: CheckpointId, callbacks: Encoded) -> None:
        """Return when it is written. It is not among those to resume from."""
        self._copy()
        self._write_files(checkpoint, callbacks)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def release_callbacks(self) -> None:
        """Their arrays are not copied, so a save that has some must end before they run."""
        if self._is_lent_arrays:
            self.wait()

    def _copy(self) -> None:
        self.wait()
        if self._variables is not self._state.variables:  # a callback may have changed the list
            self._variables, self._copies = self._state.variables, []
            self._trainable = {id(weight) for weight in self._state.model.trainable_weights}
        for place, block in enumerate(self._state.own_blocks()):
            if place == len(self._copies):
                self._copies.append(block._replace(values=np.empty_like(block.values, order="C")))
            np.copyto(self._copies[place].values, block.values)

    def _report_failure(self, writing: Future[None]) -> None:
        if isinstance(error := writing.exception(), ConvoyError):
            self._report(Failure.of(error))

    def _write_files(self, checkpoint: CheckpointId, callbacks: Encoded) -> None:
        for index, _, copy in self._copies:
            # The least and the greatest value show any NaN or infinity, and need no scratch array.
            variable = self._variables[index]
            trained = id(variable) in self._trainable and copy.size
            if trained and not (np.isfinite(copy.min()) and np.isfinite(copy.max())):
                raise diverged(checkpoint.step, f"{variable.path} is")
        variables, who = describe(self._variables), (self._rank, self._writers)
        write_checkpoint(self._run, checkpoint, variables, self._copies, callbacks, *who)

    def _write(self, step: int, callbacks: Encoded, stall_seconds: float) -> None:
        started = time.monotonic()
        checkpoint = CheckpointId(step=step, term=self._term, attempt=self._attempt)
        self._write_files(checkpoint, callbacks)
        if not self._is_chief:
            return
        self.kept = [*self.kept, checkpoint][-self._options.keep :]
        self._delete_others(after=checkpoint)
        seconds = time.monotonic() - started
        interval = save_interval(stall_seconds + seconds, self._seconds_between_faults)
        self._due_at = started + interval
        self._report(
            Saved(step=step, kept=self.kept, stall_seconds=stall_seconds, write_seconds=seconds)
        )

    def _delete_others(self, after: CheckpointId | None) -> None:
        """Old, damaged and unfinished ones; never those of a later owner of the directory."""
        for checkpoint in self._run.checkpoints(committed_only=False):
            if after and checkpoint.step > after.step:
                continue  # another worker has begun the next
            if checkpoint not in self.kept and checkpoint.term <= self._term:
                self._run.delete_checkpoint(checkpoint)


def diverged(step: int, subject: str) -> DivergedError:
    return DivergedError(
        f"{subject} NaN or infinite at step {step}, so that step was not saved and nothing was "
        "exported; check the data for such values, lower the learning rate or clip the gradients, "
        "then start again in a new run directory"
    )
