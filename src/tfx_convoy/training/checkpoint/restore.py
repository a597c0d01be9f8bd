"""Finds the checkpoint that every worker can resume from."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint.format import SavedState, VariableInfo, describe
from tfx_convoy.training.checkpoint.memory import InMemory, Memory, Recalled
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.step.state import State

T = TypeVar("T")


def with_memory(
    checkpoints: list[CheckpointId], memory: Memory, workers: Reducer
) -> list[CheckpointId]:
    """The candidates to resume from, oldest first. Every worker must call this."""
    kept = memory.newest_of_all(workers)
    is_newest = kept and all(each.step <= kept.step for each in checkpoints)
    return [*checkpoints, kept] if kept and is_newest else checkpoints


def check_fits(saved: SavedState | Recalled, state: State, run: RunDirectory) -> None:
    count = None if saved.lists_all_variables else len(saved.variables)
    now = describe(state.variables[:count])
    for old, new in itertools.zip_longest(saved.variables, now):
        # Names are not compared: Keras makes them up, and a module may too.
        if not old or not new or (old.shape, _family(old)) != (new.shape, _family(new)):
            raise InputError(
                f"{run.root} holds another model: it has {old or 'no more variables'} "
                f"where the code now builds {new or 'no more'}; use a new run directory"
            )


def _family(variable: VariableInfo) -> str:
    """A mesh of format version 2 has saved its counters with 32 bits."""
    return "int" if variable.dtype in ("int32", "int64") else variable.dtype


def _read_values(saved: SavedState | Recalled) -> list[Any]:
    return [*map(saved.values, range(len(saved.variables)))]


def restore_newest_good(
    state: State,
    workers: Reducer,
    run: RunDirectory,
    candidates: list[CheckpointId],
    notice: Callable[[str], None],
    prepare: Callable[[Encoded], None] = lambda _: None,
    *,
    memory: Memory | None = None,
    through_chief: bool = False,
) -> tuple[CheckpointId, Encoded]:
    """Load the newest checkpoint that every worker reads whole, and its callbacks' state.

    `prepare` is shown that state first, since callbacks may have changed what variables there are.
    """
    problems: list[str] = []

    def if_all_can(read: Callable[[], T], checkpoint: CheckpointId) -> T | None:
        result, problem = None, "another worker could not read it"
        try:
            result = read()
        except DamagedCheckpointError as error:
            problem = str(error)
        if workers.all_reduce(np.array([result is None], np.int64))[0]:
            problems.append(f"step {checkpoint.step} ({problem})")
            return None
        return result

    def read(checkpoint: CheckpointId) -> SavedState | Recalled:
        if memory and isinstance(checkpoint, InMemory):
            return memory.read(checkpoint, workers)
        return SavedState(run, checkpoint, workers if through_chief else None)

    for checkpoint in reversed(candidates):
        if not (saved := if_all_can(functools.partial(read, checkpoint), checkpoint)):
            continue
        prepare(saved.callbacks())
        check_fits(saved, state, run)
        if values := if_all_can(functools.partial(_read_values, saved), checkpoint):
            for variable, value in zip(state.variables, values, strict=False):
                variable.assign(value)
            if problems and workers.rank == 0:
                damaged = "; ".join(problems)
                notice(f"Damaged checkpoint: {damaged}. Going back to step {checkpoint.step}.")
            return checkpoint, saved.callbacks()
    raise ConvoyError(
        f"every checkpoint in {run.url(rundir.CHECKPOINTS)} is damaged: {'; '.join(problems)}. "
        "Restore one from a backup, or start over in a new run directory."
    )
