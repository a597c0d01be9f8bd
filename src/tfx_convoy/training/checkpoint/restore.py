"""Finds the checkpoint that every worker can resume from."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint.format import SavedState, VariableInfo, describe
from tfx_convoy.training.checkpoint.slices import DamagedCheckpointError
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.state import RunState


def check_fits(saved: SavedState, state: RunState) -> None:
    for old, new in itertools.zip_longest(saved.manifest.variables, describe(state.variables)):
        # Names are not compared: Keras makes them up, and a module may too.
        if not old or not new or (old.shape, _family(old)) != (new.shape, _family(new)):
            raise InputError(
                f"{saved.run.root} holds another model: it has {old or 'no more variables'} "
                f"where model_fn now builds {new or 'no more'}; use a new run directory"
            )


def _family(variable: VariableInfo) -> str:
    """Counters have 64 bits on TensorFlow, and 32 on JAX."""
    return "int" if variable.dtype in ("int32", "int64") else variable.dtype


def restore_newest_good(
    state: RunState,
    workers: Reducer,
    run: RunDirectory,
    candidates: list[CheckpointId],
    notice: Callable[[str], None],
) -> tuple[CheckpointId, Encoded]:
    """Load the newest checkpoint that every worker reads whole, and its callbacks' state."""
    problems: list[str] = []
    for checkpoint in reversed(candidates):
        saved, values, problem = None, None, "another worker could not read it"
        try:
            saved = SavedState(run, checkpoint)
            check_fits(saved, state)
            values = [
                state.read(index, functools.partial(saved.values, index))
                for index in range(len(state.variables))
            ]
        except DamagedCheckpointError as error:
            problem = str(error)
        failures = workers.sum(np.array([values is None], np.int64))[0]
        if saved and values and not failures:
            for index, value in enumerate(values):
                state.assign(index, value)
            if problems and workers.rank == 0:
                damaged = "; ".join(problems)
                notice(f"Damaged checkpoint: {damaged}. Going back to step {checkpoint.step}.")
            return checkpoint, saved.callbacks()
        problems.append(f"step {checkpoint.step} ({problem})")
    raise ConvoyError(
        f"every checkpoint in {run.url(rundir.CHECKPOINTS)} is damaged: {'; '.join(problems)}. "
        "Restore one from a backup, or start over in a new run directory."
    )
