"""Loads a SavedModel into a session, as TF Serving does.

Eager loading forgives models that a session cannot run, so it proves nothing about serving.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.core.errors import InputError


class SessionModel:
    def __init__(self, model_dir: str | Path) -> None:
        if not tf.saved_model.contains_saved_model(str(model_dir)):
            raise InputError(f"{model_dir} holds no saved_model.pb; give one model's folder")
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(model_dir))
        self._signatures = graph.signature_def

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def predict(
        self, examples: Sequence[bytes], signature: str = "serving_default"
    ) -> dict[str, NDArray[Any]]:
        """Run a signature on serialized tf.Examples."""
        if signature not in self._signatures:
            names = sorted(name for name in self._signatures if not name.startswith("__"))
            raise InputError(f"the model has no signature {signature}, only {', '.join(names)}")
        definition = self._signatures[signature]
        fetches = {name: tensor.name for name, tensor in definition.outputs.items()}
        feed = {definition.inputs["examples"].name: list(examples)}
        return dict(self._session.run(fetches, feed))
