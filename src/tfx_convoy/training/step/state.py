"""All that a run must remember besides its step, and how every replica comes to hold it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import Recipe
from tfx_convoy.training.reduce.reducer import Reducer

Region = tuple[range, ...]
ReadValues = Callable[[Region | None], NDArray[Any]]
"""Gives a region of one saved variable, or for None the whole."""


class Block(NamedTuple):
    """Values of one variable that a worker holds."""

    variable: int
    start: tuple[int, ...]
    values: NDArray[Any]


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

    def take_from_chief(self, workers: Reducer) -> None:
        for variable in self.variables if workers.size > 1 else ():
            variable.assign(workers.broadcast(np.asarray(variable.numpy())))

    def blocks(self) -> Iterator[Block]:
        """What this worker saves. The values may be the variables' own memory."""
        for index, variable in enumerate(self.variables):
            tensor = variable.value.read_value()
            is_plain = (
                "CPU" in tensor.device and np.dtype(tensor.dtype.as_numpy_dtype).kind in "fiu"
            )
            values = np.asarray(memoryview(tensor) if is_plain else tensor.numpy())
            yield Block(index, (0,) * values.ndim, values)

    def read(self, index: int, saved: ReadValues) -> Any:
        """This worker's values of a variable, on the host: a device may not fit them twice."""
        return saved(None)

    def assign(self, index: int, values: Any) -> None:
        """What `read` has given."""
        self.variables[index].assign(values)
