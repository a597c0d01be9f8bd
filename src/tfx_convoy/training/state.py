"""All that a run must remember besides its step, and how every replica comes to hold it."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfx_convoy.core import rundir
from tfx_convoy.core.errors import ConvoyError, InputError
from tfx_convoy.core.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint_format import (
    DamagedCheckpointError,
    Manifest,
    VariableInfo,
    read_checkpoint,
)
from tfx_convoy.training.strategy import Strategy


def state_variables(model: keras.Model) -> list[keras.Variable]:
    """The data position and the seeds follow from the step, and metrics start afresh."""
    return [*model.weights, *model.optimizer.variables]


def describe(variables: list[keras.Variable]) -> list[VariableInfo]:
    return [VariableInfo(path=v.path, shape=list(v.shape), dtype=v.dtype) for v in variables]


def start_from_chief(model: keras.Model, strategy: Strategy) -> None:
    """The seed makes most initial weights equal already, but not those drawn without it."""
    for weight in model.weights if strategy.replicas > 1 else ():
        weight.assign(strategy.from_chief(np.asarray(weight.numpy())))


def restore_newest_good(
    model: keras.Model,
    strategy: Strategy,
    run: RunDirectory,
    candidates: list[CheckpointId],
    notice: Callable[[str], None],
) -> CheckpointId:
    """Load the newest checkpoint that every replica reads whole."""
    problems: list[str] = []
    for checkpoint in reversed(candidates):
        loaded, problem = None, "another worker could not read it"
        try:
            loaded = read_checkpoint(run, checkpoint)
        except DamagedCheckpointError as error:
            problem = str(error)
        failures = strategy.sum_array(np.array([loaded is None], np.int64))[0]
        if loaded and not failures:
            _assign(run, state_variables(model), *loaded)
            if problems and strategy.is_chief:
                damaged = "; ".join(problems)
                notice(f"Damaged checkpoint: {damaged}. Going back to step {checkpoint.step}.")
            return checkpoint
        problems.append(f"step {checkpoint.step} ({problem})")
    raise ConvoyError(
        f"every checkpoint in {run.url(rundir.CHECKPOINTS)} is damaged: {'; '.join(problems)}. "
        "Restore one from a backup, or start over in a new run directory."
    )


def _assign(
    run: RunDirectory, variables: list[keras.Variable], manifest: Manifest, arrays: Any
) -> None:
    for saved, built in itertools.zip_longest(manifest.variables, describe(variables)):
        # Names are not compared: Keras makes them up, and a module may too.
        if not saved or not built or (saved.shape, saved.dtype) != (built.shape, built.dtype):
            raise InputError(
                f"{run.root} holds another model: it has {saved or 'no more variables'} where "
                f"model_fn now builds {built or 'no more'}; use a new run directory"
            )
    for index, variable in enumerate(variables):
        # An .npy header cannot name bfloat16, so the bytes are given their type again.
        variable.assign(arrays[f"arr_{index}"].view(variable.value.dtype.as_numpy_dtype))
