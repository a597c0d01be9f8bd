"""Reads and writes TFRecord files in any store, and says where one is damaged.

TensorFlow's own reader knows neither s3:// nor which record it failed on.
"""

import contextlib
import functools
import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

from tfx_convoy import storage
from tfx_convoy.data.sources.base import RecordSource, Tap, Wanted
from tfx_convoy.errors import InputError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_GZIP_MAGIC = b"\x1f\x8b"
_BUFFER_BYTES = 1 << 18


class TfRecords(RecordSource):
    name = "tfrecord"

    def claims(self, url: str) -> bool:
        """TFRecords have no magic number, and `read` says what is wrong with any other file."""
        return True

    def read(self, url: str, wanted: Wanted, tap: Tap) -> Iterator[bytes]:
        return read_records(url, tap)


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(4096)  # lengths repeat
def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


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
    """By the checksum of its first record's length."""
    with storage.open_input(url, reads_ahead=False) as raw:
        start = raw.read(4096)
    if start.startswith(_GZIP_MAGIC) and not _is_header(start[: _HEADER.size]):
        with contextlib.suppress(zlib.error):
            start = zlib.decompressobj(wbits=31).decompress(start, _HEADER.size)
    return _is_header(start[: _HEADER.size])


def framed(record: bytes) -> bytes:
    """As it stands in a file."""
    length = len(record).to_bytes(8, "little")
    return length + _FOOTER.pack(_checksum(length)) + record + _FOOTER.pack(_checksum(record))


def read_records(url: str, tap: Tap = lambda _: None) -> Iterator[bytes]:
    """Yield each record. `tap` sees the file's raw bytes on the way."""
    with storage.open_input(url) as raw:
        start = raw.read(_HEADER.size)
        raw.seek(0)
        stream: Any = io.BufferedReader(_Tapped(raw, tap), _BUFFER_BYTES)
        # A plain file's first length can spell GZIP's magic number, so its checksum decides.
        if start.startswith(_GZIP_MAGIC) and not _is_header(start):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream, mode="rb"), _BUFFER_BYTES)
        count = 0
        try:
            while header := stream.read(_HEADER.size):
                if not _is_header(header):
                    raise _damaged(url, count, "a bad header") if count else _foreign(url, header)
                length = _HEADER.unpack(header)[0]
                record, footer = stream.read(length), stream.read(_FOOTER.size)
                if len(footer) < _FOOTER.size:
                    raise _damaged(url, count, "the file is cut short")
                if _FOOTER.unpack(footer)[0] != _checksum(record):
                    raise _damaged(url, count, "a wrong checksum")
                count += 1
                yield record
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise _damaged(url, count, f"GZIP: {error}") from None


def _damaged(url: str, count: int, cause: str) -> InputError:
    return InputError(
        f"{url} is damaged at record {count + 1} ({cause}); write the file again, or leave it out"
    )


def _foreign(url: str, start: bytes) -> InputError:
    return InputError(
        f"{url} is not a TFRecord file, or is damaged at record 1 (it begins {start!r}); "
        "give TFRecords or Parquet, and a pattern that matches only those"
    )
