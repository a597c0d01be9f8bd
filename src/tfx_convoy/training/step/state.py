"""All that a run must remember besides its step, and how every replica comes to hold it."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import Recipe
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.training.checkpoint.format import (
    SavedState,
    VariableInfo,
)
from tfx_convoy.training.checkpoint.slices import Block, DamagedCheckpointError
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.step.devices import Strategy


class RunState:
    """The data position and the seeds follow from the step, and metrics start afresh."""

    is_spread = False
    """Whether each worker holds only a part, so that all have to save."""

    def __init__(self, model: keras.Model, recipe: Recipe, replicas: int) -> None:
        self.model = model
        self._warmup_steps = recipe.warmup_steps
        factor = {"none": 1.0, "linear": float(replicas), "sqrt": math.sqrt(replicas)}
        # Saved, so that a resume on another worker count keeps the run's rate.
        self._rate_scale = self._own_variable(
            "rate_scale", np.array(factor[recipe.rate_scaling], np.float32)
        )
        self._epoch_loss = self._own_variable("epoch_loss_sum_and_steps", np.zeros(2))
        own = [self._rate_scale, self._epoch_loss]
        self.variables = [*model.weights, *model.optimizer.variables, *own]

    def _own_variable(self, name: str, value: NDArray[Any]) -> Any:
        return keras.Variable(value, dtype=value.dtype.name, trainable=False, name=name)

    @property
    def rate_scale(self) -> Any:
        return self._rate_scale.value

    def rate_factor(self, step: Any) -> Any:
        """What multiplies the optimizer's learning rate in the step that starts at `step`."""
        warmed = tf.cast(step + 1, tf.float32) / max(1, self._warmup_steps)
        return self.rate_scale * tf.minimum(warmed, 1)

    def learning_rate(self, step: int) -> float:
        return float(self.model.optimizer.learning_rate * self.rate_factor(step))

    def count_loss(self, loss: Any) -> None:
        self._epoch_loss.value.assign_add([loss, 1])

    def take_epoch_loss(self) -> float:
        total, steps = self._epoch_loss.numpy()
        self._epoch_loss.assign(np.zeros(2))
        return float(total / steps)

    def take_from_chief(self, strategy: Strategy) -> None:
        for variable in self.variables if strategy.workers > 1 else ():
            variable.assign(strategy.from_chief(np.asarray(variable.numpy())))

    def blocks(self) -> Iterator[Block]:
        """What this worker saves. The values may be the variables' own memory."""
        for index, variable in enumerate(self.variables):
            tensor = variable.value.read_value()
            is_plain = (
                "CPU" in tensor.device and np.dtype(tensor.dtype.as_numpy_dtype).kind in "fiu"
            )
            yield Block(index, None, np.asarray(memoryview(tensor) if is_plain else tensor.numpy()))

    def read(self, saved: SavedState, index: int) -> Any:
        """This worker's values of a variable, on the host: a device may not fit them twice."""
        return saved.values(index)

    def assign(self, index: int, values: Any) -> None:
        """What `read` has given."""
        self.variables[index].assign(values)

    def check_fits(self, saved: SavedState) -> None:
        for old, new in itertools.zip_longest(saved.manifest.variables, describe(self.variables)):
            # Names are not compared: Keras makes them up, and a module may too.
            if not old or not new or (old.shape, _family(old)) != (new.shape, _family(new)):
                raise InputError(
                    f"{saved.run.root} holds another model: it has {old or 'no more variables'} "
                    f"where model_fn now builds {new or 'no more'}; use a new run directory"
                )


def _family(variable: VariableInfo) -> str:
    """Counters have 64 bits on TensorFlow, and 32 on JAX."""
    return "int" if variable.dtype in ("int32", "int64") else variable.dtype


def describe(variables: list[keras.Variable]) -> list[VariableInfo]:
    return [VariableInfo(path=v.path, shape=list(v.shape), dtype=v.dtype) for v in variables]


def restore_newest_good(
    state: RunState,
    strategy: Strategy,
    run: RunDirectory,
    candidates: list[CheckpointId],
    notice: Callable[[str], None],
) -> tuple[CheckpointId, Encoded]:
    """Load the newest checkpoint that every replica reads whole, and its callbacks' state."""
    problems: list[str] = []
    for checkpoint in reversed(candidates):
        saved, values, problem = None, None, "another worker could not read it"
        try:
            saved = SavedState(run, checkpoint)
            state.check_fits(saved)
            values = [state.read(saved, index) for index in range(len(state.variables))]
        except DamagedCheckpointError as error:
            problem = str(error)
        failures = strategy.sum_array(np.array([values is None], np.int64))[0]
        if saved and values and not failures:
            for index, value in enumerate(values):
                state.assign(index, value)
            if problems and strategy.is_chief:
                damaged = "; ".join(problems)
                notice(f"Damaged checkpoint: {damaged}. Going back to step {checkpoint.step}.")
            return checkpoint, saved.callbacks()
        problems.append(f"step {checkpoint.step} ({problem})")
    raise ConvoyError(
        f"every checkpoint in {run.url(rundir.CHECKPOINTS)} is damaged: {'; '.join(problems)}. "
        "Restore one from a backup, or start over in a new run directory."
    )
