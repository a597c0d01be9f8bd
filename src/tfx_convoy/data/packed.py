"""Reads the packed copy of the data, in which any record can be found by its number."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfx_convoy.config.data_files import DataFile, Split
from tfx_convoy.data.packing import parts
from tfx_convoy.errors import ConvoyError, InputError, StorageError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import PackedColumn, PackManifest, RunDirectory
from tfx_convoy.storage import DamagedFileError, MissingFileError, Store

if TYPE_CHECKING:
    from tfx_convoy.data.parquet.pages import Layout, PackedRows

Records = NDArray[np.object_]


class PackedFile:
    def __init__(self, run: RunDirectory, split: Split, index: int, manifest: PackManifest) -> None:
        self.manifest = manifest
        self.folder = manifest.cached_at or run.url(rundir.pack_folder(split, index))
        self._mix_key = index if manifest.mix_key is None else manifest.mix_key

    def places(self, part: int) -> NDArray[np.intp]:
        """Return for each of a part's records the place that it had among them in the source."""
        return parts.mixed(self._mix_key, part, self.manifest.part_records[part])

    def parts_in_order(self) -> Iterator[list[bytes]]:
        """Yield the records as the source has them."""
        for part, count in enumerate(self.manifest.part_records):
            data, size = b"", count * parts.ROW.itemsize
            with contextlib.suppress(MissingFileError):
                data = Store(self.folder).read(parts.name_of(part))
            if len(data) < size:
                raise self.damaged()
            table = np.frombuffer(data, parts.ROW, count)[np.argsort(self.places(part))]
            if (records := parts.decode(table, data, 0)) is None:
                raise self.damaged()
            yield records

    def damaged(self) -> StorageError:
        """Mark the copy, so that the restart which follows packs it again."""
        marked = self.manifest.model_copy(update={"is_whole": False, "cached_at": None})
        with contextlib.suppress(ConvoyError):
            Store(self.folder).write(rundir.MANIFEST, marked.to_bytes())
        return StorageError(
            f"{self.folder}, the packed copy of {self.manifest.source_url}, is damaged; "
            "the next start packs it again"
        )


class PackedSplit:
    """Reads records by their number."""

    def __init__(
        self,
        run: RunDirectory,
        split: Split,
        files: list[DataFile],
        manifests: Sequence[PackManifest | None] | None = None,
    ) -> None:
        self._files: list[PackedFile] = []
        self._parts: list[tuple[int, int]] = []
        self.record_bytes = 0
        counts, page_rows = [0], list[int]()
        for index, manifest in enumerate(manifests or run.pack_manifests(split, len(files))):
            if manifest is None:
                folder = run.url(rundir.pack_folder(split, index))
                raise DamagedFileError(f"{folder} has lost its manifest; run again, which resumes")
            self._files.append(PackedFile(run, split, index, manifest))
            self._parts += [(index, part) for part in range(len(manifest.part_records))]
            counts += manifest.part_records
            page_rows += [manifest.page_rows] * len(manifest.part_records)
            self.record_bytes += manifest.record_bytes
        self._first_ids = np.cumsum(counts)
        self.records = int(self._first_ids[-1])
        if not self.records:
            raise empty_split(split, files)
        # A part's entries are its pages, or else its records.
        self._page_rows = np.array(page_rows)
        self._first_entries = np.cumsum([0, *-(-np.diff(self._first_ids) // self._page_rows)])
        of_parts = [self._files[file].manifest.layout for file, _ in self._parts]
        self._layouts = [layout for layout, _ in itertools.groupby(of_parts)]
        sizes = [len(list(run)) for _, run in itertools.groupby(of_parts)]
        self._layout_edges = self._first_ids[np.cumsum([0, *sizes])]
        # One request can then hold ranges of many files.
        self._roots = [file.folder.rsplit("/", 1)[0] for file in self._files]
        self._stores = {root: Store(root) for root in set(self._roots)}

    @property
    def layout(self) -> list[PackedColumn] | None:
        """Return the one that all files are packed in, if there is one."""
        return self._layouts[0] if len(self._layouts) == 1 else None

    def read(self, ids: NDArray[np.int64]) -> Records:
        """Consecutive ids, in whatever order they are given, are fetched together."""
        order, result = np.argsort(ids), np.empty(len(ids), object)
        edges = np.searchsorted(ids[order], self._layout_edges).tolist()
        for layout, (start, stop) in zip(self._layouts, itertools.pairwise(edges), strict=True):
            if len(places := order[start:stop]):
                result[places] = np.fromiter(self._records(ids[places], layout), object)
        return result

    def _records(self, ids: NDArray[np.int64], columns: list[PackedColumn] | None) -> list[bytes]:
        if not columns:
            numbers = self._part_numbers(ids)
            entries = ids - self._first_ids[numbers] + self._first_entries[numbers]
            return self._read_entries(entries, bytes)
        from tfx_convoy.data.parquet.examples import encode
        from tfx_convoy.data.parquet.pages import Layout

        layout = Layout(columns)
        return encode(layout.leaves(self.read_rows(ids, layout)), len(ids))

    def read_rows(self, ids: NDArray[np.int64], layout: "Layout") -> "PackedRows":
        """The files that have these ids must be packed in that layout."""
        ordered = ids[order := np.argsort(ids)]
        numbers = self._part_numbers(ordered)
        page, slot = np.divmod(ordered - self._first_ids[numbers], self._page_rows[numbers])
        entries = self._first_entries[numbers] + page
        firsts = np.flatnonzero(np.diff(entries, prepend=-1))
        left_in_part = self._first_ids[numbers[firsts] + 1] - (ordered - slot)[firsts]
        counts = np.minimum(self._page_rows[numbers[firsts]], left_in_part)
        places = np.empty(len(ids), np.intp)
        places[order] = slot + np.repeat(
            np.cumsum(counts) - counts, np.diff(firsts, append=len(ids))
        )
        pages = self._read_entries(entries[firsts], _as_view)
        return layout.rows_in(pages, counts).take(places)

    def _part_numbers(self, ids: ArrayLike) -> NDArray[np.intp]:
        return np.asarray(np.searchsorted(self._first_ids, ids, side="right") - 1)

    def _places(self, number: int) -> NDArray[np.intp]:
        file, part = self._parts[number]
        return self._files[file].places(part)

    def in_file_order(self, places: range) -> NDArray[np.int64]:
        """Return the numbers of the records that have these places in the source files."""
        edges = self._first_ids
        first, last = self._part_numbers([places[0], places[-1]])
        ids = np.concatenate(
            [edges[n] + np.argsort(self._places(n)) for n in range(first, last + 1)]
        )
        return ids[places.start - edges[first] : places.stop - edges[first]]

    def origins(self, ids: list[int]) -> Iterator[tuple[int, int]]:
        """Yield for each record its source file's index, and its own in that file."""
        for one in ids:
            index = int(self._part_numbers(one))
            (file, part), first = self._parts[index], self._first_ids[index]
            in_part = self._places(index)[one - first]
            yield file, int(first - self._first_ids[index - part] + in_part)

    def _read_entries(
        self, ids: NDArray[np.int64], kind: Callable[[bytes], parts.Bytes]
    ) -> list[parts.Bytes]:
        """The ids count the entries of all parts, and are sorted."""
        numbers = np.searchsorted(self._first_entries, ids, side="right") - 1
        rows, size = ids - self._first_entries[numbers], parts.ROW.itemsize
        breaks: NDArray[np.intp] = np.flatnonzero((np.diff(ids) != 1) | (np.diff(numbers) != 0)) + 1
        table_ranges = []
        for first, after in itertools.pairwise([0, *breaks.tolist(), len(ids)]):
            file, part = self._parts[numbers[first]]
            start = int(rows[first]) * size
            table_ranges.append((file, part, start, start + (after - first) * size))

        tables, data_ranges = [], []
        for (file, part, start, stop), raw in zip(
            table_ranges, self._fetch(table_ranges), strict=True
        ):
            if len(raw) != stop - start:
                raise self._files[file].damaged()
            tables.append(table := np.frombuffer(raw, parts.ROW))
            (start, _, _), (last, length, _) = table[0].item(), table[-1].item()
            stop = last + length
            data_ranges.append((file, part, start, max(start, stop)))

        records: list[parts.Bytes] = []
        for (file, _, start, _), table, data in zip(
            data_ranges, tables, self._fetch(data_ranges), strict=True
        ):
            if (found := parts.decode(table, kind(data), start)) is None:
                raise self._files[file].damaged()
            records += found
        return records

    def _fetch(self, ranges: list[tuple[int, int, int, int]]) -> Iterator[bytes]:
        """Each range names a file, a part, a start and a stop."""
        for root, group in itertools.groupby(ranges, lambda item: self._roots[item[0]]):
            store, some = self._stores[root], list(group)
            named = [
                (f"{os.path.basename(self._files[file].folder)}/{parts.name_of(part)}", a, b)
                for file, part, a, b in some
            ]
            try:
                yield from store.read_ranges(named)
            except MissingFileError:
                files = {name: file for (name, *_), (file, *_) in zip(named, some, strict=True)}
                lost = {file for name, file in files.items() if not store.exists(name)}
                errors = [self._files[file].damaged() for file in lost or {some[0][0]}]
                raise errors[0] from None


def _as_view(data: bytes) -> memoryview:
    """Pages are joined after they are cut, so cutting them need not copy."""
    return memoryview(data)


def empty_split(split: Split, files: list[DataFile]) -> InputError:
    where = files[0].url if len(files) == 1 else f"{files[0].url} and {len(files) - 1} more files"
    return InputError(f"the {split} split is empty: no records in {where}; check what wrote it")
