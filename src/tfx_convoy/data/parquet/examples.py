"""Writes columns as serialized tf.Examples, a column at a time.

Filling a message for each row in Python takes over ten times as long.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.parquet.columns import Leaf, offsets_of

_BYTES = pa.large_binary()
_NOTHING = pa.scalar(b"", _BYTES)
# Field numbers in feature.proto. A map's key, a list's values and all else here have number 1.
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST, _MAP_VALUE = 1, 2, 3, 2


def encode(columns: Mapping[str, Leaf], rows: int, *, with_empty: bool = False) -> list[bytes]:
    """The values are as `converted` gives them. A row has no feature for an empty column."""
    entries = [pa.repeat(_NOTHING, rows)]
    for name, leaf in sorted(columns.items()):
        key = _field(1, pa.array([name.encode()], _BYTES))[0]
        entry = _field(1, _joined(key, _field(_MAP_VALUE, _feature(leaf))))
        is_there = np.diff(leaf.offsets) > 0
        entries.append(entry if with_empty else pc.if_else(is_there, entry, _NOTHING))
    return list(_field(1, _joined(*entries)).to_numpy(False))


def sizes(columns: Mapping[str, Leaf], rows: int) -> NDArray[np.int64]:
    """Return the length that each of the records of `encode` would have."""
    entries = np.zeros(rows, np.int64)
    for name, leaf in columns.items():
        values, counts = leaf.values, np.diff(leaf.offsets)
        if values.type == pa.float32():
            content = _field_size(4 * counts)
        elif values.type == _BYTES:
            each = _field_size(pc.binary_length(values).to_numpy())
            content = np.diff(offsets_of(each)[leaf.offsets])
        else:
            content = _field_size(
                np.diff(offsets_of(_varint_size(values.to_numpy()))[leaf.offsets])
            )
        key = _field_size(np.array([len(name.encode())]))
        entries += _field_size(key + _field_size(_field_size(content))) * (counts > 0)
    return _field_size(entries)


def _field_size(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return lengths + _varint_size(lengths) + 1


def _varint_size(numbers: NDArray[np.int64]) -> NDArray[np.int8]:
    unsigned, size = numbers.view(np.uint64), np.ones(len(numbers), np.int8)
    for bits in range(7, int(unsigned.max(initial=0)).bit_length(), 7):
        size += unsigned >= 1 << bits
    return size


def _feature(leaf: Leaf) -> pa.Array:
    def joined_in_rows(items: pa.Array) -> pa.Array:
        return pc.binary_join(pa.LargeListArray.from_arrays(leaf.offsets, items), _NOTHING)

    values = leaf.values
    if values.type == _BYTES:
        return _field(_BYTES_LIST, joined_in_rows(_field(1, values)))
    if values.type == pa.float32():
        return _field(
            _FLOAT_LIST, _field(1, joined_in_rows(values.view(pa.binary(4)).cast(_BYTES)))
        )
    return _field(_INT64_LIST, _field(1, joined_in_rows(_varints(values.to_numpy()))))


def _joined(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, _NOTHING)


def _field(number: int, contents: pa.Array) -> pa.Array:
    tag = pa.scalar(bytes([number << 3 | 2]), _BYTES)
    return _joined(tag, _varints(pc.binary_length(contents).to_numpy()), contents)


def _varints(numbers: NDArray[np.int64]) -> pa.Array:
    """Seven bits to a byte, lowest first. The top bit says that another byte follows."""
    unsigned = numbers.view(np.uint64)
    shifts = np.arange(0, max(1, int(unsigned.max(initial=0)).bit_length()), 7, dtype=np.uint64)
    rests = unsigned[:, None] >> shifts
    is_needed = (rests > 0) | (shifts == 0)
    data = (rests.astype(np.uint8) & 0x7F | (rests > 0x7F).view(np.uint8) << 7)[is_needed]
    offsets = np.concatenate([[0], np.cumsum(is_needed.sum(1))])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BYTES, len(numbers), buffers)
