"""A model in this process that answers as a server's client does."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfx_convoy import storage
from tfx_convoy.errors import InputError
from tfx_convoy.serving import requests
from tfx_convoy.serving.protocol.client import Metadata, ModelSpec, Predictor
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.serving.session import SessionModel


class _Local:
    def __init__(self, model: SessionModel) -> None:
        self._model = model

    def metadata(self, target: ModelSpec) -> Metadata:
        return Metadata(0, self._model.meta_graph.signature_def)

    def predict(self, target: ModelSpec, signature: str, inputs: Arrays) -> Arrays:
        try:
            return self._model.run(inputs, signature)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            raise InputError(f"the model refused it: {requests.cause_of(error)}") from None


@contextlib.contextmanager
def loaded(folder: str) -> Iterator[Predictor]:
    with storage.local_copy(folder) as copy:
        try:
            model = SessionModel(copy)
        except (tf.errors.OpError, OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{folder} cannot be loaded: {requests.cause_of(error)}") from None
        with model:
            yield _Local(model)
