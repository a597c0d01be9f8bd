"""Loads a SavedModel into a session, as TF Serving does.

Eager loading forgives models that a session cannot run, so it proves nothing about serving.
"""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.storage import Store

_BUILT_INTO_SERVING = ("tensorflow_text", "tensorflow_decision_forests")


class SessionModel:
    def __init__(self, model_dir: str | Path) -> None:
        if not tf.saved_model.contains_saved_model(str(model_dir)):
            raise InputError(f"{model_dir} holds no saved_model.pb; give one model's folder")
        for name in filter(importlib.util.find_spec, _BUILT_INTO_SERVING):
            importlib.import_module(name)  # for their ops
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            self.meta_graph = tf.compat.v1.saved_model.load(
                self._session, ["serve"], str(model_dir)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def signature(self, name: str) -> Any:
        return graph.signature_named(self.meta_graph.signature_def, name)

    def run(
        self,
        inputs: Mapping[str, Any],
        signature: str = DEFAULT_SIGNATURE,
        wanted: Sequence[str] = (),
    ) -> Arrays:
        """Return the `wanted` outputs, or by default all."""
        definition = self.signature(signature)
        inputs = requests.defaults_of(definition) | dict(inputs)
        if inputs.keys() != definition.inputs.keys():
            raise InputError(
                f"{signature} takes {', '.join(sorted(definition.inputs))}, "
                f"and was given {', '.join(sorted(inputs)) or 'nothing'}"
            )
        fetches = {name: definition.outputs[name].name for name in wanted or definition.outputs}
        feed = {tensor.name: inputs[name] for name, tensor in definition.inputs.items()}
        return dict(self._session.run(fetches, feed))

    def predict(self, examples: Sequence[bytes], signature: str = DEFAULT_SIGNATURE) -> Arrays:
        """Run a signature on serialized tf.Examples."""
        return self.run(requests.inputs_for(self.signature(signature), examples), signature)

    def warm_up(self, model: Store) -> None:
        """Run the warm-up requests in a model's folder, which may be another's."""
        for request in requests.warmups_in(model):
            self.run(request.inputs, request.signature)
