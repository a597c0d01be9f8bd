"""The state in its agent's memory, where it outlives the workers.

There are two files, written in turn, so a kill at any moment leaves one whole. Each has a header,
the variables' bytes, and then notes: what the variables are, and what the callbacks remember.

A survivor's own variables would save the copying, but a fault can leave those half updated, and a
lone worker has no survivor.
"""

import math
import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from pydantic import TypeAdapter

from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.system import linux
from tfx_convoy.training.checkpoint.format import VariableInfo
from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.plain_data import Encoded

_HEADER = struct.Struct("6Q")  # term, attempt, step, the sizes of values and notes, and a checksum
_CHUNK_BYTES = 256 << 10  # stays in the cache between its copy and its checksum
_NOTHING = (0, 0, 0)

Age = tuple[int, int, int]
"""Term, attempt and step. A later attempt's state wins, whatever its step."""
VARIABLES = TypeAdapter(list[VariableInfo])


def checksum(content: Any, start: int = 0) -> int:
    return int(google_crc32c.extend(start, np.frombuffer(content, np.uint8)))


class InMemory(CheckpointId):
    """A candidate to resume from, which one node has at least."""

    holder: int | None
    """The rank that passes it on, unless all have it."""


class Memory:
    """One node's. All of its workers read it, and only the first writes."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        self._maps: dict[int, NDArray[np.uint8]] = {}
        self._ages = {file: self._age_if_whole(file) for file in descriptors}
        self._file = self._size = self._checksum = 0

    def newest_of_all(self, workers: Reducer) -> InMemory | None:
        """Every worker must call this."""
        own = np.array([*self._ages.values(), _NOTHING, _NOTHING][:2], np.int64)
        held = [[tuple(age) for age in ages] for ages in workers.all_gather(own).tolist()]
        if (newest := max(map(max, held))) == _NOTHING:
            return None
        holders = [rank for rank, ages in enumerate(held) if newest in ages]
        holder = None if len(holders) == workers.size else holders[0]
        return InMemory(term=newest[0], attempt=newest[1], step=newest[2], holder=holder)

    def read(self, state: InMemory, workers: Reducer) -> "Recalled":
        """Every worker must call this."""
        content: Any = b""
        if state.holder in (None, workers.rank):
            age = state.term, state.attempt, state.step
            content = self._content(next(file for file, its in self._ages.items() if its == age))
        if state.holder is not None:
            content = broadcast_bytes(workers, content, state.holder)
        return Recalled(np.frombuffer(content, np.uint8))

    def forget(self) -> None:
        for file in self._descriptors:
            self._clear(file)

    def begin(self, size: int) -> None:
        """Give up the older state, for one with so many bytes of values. May raise OSError."""
        self._file = file = min(self._ages, key=self._ages.__getitem__)
        self._size = self._checksum = 0
        self._clear(file)
        for each in self._descriptors:
            if len(self._maps.get(each, ())) < (whole := _HEADER.size + size):
                if whole - os.fstat(each).st_size > linux.spare_memory() / 3:
                    raise OSError("too little of it is free")
                os.posix_fallocate(each, 0, whole)  # or a write would end in SIGBUS
                pages = mmap.mmap(each, whole, mmap.MAP_SHARED | mmap.MAP_POPULATE)
                self._maps[each] = np.frombuffer(pages, np.uint8)

    def append(self, content: NDArray[np.uint8]) -> int:
        """Return its checksum."""
        target, own = self._maps[self._file][_HEADER.size + self._size :], 0
        for start in range(0, len(content), _CHUNK_BYTES):
            chunk = content[start : start + _CHUNK_BYTES]
            target[start : start + len(chunk)] = chunk
            own = checksum(chunk, own)
        self._size += len(content)
        self._checksum = checksum(own.to_bytes(4), self._checksum)
        return own

    def commit(self, age: Age, variables: bytes, callbacks: bytes) -> None:
        notes = b"\n".join([variables, callbacks])
        with open(self._file, "r+b", closefd=False) as file:
            file.seek(_HEADER.size + self._size)
            file.write(notes)
        fields = *age, self._size, len(notes)
        os.pwrite(self._file, _HEADER.pack(*fields, _sealed(fields, notes, self._checksum)), 0)
        self._ages[self._file] = age

    def _clear(self, file: int) -> None:
        os.pwrite(file, bytes(_HEADER.size), 0)
        self._ages[file] = _NOTHING

    def _content(self, file: int) -> NDArray[np.uint8]:
        *_, values, notes, _ = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
        size = _HEADER.size + values + notes
        pages = mmap.mmap(file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        return np.frombuffer(pages, np.uint8)

    def _age_if_whole(self, file: int) -> Age:
        try:
            return Recalled(self._content(file)).checked_age()
        except (
            struct.error,
            ValueError,
            TypeError,
            OverflowError,
        ):  # never written, or cut short by a kill
            return _NOTHING


def _sealed(fields: tuple[int, ...], notes: bytes, of_values: int) -> int:
    return checksum(notes, checksum(repr(fields).encode(), of_values))


class Recalled:
    """Read like a checkpoint."""

    lists_all_variables = True

    def __init__(self, content: NDArray[np.uint8]) -> None:
        self._header = _HEADER.unpack_from(content.data)
        end = _HEADER.size + self._header[3]
        self._values, self._notes = content[_HEADER.size : end], content[end:].tobytes()
        variables, _, self._callbacks = self._notes.partition(b"\n")
        self.variables = VARIABLES.validate_json(variables)
        self._arrays = list(self._split())

    def _split(self) -> Iterator[NDArray[Any]]:
        offset = 0
        for each in self.variables:
            dtype, count = tf.as_dtype(each.dtype).as_numpy_dtype, math.prod(each.shape)
            yield (array := np.frombuffer(self._values, dtype, count, offset))
            offset += array.nbytes

    def checked_age(self) -> Age:
        total = 0
        for array in self._arrays:
            total = checksum(checksum(array.view(np.uint8)).to_bytes(4), total)
        is_whole = _sealed(self._header[:5], self._notes, total) == self._header[5]
        return self._header[:3] if is_whole else _NOTHING

    def values(self, index: int) -> NDArray[Any]:
        """Return a copy, since the file will be written again."""
        return self._arrays[index].reshape(self.variables[index].shape).copy()

    def callbacks(self) -> Encoded:
        return plain_data.unpacked(self._callbacks)
