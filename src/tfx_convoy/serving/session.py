"""Loads and runs a SavedModel with the C++ loader that TF Serving uses, through TensorFlow's C API.

Python's loaders are other programs, and forgive models that this one refuses.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import weakref
from collections.abc import Iterator, Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.storage import Store

_BUILT_INTO_SERVING = ("tensorflow_text", "tensorflow_decision_forests")
_STRING_BYTES = 24  # This is the size of a TF_TString.


class _Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


_P = c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # Each has the result's type, and then the arguments'.
    "TF_NewStatus": (_P,),
    "TF_DeleteStatus": (None, _P),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_NewGraph": (_P,),
    "TF_DeleteGraph": (None, _P),
    "TF_GraphOperationByName": (_P, _P, c_char_p),
    "TF_NewSessionOptions": (_P,),
    "TF_DeleteSessionOptions": (None, _P),
    "TF_LoadSessionFromSavedModel": (_P, _P, _P, c_char_p, POINTER(c_char_p), c_int, _P, _P, _P),
    "TF_DeleteSession": (None, _P, _P),
    "TF_SessionRun": (None, _P, _P, _P, _P, c_int, _P, _P, c_int, _P, c_int, _P, _P),
    "TF_AllocateTensor": (_P, c_int, POINTER(c_int64), c_int, c_size_t),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_TensorData": (_P, _P),
    "TF_StringInit": (None, _P),
    "TF_StringCopy": (None, _P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}


@functools.cache
def _api() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@contextlib.contextmanager
def _checked() -> Iterator[int]:
    """Yield a status, and raise the error that it then holds."""
    status = _api().TF_NewStatus()
    try:
        yield status
        if code := _api().TF_GetCode(status):
            kind = tf.compat.v1.errors.exception_type_from_error_code(code)
            raise kind(None, None, _api().TF_Message(status).decode(errors="replace"))
    finally:
        _api().TF_DeleteStatus(status)


def _tensor_of(value: Any, dtype: tf.DType, stack: contextlib.ExitStack) -> int:
    """It lasts as long as the stack."""
    api, array = _api(), np.asarray(value, dtype.as_numpy_dtype, order="C")
    size = array.size * _STRING_BYTES if dtype == tf.string else array.nbytes
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor: int = api.TF_AllocateTensor(dtype.as_datatype_enum, shape, array.ndim, size)
    stack.callback(api.TF_DeleteTensor, tensor)
    data = api.TF_TensorData(tensor)
    if dtype == tf.string:
        texts = [tf.compat.as_bytes(each) for each in array.ravel()]
        for place, text in enumerate(texts):
            api.TF_StringInit(data + place * _STRING_BYTES)
            api.TF_StringCopy(data + place * _STRING_BYTES, text, len(text))
    elif size:
        ctypes.memmove(data, array.ctypes.data, size)
    return tensor


def _array_of(tensor: int) -> NDArray[Any]:
    api = _api()
    dtype, data = tf.as_dtype(api.TF_TensorType(tensor)), api.TF_TensorData(tensor)
    shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
    array = np.empty(shape, dtype.as_numpy_dtype)
    if dtype == tf.string:
        places = (data + place * _STRING_BYTES for place in range(array.size))
        array.ravel()[:] = [
            ctypes.string_at(api.TF_StringGetDataPointer(each), api.TF_StringGetSize(each))
            for each in places
        ]
    elif array.size:
        ctypes.memmove(array.ctypes.data, data, array.nbytes)
    return array


def _delete(session: int, loaded_graph: int) -> None:
    with _checked() as status:
        _api().TF_DeleteSession(session, status)
    _api().TF_DeleteGraph(loaded_graph)


class SessionModel:
    def __init__(self, model_dir: str | Path) -> None:
        if not tf.saved_model.contains_saved_model(str(model_dir)):
            raise InputError(f"{model_dir} holds no saved_model.pb; give one model's folder")
        for name in filter(importlib.util.find_spec, _BUILT_INTO_SERVING):
            importlib.import_module(name)  # They bring ops of their own.
        api, self.meta_graph = _api(), graph.read_meta_graph(Store(str(model_dir)))
        self._graph, options = api.TF_NewGraph(), api.TF_NewSessionOptions()
        try:
            with _checked() as status:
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
        self._close = weakref.finalize(self, _delete, self._session, self._graph)
        self._close.atexit = False  # Another thread may still be running it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def signature(self, name: str) -> Any:
        return graph.signature_named(self.meta_graph.signature_def, name)

    def _places(self, infos: Sequence[Any]) -> Any:
        places = (_Output * len(infos))()
        for place, info in zip(places, infos, strict=True):
            name, _, index = info.name.partition(":")
            place.operation = _api().TF_GraphOperationByName(self._graph, name.encode())
            if not place.operation:
                raise InputError("TF Serving takes and gives only plain tensors, not sparse ones")
            place.index = int(index or 0)
        return places

    def run(
        self,
        inputs: Mapping[str, Any],
        signature: str = DEFAULT_SIGNATURE,
        wanted: Sequence[str] = (),
    ) -> Arrays:
        """Return the `wanted` outputs, or by default all."""
        if not self._close.alive:
            raise RuntimeError("the model has been closed")
        api, definition = _api(), self.signature(signature)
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
            given = [_tensor_of(value, tf.as_dtype(info.dtype), stack) for value, info in pairs]
            results = (_P * len(names))()
            with _checked() as status:
                api.TF_SessionRun(
                    self._session,
                    None,
                    feeds,
                    (_P * len(given))(*given),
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
            return dict(zip(names, map(_array_of, results), strict=True))

    def predict(self, examples: Sequence[bytes], signature: str = DEFAULT_SIGNATURE) -> Arrays:
        """Run a signature on serialized tf.Examples."""
        return self.run(requests.inputs_for(self.signature(signature), examples), signature)

    def warm_up(self, model: Store) -> None:
        """Run the warm-up requests in a model's folder, which may be another's."""
        for request in requests.warmups_in(model):
            self.run(request.inputs, request.signature)
