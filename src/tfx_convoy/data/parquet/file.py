"""One Parquet file on any store, with the columns that its folders' names add."""

import contextlib
import io
import re
from collections.abc import Collection, Iterator
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tfx_convoy import storage
from tfx_convoy.config.data_files import partition_of
from tfx_convoy.data.parquet import columns
from tfx_convoy.data.parquet.columns import Leaf
from tfx_convoy.data.sources.base import Wanted
from tfx_convoy.errors import InputError

_BATCH_BYTES, _BATCH_ROWS = 4 << 20, 8192
_READ_BYTES = 1 << 20  # Each column reads this much, so that memory does not grow with a row group.
_TRAILER_BYTES = 8
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Batch(NamedTuple):
    rows: int
    leaves: dict[str, Leaf]


class _Reporting(io.RawIOBase):
    """Arrow calls damage an OSError, so a store's own errors are worded before it sees them."""

    def __init__(self, stream: IO[bytes], url: str) -> None:
        self._stream, self._url = stream, url

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with storage.reporting("read", self._url):
            return self._stream.read(size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)


@contextlib.contextmanager
def open_parquet(url: str) -> Iterator["ParquetFile"]:
    with storage.open_input(url, reads_ahead=False) as stream:
        try:
            yield ParquetFile(url, _Reporting(stream, url))
        except (pa.ArrowException, OSError) as error:
            cause = " ".join(str(error).split())
            if "LogicalType that is not recognized" in cause:
                raise InputError(
                    f"{url} has a column of a type that is newer than pyarrow {pa.__version__}; "
                    "upgrade that, or write the file without the column"
                ) from None
            raise InputError(
                f"{url} is not a Parquet file, or is damaged or encrypted ({cause:.200}); "
                "write the file again, or leave it out"
            ) from None


class ParquetFile:
    def __init__(self, url: str, stream: io.RawIOBase) -> None:
        self.url = url
        self._size = stream.seek(0, io.SEEK_END)
        self._file = pq.ParquetFile(
            stream,
            buffer_size=_READ_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="ms",  # Spark's year 9999 overflows as nanoseconds
            page_checksum_verification=True,
        )
        metadata = self._file.metadata
        self._groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        self.rows: int = sum(group.num_rows for group in self._groups)  # Some writers' total is 0.
        self.empty: dict[str, Leaf] = {}
        """It has each column with no rows, which shows its type."""
        self._owners: dict[str, str] = {}
        for field in self._file.schema_arrow:
            alone = pa.RecordBatch.from_arrays([pa.nulls(0, field.type)], [field.name])
            for name, leaf in columns.leaves_of(alone).items():
                if name in self.empty:
                    raise InputError(f"{url} has two columns named {name}; rename one")
                self.empty[name], self._owners[name] = leaf, field.name
        self._places = {name: place for place, name in enumerate(self._owners)}
        self.partition = {k: v for k, v in partition_of(url).items() if k not in self.empty}
        self.empty |= self._partition_columns(self.partition, 0)

    def chunks(self, name: str) -> list[pq.ColumnChunkMetaData]:
        """Return the footer's notes on a column, for each row group."""
        return [group.column(self._places[name]) for group in self._groups if group.num_rows]

    def _stored_with(self, names: Collection[str]) -> list[str]:
        """A struct or a map is read whole."""
        owners = {self._owners[name] for name in names if name in self._owners}
        return [name for name, owner in self._owners.items() if owner in owners]

    def byte_ranges(self, names: Collection[str]) -> list[tuple[int, int]]:
        """Return those that hold these columns, and the footer."""
        found = [(self._size - self._file.metadata.serialized_size - _TRAILER_BYTES, self._size)]
        for chunk in (chunk for name in self._stored_with(names) for chunk in self.chunks(name)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            found.append((start, start + chunk.total_compressed_size))
        ranges: list[tuple[int, int]] = []
        for start, stop in sorted(found):
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == start else start, stop))
        return ranges

    def batches(self, names: Collection[str]) -> Iterator[Batch]:
        """Read those of the columns that the file has, and no other."""
        stored = self._stored_with(names)
        size = sum(chunk.total_uncompressed_size for name in stored for chunk in self.chunks(name))
        rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * self.rows // max(1, size)))
        owners = list(dict.fromkeys(self._owners[name] for name in stored))
        found = 0
        for batch in self._file.iter_batches(rows, columns=owners, use_threads=False):
            found += batch.num_rows
            leaves = columns.leaves_of(batch) | self._partition_columns(names, batch.num_rows)
            yield Batch(batch.num_rows, {name: leaves[name] for name in names if name in leaves})
        if found != self.rows:
            raise pa.ArrowInvalid(f"its footer counts {self.rows} rows, and its pages {found}")

    def _partition_columns(self, names: Collection[str], rows: int) -> dict[str, Leaf]:
        values = {
            name: int(text) if text and _PLAIN_INTEGER.fullmatch(text) else text
            for name, text in self.partition.items()
            if name in names
        }
        arrays = {name: pa.repeat(value, rows) for name, value in values.items()}
        return columns.leaves_of(pa.RecordBatch.from_pydict(arrays))

    def converted(self, batch: Batch, wanted: Wanted) -> dict[str, Leaf]:
        found = {}
        for name, leaf in batch.leaves.items():
            try:
                found[name] = leaf._replace(values=columns.converted(leaf.values, wanted[name]))
            except (ValueError, pa.ArrowException) as error:
                raise InputError(
                    f"{name} in {self.url} holds {leaf.values.type}, and cannot be read as "
                    f"{wanted[name]} ({error}); ask for another type, or mend the file"
                ) from None
        return found

    def converted_batches(self, wanted: Wanted) -> Iterator[Batch]:
        return (Batch(each.rows, self.converted(each, wanted)) for each in self.batches(wanted))
