"""The part of TensorFlow's C API that loads and runs a SavedModel."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike, NDArray

_STRING_BYTES = 24  # This is the size of a TF_TString.


class Output(ctypes.Structure):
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
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@contextlib.contextmanager
def checked() -> Iterator[int]:
    """Yield a status, and raise the error that it then holds."""
    status = library().TF_NewStatus()
    try:
        yield status
        if code := library().TF_GetCode(status):
            kind = tf.compat.v1.errors.exception_type_from_error_code(code)
            raise kind(None, None, library().TF_Message(status).decode(errors="replace"))
    finally:
        library().TF_DeleteStatus(status)


def tensor_of(value: ArrayLike, dtype: tf.DType, stack: contextlib.ExitStack) -> int:
    """It lasts as long as the stack."""
    api, array = library(), np.asarray(value, dtype.as_numpy_dtype, order="C")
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


def array_of(tensor: int) -> NDArray[Any]:
    api = library()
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


def delete_session(session: int, loaded_graph: int) -> None:
    with checked() as status:
        library().TF_DeleteSession(session, status)
    library().TF_DeleteGraph(loaded_graph)
