"""A worker's file in a checkpoint. It has the safetensors layout, so that other tools can open it.

The library itself would hold a second copy of the state in memory, and cannot write to a store.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.documents import Document, Record
from tfx_convoy.storage import MissingFileError, Store
from tfx_convoy.training.step.state import VariableBlock

_CHUNK_BYTES = 1 << 20
_KINDS = {"f": "F", "i": "I", "u": "U"}
_NAMED_TYPES = {"bool": "BOOL", "bfloat16": "BF16"}


class DamagedCheckpointError(Exception):
    """The message says what is wrong with it."""


class Slice(Record):
    """A box of one array's values, in C order. Most arrays are one slice."""

    variable: int
    start: list[int]
    shape: list[int]
    file: str
    offset: int
    sha256: str

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + size) for a, size in zip(self.start, self.shape, strict=True))


class StateFile(Record):
    name: str
    size: int
    header_size: int
    header_sha256: str


class Receipt(Document):
    """Tells the chief that a worker's file is whole, and what it holds."""

    file: StateFile
    slices: list[Slice]


def write_slices(
    store: Store, folder: str, name: str, blocks: Sequence[VariableBlock], paths: Sequence[str]
) -> Receipt:
    header = _header(blocks, paths)
    slices, offset = [], len(header)
    with store.writer(f"{folder}/{name}") as stream:
        stream.write(header)
        for variable, start, values in blocks:
            content, digest = values.reshape(-1).view(np.uint8).data, hashlib.sha256()
            for first in range(0, len(content), _CHUNK_BYTES):  # or a store would buffer it all
                digest.update(chunk := content[first : first + _CHUNK_BYTES])
                stream.write(chunk)
            place = {"variable": variable, "start": start, "shape": values.shape, "offset": offset}
            slices.append(
                Slice.model_validate(place | {"file": name, "sha256": digest.hexdigest()})
            )
            offset += len(content)
    checksum = hashlib.sha256(header).hexdigest()
    file = StateFile(name=name, size=offset, header_size=len(header), header_sha256=checksum)
    return Receipt(file=file, slices=slices)


def _header(blocks: Sequence[VariableBlock], paths: Sequence[str]) -> bytes:
    entries, offset = {}, 0
    for variable, start, values in blocks:
        kind, shape = _NAMED_TYPES.get(values.dtype.name), values.shape
        if values.dtype.kind in _KINDS and values.itemsize in (1, 2, 4, 8):
            kind = f"{_KINDS[values.dtype.kind]}{8 * values.itemsize}"
        elif not kind:  # such as a callback's array of text
            kind, shape = "U8", (values.nbytes,)
        name = f"{variable}:{paths[variable]}" + (f"@{list(start)}" if any(start) else "")
        span = [offset, offset := offset + values.nbytes]
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_slices(
    store: Store, folder: str, slices: Sequence[Slice], dtypes: Sequence[Any]
) -> list[NDArray[Any]]:
    """`dtypes` are by variable."""
    spans = [
        (s.file, s.offset, math.prod(s.shape) * dtypes[s.variable].itemsize, s.sha256)
        for s in slices
    ]
    return [
        np.frombuffer(content, dtypes[each.variable]).reshape(each.shape)
        for each, content in zip(slices, read_checked(store, folder, spans), strict=True)
    ]


def read_checked(
    store: Store, folder: str, spans: Sequence[tuple[str, int, int, str]]
) -> list[bytes]:
    """Read each (file, offset, size, SHA-256), all at once."""
    ranges = [
        (f"{folder}/{file}", offset, offset + size) for file, offset, size, _ in spans if size
    ]
    try:
        read = iter(store.read_ranges(ranges) if ranges else ())
    except MissingFileError:
        raise DamagedCheckpointError(f"{spans[0][0]} is missing") from None
    contents = [next(read) if size else b"" for _, _, size, _ in spans]
    for (file, _, _, digest), content in zip(spans, contents, strict=True):
        if hashlib.sha256(content).hexdigest() != digest:
            raise DamagedCheckpointError(f"{file} has a wrong checksum")
    return contents
