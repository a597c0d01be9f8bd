"""Plain Python data as JSON plus arrays, exactly and without pickling."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

_SEQUENCES = {"list": list, "tuple": tuple}


class Encoded(NamedTuple):
    tree: Any
    arrays: list[NDArray[Any]]
    """Referred to by their place in this list, and not copied."""


def is_plain(value: Any) -> bool:
    if type(value) in _SEQUENCES.values():
        return all(map(is_plain, value))
    if type(value) is dict:
        return is_plain(list(value.items()))
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        return value.dtype.name not in ("object", "string")
    return value is None or isinstance(value, bool | int | float | str)


def encode(value: Any) -> Encoded:
    arrays: list[NDArray[Any]] = []

    def convert(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic | tf.Tensor):
            arrays.append(np.asarray(item, order="C"))
            return {"array": [len(arrays) - 1, str(arrays[-1].dtype)]}
        if isinstance(item, float):
            return {"float": item.hex()}  # JSON has neither infinity nor NaN
        if isinstance(item, dict):
            return {"dict": [[convert(key), convert(inner)] for key, inner in item.items()]}
        if isinstance(item, list | tuple):
            return {type(item).__name__: [convert(inner) for inner in item]}
        return item

    return Encoded(convert(value), arrays)


def decode(encoded: Encoded) -> Any:
    def convert(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind == "array":
            return encoded.arrays[content[0]].view(content[1])[()]
        if kind == "float":
            return float.fromhex(content)
        if kind == "dict":
            return {convert(key): convert(inner) for key, inner in content}
        return _SEQUENCES[kind](map(convert, content))

    return convert(encoded.tree)


def entry(tree: Any, key: str) -> Any:
    """One value of an encoded dict, which must hold no array."""
    return decode(Encoded(dict(tree["dict"])[key], []))


def packed(encoded: Encoded) -> bytes:
    """For another process of this release. It is never stored."""
    arrays = encoded.arrays
    line = json.dumps([encoded.tree, [[str(each.dtype), each.shape] for each in arrays]])
    return b"".join([line.encode(), b"\n", *(each.tobytes() for each in arrays)])


def unpacked(data: bytes) -> Encoded:
    offset = data.index(b"\n") + 1
    (tree, kinds), arrays = json.loads(data[:offset]), []
    for dtype, shape in kinds:
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy())
        offset += arrays[-1].nbytes
    return Encoded(tree, arrays)


def to_bytes(value: Any) -> bytes:
    return packed(encode(value))


def from_bytes(data: bytes) -> Any:
    return decode(unpacked(data))
