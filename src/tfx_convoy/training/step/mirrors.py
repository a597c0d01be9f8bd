"""Copies of the model's variables on further devices.

There is one Keras model, and its variables are the originals. A function that was traced on it
runs on another device by being handed that device's copies in their place.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals


class Mirrors:
    def __init__(self, make_copies: Callable[[Any], list[Any]]) -> None:
        self._make_copies = make_copies
        self._pairs: dict[int, tuple[Any, list[Any]]] = {}

    def add(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            if id(variable.handle) not in self._pairs:
                with tf.init_scope():
                    copies = self._make_copies(variable)
                if copies:  # or this would keep a program's earlier models in memory
                    self._pairs[id(variable.handle)] = variable, copies

    def copies_of(self, variable: Any) -> list[Any]:
        return self._pairs.get(id(variable.handle), (variable, []))[1]

    def call(self, function: Any, copy: int, arguments: Any) -> Any:
        """Run a traced function on the copies that have this number."""
        captured = [
            self._pairs[id(tensor)][1][copy].handle if id(tensor) in self._pairs else tensor
            for tensor in function.captured_inputs
        ]
        return keras_internals.call_with_captures(function, graphs.tensors_in(arguments), captured)

    def refresh(self) -> None:
        """Call after any change to the originals that a step did not make."""
        for original, copies in self._pairs.values():
            for copy in copies:
                copy.assign(original)
