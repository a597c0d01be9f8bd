"""Large gradients travel in buckets, ahead of the step's one buffer.

Over a network, each bucket leaves as soon as the backward pass has made it.
"""

import itertools
import math
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.per_row.gradients import LocalGradients

BUCKET_NUMBERS = 1 << 17
"""At the least. Sending them takes longer than the Python around it, even at 10 Gbit/s."""


class Buckets:
    """They follow from the graph alone, so every worker sends the same ones in the same order."""

    def __init__(
        self, local: LocalGradients, devices: Devices, sliced: Collection[int], wire: Any
    ) -> None:
        """Of the `sliced` gradients, a worker gets only its slice. `wire` is a type, or None."""
        self._devices, self._sliced, self._wire = devices, sliced, wire
        self._variables = local.variables
        # An exchange inside the backward pass would meet a bucket on its way.
        self.overlaps = devices.is_plain_host and devices.reducer.is_remote and not local.exchanges
        self._groups: list[list[int]] = []
        filling: list[int] = []
        for place in local.dense_in_order:
            if place in sliced:
                self._groups.append([place])
            elif self.overlaps and local.variables[place].dtype == "float32":
                filling.append(place)
                if sum(map(self._size, filling)) >= BUCKET_NUMBERS:
                    self._groups.append(filling)
                    filling = []
        self.overlaps &= bool(self._groups)
        self.specs = {
            place: tf.TensorSpec(self._shape(place), local.variables[place].dtype)
            for group in self._groups
            for place in group
        }
        """Of the sums, by their places among the gradients."""

    def start(self, gradients: dict[int, Any]) -> Any:
        """Return a token for `finish`."""
        token, holds = tf.constant(True), []
        operations = tf.compat.v1.get_default_graph().get_operations()
        for group in self._groups:
            vector = tf.concat([tf.reshape(gradients[place], [-1]) for place in group], 0)
            vector = tf.cast(vector, self._wire or vector.dtype)
            is_sliced = group[0] in self._sliced
            token = self._devices.queued_sums.start(vector, token, only_own_rows=is_sliced)
            holds.append((gradients[group[-1]].op, token.op))
        if self.overlaps:
            _hold_back(operations, holds)
        return token

    def finish(self, token: Any) -> dict[int, Any]:
        sums, token = {}, self._devices.counted(token)
        for group in self._groups:
            specs = [self.specs[place] for place in group]
            sizes = [spec.shape.num_elements() for spec in specs]
            like = tf.TensorSpec([sum(sizes)], self._wire or specs[0].dtype)
            vector = tf.cast(self._devices.queued_sums.finish(token, like), specs[0].dtype)
            for place, spec, part in zip(group, specs, tf.split(vector, sizes), strict=True):
                sums[place] = tf.reshape(part, spec.shape)
        return sums

    def _size(self, place: int) -> int:
        return int(math.prod(self._variables[place].shape))

    def _shape(self, place: int) -> Any:
        own = self._devices.reducer.own_rows(self._size(place))
        return [own.stop - own.start] if place in self._sliced else self._variables[place].shape


def _hold_back(operations: list[Any], holds: list[tuple[Any, Any]]) -> None:
    """Each hold is a bucket's last gradient and its start, for which the ops that follow wait.

    Nothing else needs a weight's gradient, so TensorFlow might leave them all until the end.
    """
    places = {operation: place for place, operation in enumerate(operations)}
    edges = [*(places[gradient] + 1 for gradient, _ in holds), len(operations)]
    for (first, end), (_, start) in zip(itertools.pairwise(edges), holds, strict=True):
        for operation in operations[first:end]:
            if any(places[x.op] < first and x.op.type != "Const" for x in operation.inputs):
                function_internals.add_control_input(operation, start)
