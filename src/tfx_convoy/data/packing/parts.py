"""The stored form of packed records.

Each source file becomes parts of a few megabytes. A part is a table with a row for each record
(offset, length, CRC-32), followed by the records.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.data.order import scramble

ROW = np.dtype([("offset", "<u4"), ("length", "<u4"), ("crc", "<u4")])
_PART_BYTES = 4 << 20
_PART_RECORDS = 1 << 15
_CRC_START = 1  # from 0, a row of zeros would pass as an empty record


def name_of(part: int) -> str:
    return f"part-{part:05d}"


def mixed(key: int, part: int, records: int) -> NDArray[np.intp]:
    """Neighbours in a source are often alike, and an epoch moves neighbours together."""
    return np.argsort(scramble(key, part, np.arange(records)), stable=True)


def cut(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    part: list[bytes] = []
    size = 0
    for record in records:
        part.append(record)
        size += len(record)
        if size >= _PART_BYTES or len(part) >= _PART_RECORDS:
            yield part
            part, size = [], 0
    if part:
        yield part


def _checksums(records: list[bytes]) -> list[int]:
    return list(map(zlib.crc32, records, itertools.repeat(_CRC_START)))


def encode(records: list[bytes]) -> bytes:
    table = np.empty(len(records), ROW)
    table["length"] = list(map(len, records))
    table["offset"] = table.nbytes + np.cumsum(table["length"]) - table["length"]
    table["crc"] = _checksums(records)
    return b"".join([table.tobytes(), *records])


def decode(table: list[tuple[int, int, int]], data: bytes, start: int) -> list[bytes] | None:
    """The records of some rows, from the part's bytes after `start`. None if one is damaged."""
    records = [data[offset - start : offset - start + length] for offset, length, _ in table]
    return records if _checksums(records) == [crc for _, _, crc in table] else None
