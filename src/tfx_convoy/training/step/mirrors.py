"""Copies of the model's variables for further lanes.

There is one Keras model, and its variables are the originals. A function that was traced on it
runs in another lane by being handed that lane's copies in their place.
"""

from collections.abc import Collection
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals, graphs
from tfx_convoy.training.keras_internals import key_of


class Mirrors:
    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, dict[int, Any]]] = {}
        """By an original's handle: it, and its copies by their lanes' first replicas."""

    def add(self, variable: Any, replica: int, device: str) -> None:
        _, copies = self._pairs.setdefault(key_of(variable), (variable, {}))
        if replica not in copies:
            with tf.init_scope(), tf.device(device):
                copies[replica] = tf.Variable(
                    variable.numpy(), dtype=variable.dtype, trainable=False
                )

    def call(self, function: Any, replica: int, arguments: Any) -> Any:
        """Run a traced function on that lane's copies."""
        captured = [
            self._pairs[id(tensor)][1][replica].handle if id(tensor) in self._pairs else tensor
            for tensor in function.captured_inputs
        ]
        return function_internals.call_with_captures(
            function, graphs.tensors_in(arguments), captured
        )

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def refresh(self, unchanged: Collection[int] = ()) -> None:
        for key, (original, copies) in self._pairs.items():
            for copy in () if key in unchanged else copies.values():
                copy.assign(original)
