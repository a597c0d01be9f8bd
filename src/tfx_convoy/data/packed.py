"""A seekable copy of the data, made once for each run, because GZIP cannot seek.

Each source file becomes parts of a few megabytes. A part is a table with a row for each record
(offset, length, CRC-32), followed by the records.
"""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.config.spec import DataFile, Split
from tfx_convoy.data.order import scramble
from tfx_convoy.data.sources.base import RecordSource
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import PackManifest, RunDirectory
from tfx_convoy.storage import DamagedFileError, MissingFileError

_PART_BYTES = 4 << 20
_PART_RECORDS = 1 << 15
_ROW = np.dtype([("offset", "<u4"), ("length", "<u4"), ("crc", "<u4")])
_CRC_START = 1  # from 0, a row of zeros would pass as an empty record

Records = NDArray[np.object_]
CheckRecords = Callable[[list[bytes], str, int], None]
"""Given records, their file and the number of records before them, raises if one is unfit."""


def _part_name(split: Split, file_index: int, part: int) -> str:
    return f"{rundir.pack_folder(split, file_index)}/part-{part:05d}"


def _mixed(file_index: int, part: int, records: int) -> NDArray[np.intp]:
    """Neighbours in a source are often alike, and an epoch moves neighbours together."""
    return np.argsort(scramble(file_index, part, np.arange(records)), stable=True)


def pack_file(
    run: RunDirectory,
    split: Split,
    file_index: int,
    file: DataFile,
    source: RecordSource,
    check: CheckRecords,
) -> PackManifest:
    folder = rundir.pack_folder(split, file_index)
    run.delete_folder(folder)
    digest = hashlib.sha256()
    counts: list[int] = []
    record_bytes = 0
    for records in _cut_into_parts(source.read(file.url, digest.update)):
        check(records, file.url, sum(counts))
        mixed = _mixed(file_index, len(counts), len(records))
        run.write(_part_name(split, file_index, len(counts)), _encode([records[i] for i in mixed]))
        counts.append(len(records))
        record_bytes += sum(map(len, records))
    manifest = PackManifest(
        source_url=file.url,
        source_stamp=file.stamp,
        source_sha256=digest.hexdigest(),
        part_records=counts,
        record_bytes=record_bytes,
    )
    run.write(f"{folder}/{rundir.MANIFEST}", manifest.to_bytes())
    return manifest


def _cut_into_parts(records: Iterable[bytes]) -> Iterator[list[bytes]]:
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


def _encode(records: list[bytes]) -> bytes:
    table = np.empty(len(records), _ROW)
    table["length"] = [len(record) for record in records]
    table["offset"] = table.nbytes + np.cumsum(table["length"]) - table["length"]
    table["crc"] = [zlib.crc32(record, _CRC_START) for record in records]
    return b"".join([table.tobytes(), *records])


class PackedSplit:
    """Reads records by their number."""

    def __init__(
        self,
        run: RunDirectory,
        split: Split,
        files: list[DataFile],
        manifests: list[PackManifest | None] | None = None,
    ) -> None:
        self._run = run
        self._split = split
        self._parts: list[tuple[int, int]] = []
        self.record_bytes = 0
        counts = [0]
        for index, manifest in enumerate(manifests or run.pack_manifests(split, len(files))):
            if manifest is None:
                raise self._damaged(rundir.pack_folder(split, index))
            self._parts += [(index, part) for part in range(len(manifest.part_records))]
            counts += manifest.part_records
            self.record_bytes += manifest.record_bytes
        self._first_ids = np.cumsum(counts)
        self.records = int(self._first_ids[-1])
        if not self.records:
            raise empty_split(split, files)

    def read(self, ids: NDArray[np.int64]) -> Records:
        """Consecutive ids, in whatever order they are given, are fetched together."""
        result = np.empty(len(ids), object)
        if len(ids):
            order = np.argsort(ids)
            try:
                result[order] = np.array(self._read_sorted(ids[order]), object)
            except MissingFileError:
                raise self._damaged(f"{rundir.DATA}/{self._split}") from None
        return result

    def in_file_order(self, places: range) -> NDArray[np.int64]:
        """The numbers of the records that have these places in the source files."""
        first, last = np.searchsorted(self._first_ids, [places[0], places[-1]], side="right") - 1
        edges = self._first_ids
        ids = np.concatenate(
            [
                edges[n] + np.argsort(_mixed(*self._parts[n], edges[n + 1] - edges[n]))
                for n in range(first, last + 1)
            ]
        )
        return ids[places.start - edges[first] : places.stop - edges[first]]

    def origins(self, ids: list[int]) -> Iterator[tuple[int, int]]:
        """For each record, its source file's index and its own in that file."""
        for one in ids:
            index = int(np.searchsorted(self._first_ids, one, side="right")) - 1
            (file, part), (first, after) = self._parts[index], self._first_ids[index : index + 2]
            in_part = _mixed(file, part, after - first)[one - first]
            yield file, int(first - self._first_ids[index - part] + in_part)

    def _read_sorted(self, ids: NDArray[np.int64]) -> list[bytes]:
        parts = np.searchsorted(self._first_ids, ids, side="right") - 1
        rows = ids - self._first_ids[parts]
        breaks = np.flatnonzero((np.diff(ids) != 1) | (np.diff(parts) != 0)) + 1
        table_ranges = []
        for first, after in itertools.pairwise([0, *breaks.tolist(), len(ids)]):
            name = _part_name(self._split, *self._parts[parts[first]])
            start = int(rows[first]) * _ROW.itemsize
            table_ranges.append((name, start, start + (after - first) * _ROW.itemsize))

        tables, data_ranges = [], []
        for (name, start, stop), raw in zip(
            table_ranges, self._run.read_ranges(table_ranges), strict=True
        ):
            if len(raw) != stop - start:
                raise self._damaged(name)
            table = np.frombuffer(raw, _ROW).tolist()
            tables.append(table)
            data_ranges.append((name, table[0][0], max(table[0][0], table[-1][0] + table[-1][1])))

        records = []
        for (name, start, _), table, data in zip(
            data_ranges, tables, self._run.read_ranges(data_ranges), strict=True
        ):
            for offset, length, crc in table:
                record = data[offset - start : offset - start + length]
                if zlib.crc32(record, _CRC_START) != crc:
                    raise self._damaged(name)
                records.append(record)
        return records

    def _damaged(self, name: str) -> DamagedFileError:
        return DamagedFileError(
            f"{self._run.url(name)}, part of the run's copy of the data, is damaged; "
            f"delete {self._run.url(rundir.DATA)} and run again, which resumes"
        )


def empty_split(split: Split, files: list[DataFile]) -> InputError:
    where = files[0].url if len(files) == 1 else f"{files[0].url} and {len(files) - 1} more files"
    return InputError(f"the {split} split is empty: no records in {where}; check what wrote it")
