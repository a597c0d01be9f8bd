"""Tensors in the JSON of TF Serving's REST API."""

import base64
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.serving.requests import Array

HOW_TO_SEND_NONE = (
    "; TF Serving's REST API needs every input and takes no null, so for a missing value send "
    '"", NaN or the default, or use gRPC or tfx-convoy predict'
)
_JSON_TYPES = {"f": (float, int), "i": (int,), "u": (int,), "b": (bool,)}


def is_named(value: object) -> bool:
    """Tell whether it is an object of tensors by name, and not one value."""
    return isinstance(value, dict) and not (
        value.keys() == {"b64"} and isinstance(value["b64"], str)
    )


def to_json(array: Any, *, as_base64: bool, errors: str = "replace") -> Any:
    if isinstance(array, bytes):
        return (
            {"b64": base64.b64encode(array).decode()} if as_base64 else array.decode(errors=errors)
        )
    array = np.asarray(array)
    if array.dtype == np.float32:  # It gets the fewest digits that give the same float32.
        return array.astype(str).astype(float).tolist()
    if array.dtype != object:
        return array.tolist()
    if not array.ndim:
        return to_json(array.item(), as_base64=as_base64, errors=errors)
    return [to_json(item, as_base64=as_base64, errors=errors) for item in array]


def from_json(name: str, value: Any, dtype_enum: int) -> Array:
    """Be as strict as TF Serving: take no text for a number, and no fraction for an integer."""
    dtype = tf.as_dtype(dtype_enum)
    allowed = _JSON_TYPES.get(np.dtype(dtype.as_numpy_dtype).kind, ())

    def convert(item: Any) -> Any:
        if dtype == tf.string and isinstance(item, str):
            return item.encode()
        if dtype == tf.string and isinstance(item, dict) and not is_named(item):
            return base64.b64decode(item["b64"] + "=" * (-len(item["b64"]) % 4), validate=True)
        if isinstance(item, list):
            raise ValueError("its lists differ in length")
        if type(item) not in allowed:
            raise ValueError(f"{item!r:.60} is not {dtype.name}{HOW_TO_SEND_NONE * (item is None)}")
        return item

    try:
        nested = np.array(value, object)
        items = np.array([convert(item) for item in nested.ravel()], dtype.as_numpy_dtype)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{name}: {error}") from None
    return items.reshape(nested.shape)
