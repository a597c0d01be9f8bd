"""A run's state when its variables are spread over the workers' devices."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from tfx_convoy.config.options import Recipe
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.step.state import Block, ReadValues, Region, RunState


class _HostVariable:
    """JAX has no float64, which checkpoints of the other strategies hold."""

    def __init__(self, path: str, value: NDArray[Any]) -> None:
        self.path, self.shape, self.dtype, self.value = path, value.shape, value.dtype.name, value

    def numpy(self) -> NDArray[Any]:
        return self.value

    def assign(self, value: Any) -> None:
        self.value = np.array(value, self.dtype)


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


class MeshState(RunState):
    is_spread = True

    def __init__(
        self, model: keras.Model, recipe: Recipe, replicas: int, survey: Survey, rank: int
    ) -> None:
        super().__init__(model, recipe, replicas, survey)
        self._is_chief = rank == 0
        self.last_rate = 0.0

    def _own_variable(self, name: str, value: NDArray[Any]) -> Any:
        return _HostVariable(name, value)

    def learning_rate(self, step: int) -> float:
        """As the last step found it, since the chief alone cannot compute on the mesh."""
        return self.last_rate

    def count_loss(self, loss: Any) -> None:
        self._epoch_loss.assign(self._epoch_loss.value + [float(loss), 1])  # noqa: RUF005

    def take_from_chief(self, workers: Reducer, which: Sequence[bool] | None = None) -> None:
        """Whatever changes a variable has run on every worker."""

    def blocks(self) -> Iterator[Block]:
        for index, variable in enumerate(self.variables):
            value = variable.value
            if isinstance(variable, _HostVariable) or value.is_fully_replicated:
                if self._is_chief:
                    yield Block(index, (0,) * value.ndim, np.asarray(value))
                continue
            for shard in value.addressable_shards:
                if shard.replica_id == 0:  # the others are copies of it
                    start = tuple(side.start for side in _region(shard.index, value.shape))
                    yield Block(index, start, np.asarray(shard.data))

    def read(self, index: int, saved: ReadValues) -> Any:
        variable = self.variables[index]
        if isinstance(variable, _HostVariable):
            return saved(None)
        shape, sharding = variable.value.shape, variable.value.sharding
        own = {_region(i, shape) for i in sharding.addressable_devices_indices_map(shape).values()}
        return {region: saved(region) for region in own}

    def assign(self, index: int, values: Any) -> None:
        variable = self.variables[index]
        if isinstance(variable, _HostVariable):
            variable.assign(values)
            return
        shape, sharding = variable.value.shape, variable.value.sharding
        variable.assign(
            jax.make_array_from_callback(shape, sharding, lambda i: values[_region(i, shape)])
        )
