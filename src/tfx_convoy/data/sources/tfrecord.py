"""Reads TFRecord files from any store, and says where one is damaged.

TensorFlow's own reader knows neither s3:// nor which record it failed on.
"""

import gzip
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

import google_crc32c
from tensorflow.core.example.example_pb2 import SequenceExample

from tfx_convoy import storage
from tfx_convoy.errors import InputError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_GZIP_MAGIC = b"\x1f\x8b"


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


class _Tapped:
    def __init__(self, stream: IO[bytes], tap: Callable[[bytes], Any]) -> None:
        self._stream = stream
        self._tap = tap

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._tap(data)
        return data


def read_records(url: str, tap: Callable[[bytes], Any] = lambda _: None) -> Iterator[bytes]:
    """Yield each record. `tap` sees the file's raw bytes on the way."""
    with storage.open_input(url) as raw:
        start = raw.read(_HEADER.size)
        raw.seek(0)
        stream = cast("IO[bytes]", _Tapped(raw, tap))
        # A plain file's first length can spell GZIP's magic number, so its checksum decides.
        if start.startswith(_GZIP_MAGIC) and not _is_header(start):
            stream = cast("IO[bytes]", gzip.GzipFile(fileobj=stream, mode="rb"))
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
        "give GZIP or plain TFRecords, and a pattern that matches only those"
    )


def keeping(record: bytes, wanted: Callable[[str], bool]) -> bytes:
    """A tf.Example or tf.SequenceExample, with only the features whose names are wanted."""
    message = SequenceExample.FromString(record)
    for features in (message.context.feature, message.feature_lists.feature_list):
        for name in [name for name in features if not wanted(name)]:
            del features[name]
    return bytes(message.SerializeToString(deterministic=True))
