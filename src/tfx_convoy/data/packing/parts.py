"""The stored form of packed records.

Each source file becomes parts of a few megabytes. A part is a table with a row for each record
(offset, length, CRC-32), followed by the records. Where Parquet stays in columns, a page of a few
rows takes the place of a record.

ArrayRecord would do the same job, but it opens files by path, and takes `s3://` for a local one.
"""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from tfx_convoy.data.order import scramble
from tfx_convoy.storage import Store


class _Sliceable(Protocol):
    def __getitem__(self, some: slice, /) -> Any: ...


Batch = TypeVar("Batch", bound=_Sliceable)
Bytes = TypeVar("Bytes", bytes, memoryview)

ROW = np.dtype([("offset", "<u4"), ("length", "<u4"), ("crc", "<u4")])
_PART_BYTES = 4 << 20
_PART_RECORDS = 1 << 15
_CRC_START = 1  # From 0, a row of zeros would pass as an empty record.


def name_of(part: int) -> str:
    return f"part-{part:05d}"


def mixed(key: int, part: int, records: int) -> NDArray[np.intp]:
    """Shuffle a part. Neighbours in a source are often alike, and an epoch moves them together."""
    return np.argsort(scramble(key, part, np.arange(records)))  # No two scramble alike.


def cut(batches: Iterable[tuple[Batch, NDArray[np.int64]]]) -> Iterator[tuple[list[Batch], int]]:
    """Each batch comes with its records' sizes. Yield each part's pieces and its size."""
    pieces: list[Batch] = []
    count = size = 0
    for batch, sizes in batches:
        start = 0
        while start < len(sizes):
            totals = size + np.cumsum(sizes[start : start + _PART_RECORDS - count])
            taken = min(len(totals), int(np.searchsorted(totals, _PART_BYTES)) + 1)
            pieces.append(batch[start : start + taken])
            start, count, size = start + taken, count + taken, int(totals[taken - 1])
            if size >= _PART_BYTES or count == _PART_RECORDS:
                yield pieces, size
                pieces, count, size = [], 0, 0
    if pieces:
        yield pieces, size


def sizes(records: list[bytes]) -> NDArray[np.int64]:
    return np.fromiter(map(len, records), np.int64, len(records))


def _checksums(records: list[Bytes]) -> list[int]:
    return list(map(isal_zlib.crc32, records, itertools.repeat(_CRC_START)))


def encode(records: list[bytes]) -> bytes:
    table = np.empty(len(records), ROW)
    table["length"] = sizes(records)
    table["offset"] = table.nbytes + np.cumsum(table["length"]) - table["length"]
    table["crc"] = _checksums(records)
    return b"".join([table.tobytes(), *records])


def decode(table: NDArray[np.void], data: Bytes, start: int) -> list[Bytes] | None:
    """Cut some rows' records out of the part's bytes after `start`. None means damage."""
    rows = zip(table["offset"].tolist(), table["length"].tolist(), strict=True)
    records = [data[offset - start : offset - start + length] for offset, length in rows]
    return records if _checksums(records) == table["crc"].tolist() else None


class PartWriter:
    """Stores a file's parts. Each is written while the next is made, since writes mostly wait."""

    def __init__(self, folder: Store, mix_key: int) -> None:
        self.counts: list[int] = []
        self.record_bytes = 0
        self._folder, self._mix_key = folder, mix_key
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown()
        if not error_type:
            self._wait()

    def mixed(self, records: int) -> NDArray[np.intp]:
        """Return the order that the next part's records must have."""
        return mixed(self._mix_key, len(self.counts), records)

    def add(self, entries: list[bytes], records: int, record_bytes: int) -> None:
        """The entries are the records themselves, or their pages."""
        name, content = name_of(len(self.counts)), encode(entries)
        self._wait()
        self._writing = self._thread.submit(self._folder.write, name, content)
        self.counts.append(records)
        self.record_bytes += record_bytes

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()
