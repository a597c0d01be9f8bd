"""Reads and writes TFRecord files in any store, and says where one is damaged.

TensorFlow's own reader knows neither s3:// nor which record it failed on.
"""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import google_crc32c
import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from tfx_convoy import storage
from tfx_convoy.data.sources.base import RecordSource, Tap, Wanted
from tfx_convoy.errors import InputError

Crc = TypeVar("Crc", int, NDArray[np.int64])

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_FRAME_BYTES = _HEADER.size + _FOOTER.size
_GZIP_MAGIC = b"\x1f\x8b"
_BUFFER_BYTES = 1 << 20


class TfRecords(RecordSource):
    name = "tfrecord"

    def claims(self, url: str) -> bool:
        """TFRecords have no magic number, and `read` says what is wrong with any other file."""
        return True

    def read(self, url: str, wanted: Wanted, tap: Tap) -> Iterator[list[bytes]]:
        return _batches(url, tap)


def _masked(crc: Crc) -> Crc:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return _masked(crc)


def _length_in(header: bytes) -> int | None:
    """Return None unless it is a whole header with the right checksum."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


def _is_header(header: bytes) -> bool:
    return _length_in(header) is not None


class _Tapped(io.RawIOBase):
    def __init__(self, stream: IO[bytes], tap: Tap) -> None:
        self._stream = stream
        self._tap = tap

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._tap(data := self._stream.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)


def is_tfrecord(url: str) -> bool:
    """Go by the checksum of its first record's length."""
    with storage.open_input(url, reads_ahead=False) as raw:
        start = raw.read(4096)
    if start.startswith(_GZIP_MAGIC) and not _is_header(start[: _HEADER.size]):
        with contextlib.suppress(isal_zlib.error):
            start = isal_zlib.decompressobj(wbits=31).decompress(start, _HEADER.size)
    return _is_header(start[: _HEADER.size])


def framed(record: bytes) -> bytes:
    """Return the record as it stands in a file."""
    length = _LENGTH.pack(len(record))
    return length + _FOOTER.pack(_checksum(length)) + record + _FOOTER.pack(_checksum(record))


def read_records(url: str) -> Iterator[bytes]:
    for records in _batches(url, len):
        yield from records


def _batches(url: str, tap: Tap) -> Iterator[list[bytes]]:
    """Yield the records, some at a time. `tap` sees the file's raw bytes on the way."""
    with storage.open_input(url) as raw:
        start = raw.read(_HEADER.size)
        raw.seek(0)
        stream: IO[bytes] = io.BufferedReader(_Tapped(raw, tap), _BUFFER_BYTES)
        # A plain file's first length can spell GZIP's magic number, so its checksum decides.
        if start.startswith(_GZIP_MAGIC) and not _is_header(start):
            stream = igzip.IGzipFile(fileobj=stream, mode="rb")
        count, rest = 0, b""
        try:
            # A long record is read in one go, and so is copied only once.
            while more := stream.read(max(_BUFFER_BYTES, _length_in(rest[: _HEADER.size]) or 0)):
                records, sound, rest = _cut(rest + more)
                yield records[:sound]
                count += sound
                if sound < len(records):
                    raise _damaged(url, count, "a wrong checksum")
                if len(rest) >= _HEADER.size and not _is_header(rest[: _HEADER.size]):
                    break
        except (EOFError, isal_zlib.error, igzip.BadGzipFile) as error:
            raise _damaged(url, count, f"GZIP: {error}") from None
        if _is_header(header := rest[: _HEADER.size]):
            raise _damaged(url, count, "the file is cut short")
        if header:
            raise _damaged(url, count, "a bad header") if count else _foreign(url, header)


def _cut(data: bytes) -> tuple[list[bytes], int, bytes]:
    """Return the whole records, how many of the first are sound, and the bytes after them."""
    edges = np.array(_record_edges(data))
    # This view has the 32-bit word that starts at each byte, since checksums are not aligned.
    words = np.ndarray(max(0, len(data) - 3), "<u4", data, strides=(1,))
    expected = _length_checksums(np.diff(edges) - _FRAME_BYTES)
    edges = edges[: 1 + _count_leading(words[edges[:-1] + _LENGTH.size] == expected)]
    firsts, stops = edges[:-1] + _HEADER.size, edges[1:] - _FOOTER.size
    records = [data[a:b] for a, b in zip(firsts.tolist(), stops.tolist(), strict=True)]
    crcs = np.fromiter(map(google_crc32c.value, records), np.int64, len(records))
    return records, _count_leading(_masked(crcs) == words[stops]), data[edges[-1] :]


def _length_checksums(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Lengths repeat, so each different one is worked out only once."""
    distinct, places = np.unique(lengths, return_inverse=True)
    return np.array([_checksum(_LENGTH.pack(each)) for each in distinct.tolist()], np.int64)[places]


def _record_edges(data: bytes) -> list[int]:
    """Follow the lengths, unchecked, for as long as a whole record fits."""
    edges, end, size, length_at = [0], 0, len(data), _LENGTH.unpack_from
    with contextlib.suppress(struct.error):
        while (end := end + length_at(data, end)[0] + _FRAME_BYTES) <= size:
            edges.append(end)
    return edges


def _count_leading(is_sound: NDArray[np.bool_]) -> int:
    """Count the records before the first that is not sound."""
    return len(is_sound) if is_sound.all() else int(is_sound.argmin())


def _damaged(url: str, count: int, cause: str) -> InputError:
    return InputError(
        f"{url} is damaged at record {count + 1} ({cause}); write the file again, or leave it out"
    )


def _foreign(url: str, start: bytes) -> InputError:
    return InputError(
        f"{url} is not a TFRecord file, or is damaged at record 1 (it begins {start!r}); "
        "give TFRecords or Parquet, and a pattern that matches only those"
    )
