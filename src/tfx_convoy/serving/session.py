"""Loads and runs a SavedModel with the C++ loader that TF Serving uses, through TensorFlow's C API.

Python's loaders are other programs, and forgive models that this one refuses.
"""

import contextlib
import importlib
import importlib.util
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_void_p
from pathlib import Path
from typing import Any, Self

import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving import c_api, graph, requests
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.storage import Store

_BUILT_INTO_SERVING = ("tensorflow_text", "tensorflow_decision_forests")


class SessionModel:
    def __init__(self, model_dir: str | Path) -> None:
        if not tf.saved_model.contains_saved_model(str(model_dir)):
            raise InputError(f"{model_dir} holds no saved_model.pb; give one model's folder")
        for name in filter(importlib.util.find_spec, _BUILT_INTO_SERVING):
            importlib.import_module(name)  # They bring ops of their own.
        api, self.meta_graph = c_api.library(), graph.read_meta_graph(Store(str(model_dir)))
        self._graph, options = api.TF_NewGraph(), api.TF_NewSessionOptions()
        try:
            with c_api.checked() as status:
                self._session = api.TF_LoadSessionFromSavedModel(
                    options,
                    None,
                    bytes(Path(model_dir)),
                    (c_char_p * 1)(b"serve"),
                    1,
                    self._graph,
                    None,
                    status,
                )
        except tf.errors.OpError:
            api.TF_DeleteGraph(self._graph)
            raise
        finally:
            api.TF_DeleteSessionOptions(options)
        self._close = weakref.finalize(self, c_api.delete_session, self._session, self._graph)
        self._close.atexit = False  # Another thread may still be running it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def signature(self, name: str) -> SignatureDef:
        return graph.signature_named(self.meta_graph.signature_def, name)

    def _places(self, infos: Sequence[TensorInfo]) -> Any:
        places = (c_api.Output * len(infos))()
        for place, info in zip(places, infos, strict=True):
            name, _, index = info.name.partition(":")
            place.operation = c_api.library().TF_GraphOperationByName(self._graph, name.encode())
            if not place.operation:
                raise InputError("TF Serving takes and gives only plain tensors, not sparse ones")
            place.index = int(index or 0)
        return places

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        signature: str = DEFAULT_SIGNATURE,
        wanted: Sequence[str] = (),
    ) -> Arrays:
        """Return the `wanted` outputs, or by default all."""
        if not self._close.alive:
            raise RuntimeError("the model has been closed")
        api, definition = c_api.library(), self.signature(signature)
        inputs = requests.defaults_of(definition) | dict(inputs)
        if inputs.keys() != definition.inputs.keys():
            raise InputError(
                f"{signature} takes {', '.join(sorted(definition.inputs))}, "
                f"and was given {', '.join(sorted(inputs)) or 'nothing'}"
            )
        names, infos = [*(wanted or definition.outputs)], [definition.inputs[key] for key in inputs]
        feeds, fetches = self._places(infos), self._places([definition.outputs[n] for n in names])
        with contextlib.ExitStack() as stack:
            pairs = zip(inputs.values(), infos, strict=True)
            given = [
                c_api.tensor_of(value, tf.as_dtype(info.dtype), stack) for value, info in pairs
            ]
            results = (c_void_p * len(names))()
            with c_api.checked() as status:
                api.TF_SessionRun(
                    self._session,
                    None,
                    feeds,
                    (c_void_p * len(given))(*given),
                    len(given),
                    fetches,
                    results,
                    len(names),
                    None,
                    0,
                    None,
                    status,
                )
            for result in results:
                stack.callback(api.TF_DeleteTensor, result)
            return dict(zip(names, map(c_api.array_of, results), strict=True))

    def predict(self, examples: Sequence[bytes], signature: str = DEFAULT_SIGNATURE) -> Arrays:
        """Run a signature on serialized tf.Examples."""
        return self.run(requests.inputs_for(self.signature(signature), examples), signature)

    def warm_up(self, model: Store) -> None:
        """Run the warm-up requests in a model's folder, which may be another's."""
        for request in requests.warmups_in(model):
            self.run(request.inputs, request.signature)
