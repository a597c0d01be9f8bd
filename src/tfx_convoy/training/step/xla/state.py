"""The copies of the model's variables on a mesh's devices.

The originals stay on the hosts, where callbacks, checkpoints and the export find them. A replicated
variable comes back after each call. A sharded one comes back only when all workers ask for it.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.keras_internals import key_of

Region = tuple[range, ...]


def on_host(array: Any) -> NDArray[Any]:
    """Return the values of a replicated array, with no exchange."""
    return np.asarray(array.addressable_data(0))


class DeviceState:
    def __init__(self, replicated: Any, hosts: Reducer, processes: list[int]) -> None:
        """`processes` has JAX's number for each rank."""
        self.shardings: dict[int, Any] = {}
        """It has the variables that are not replicated."""
        self._replicated, self._hosts, self._processes = replicated, hosts, processes
        self._arrays: dict[int, tuple[Any, Any]] = {}
        """It has each variable beside its copy, so that no other can get its key."""
        self._newer: dict[int, Any] = {}
        """It has the variables that a step has written since the host last had their values."""

    def sharding_of(self, variable: Any) -> Any:
        return self.shardings.get(key_of(variable), self._replicated)

    def arrays(self, variables: Iterable[Any]) -> list[Any]:
        return [self._array(each) for each in variables]

    def _array(self, variable: Any) -> Any:
        if (key := key_of(variable)) not in self._arrays:
            value, sharding = np.asarray(variable.numpy()), self.sharding_of(variable)
            copy = jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
            self._arrays[key] = variable, copy
        return self._arrays[key][1]

    def store(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            self._arrays[key := key_of(variable)] = variable, array
            self._newer[key] = variable

    def refresh(self, unchanged: Collection[int] = ()) -> None:
        """Have the next step take the hosts' values. What has not come back cannot have changed."""
        kept = (key for key in self._arrays if key in self._newer or key in unchanged)
        self._arrays = {key: self._arrays[key] for key in kept}

    def forget(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            self._arrays.pop(key_of(variable), None)

    def pull(self) -> None:
        """Bring the replicated variables back."""
        keys = [key for key in self._newer if key not in self.shardings]
        values = jax.device_get([self._arrays[key][1].addressable_data(0) for key in keys])
        for key, value in zip(keys, values, strict=True):
            self._newer.pop(key).assign(np.array(value))

    def gather(self) -> None:
        """Bring the sharded variables back too. Every worker must call it."""
        self.pull()
        for key in list(self._newer):
            variable, array = self._arrays[key]
            whole = np.empty(array.shape, array.dtype)
            own = {_region(each.index, array.shape): each.data for each in array.addressable_shards}
            for region, ranks in self._holders(variable).items():
                box = tuple(slice(side.start, side.stop) for side in region)
                part = np.array(own[region] if region in own else whole[box])
                is_everywhere = len(ranks) == self._hosts.size
                whole[box] = part if is_everywhere else self._hosts.broadcast(part, min(ranks))
            self._newer.pop(key).assign(whole)

    def own_regions(self, variable: Any) -> list[Region]:
        """List the parts of a variable that this worker is the first to hold."""
        holders = self._holders(variable).items()
        return [region for region, ranks in holders if min(ranks) == self._hosts.rank]

    def _holders(self, variable: Any) -> dict[Region, set[int]]:
        shape, found = tuple(variable.shape), dict[Region, set[int]]()
        for device, index in self.sharding_of(variable).devices_indices_map(shape).items():
            rank = self._processes.index(device.process_index)
            found.setdefault(_region(index, shape), set()).add(rank)
        return found


def _region(index: tuple[slice, ...], shape: tuple[int, ...]) -> Region:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))
