"""Packs one file. An order says all that it takes, so any process or machine can carry it out."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfx_convoy import storage
from tfx_convoy.config.data_files import DataFile, is_parquet
from tfx_convoy.data.packing import parts
from tfx_convoy.data.packing.cache import Cache, CacheEntry, key_for
from tfx_convoy.data.sources.base import Tap, ValueType
from tfx_convoy.data.sources.registry import source_of
from tfx_convoy.documents import Document, unchanged
from tfx_convoy.errors import ConvoyError, InputError, error_named
from tfx_convoy.run.rundir import PackedColumn, PackManifest, RunDirectory
from tfx_convoy.storage import Store
from tfx_convoy.storage.permissions import PUBLIC

# An epoch reads neighbours in blocks of about 64 kB or 256 rows, and a page is read whole.
_PAGE_BYTES, _PAGE_ROWS = 8 << 10, 32

Check = Callable[[list[bytes], str, int], None]
"""It gets some records, their file, and how many came before them."""


class PackOrder(Document):
    migrations = (unchanged,)  # 2 has a layout.

    file: DataFile
    wanted: dict[str, ValueType]
    mix_key: int
    run_dir: str
    term: int | None
    folder: str
    """It is in the run directory. The parts go there unless there is a cache."""
    cache_dir: str | None
    layout: list[PackedColumn] | None = None
    """With this, a Parquet file stays in columns."""


class Outcome(Document):
    """An error travels as data, since Beam would retry it and bury it in its own."""

    folder: str
    manifest: PackManifest | None = None
    is_reused: bool = False
    error: tuple[str, str] | None = None

    def result(self) -> PackManifest:
        if self.error:
            raise error_named(*self.error)
        assert self.manifest
        return self.manifest


def look_up(order: PackOrder) -> Outcome | None:
    """Return the cache's copy, if that can be told without reading the file's data."""
    if not order.cache_dir:
        return None
    packer = _Packer(order)
    entry = packer.entry(may_read=False)
    manifest = entry and entry.manifest()
    return packer.outcome(manifest, entry, is_reused=True) if manifest else None


def carry_out(order: PackOrder, check: Check | None = None) -> Outcome:
    """`check` sees the records on their way, unless the cache has them already."""
    try:
        packer = _Packer(order, check)
        if not (order.cache_dir and (entry := packer.entry(may_read=True))):
            run = RunDirectory(order.run_dir, order.term)
            return packer.outcome(packer.pack(Store(run.url(order.folder), run.check_term)))
        manifest, is_reused = entry.filled_by(packer.pack)
        return packer.outcome(manifest, entry, is_reused=is_reused)
    except ConvoyError as error:
        return Outcome(folder=order.folder, error=(type(error).__name__, str(error)))


def carry_out_json(order: str) -> str:
    return carry_out(PackOrder.model_validate_json(order)).model_dump_json()


def carry_out_into(order: str, folder: str) -> None:
    """Store the outcome for Beam, whose own sinks do not know the stores as we do."""
    Store(folder).write(key_for(order), carry_out_json(order).encode())


class _Written(NamedTuple):
    part_records: list[int]
    record_bytes: int
    layout: list[PackedColumn] | None = None
    page_rows: int = 1


class _Packer:
    def __init__(self, order: PackOrder, check: Check | None = None) -> None:
        self._order, self._check = order, check
        self._url = url = order.file.url
        self._mark = storage.write_mark(url)
        self._source = source_of(url)
        self._selection = self._source.selection(url, order.wanted)
        self._ranges = self._selection.byte_ranges if self._selection else None
        self._digest: str | None = None
        self._layout = order.layout if is_parquet(url) else None

    def entry(self, *, may_read: bool) -> CacheEntry | None:
        order, settings = self._order, self._selection and self._selection.settings
        assert order.cache_dir
        layout = [column.model_dump() for column in self._layout or ()]
        cache, form = Cache(order.cache_dir), [self._source.name, settings, order.mix_key, *layout]
        memo = cache.memo_for([self._url, self._mark, form])
        self._digest = cache.recall(memo)
        if not self._digest and may_read:
            self._digest = storage.file_digest(self._url, self._ranges)
            self._check_unchanged()
            cache.remember(memo, self._digest)
        if not self._digest:
            return None
        # Another user could not read a private copy, and so needs one of their own.
        mode = storage.mode_for_copy([self._url], order.cache_dir)
        readers = [] if mode == PUBLIC else [os.geteuid(), mode]
        return cache.enter([self._digest, form, *readers], order.run_dir, self._url, memo)

    def pack(self, folder: Store) -> PackManifest:
        order, digest = self._order, hashlib.sha256()
        tap: Tap = (lambda _: None) if self._digest else digest.update
        folder.delete_unfinished()
        folder = folder.with_mode(storage.mode_for_copy([self._url], folder.root))
        written = self._write_pages(folder) or self._write_records(folder, tap)
        if self._ranges and not self._digest:
            self._digest = storage.file_digest(self._url, self._ranges)
        self._check_unchanged()
        return PackManifest(
            source_url=self._url,
            source_stamp=order.file.stamp,
            source_sha256=self._digest or digest.hexdigest(),
            source_ranges=self._ranges,
            mix_key=order.mix_key,
            **written._asdict(),
        )

    def _write_records(self, folder: Store, tap: Tap) -> _Written:
        batches = self._source.read(self._url, self._order.wanted, tap)
        with parts.PartWriter(folder, self._order.mix_key) as writer:
            for pieces, size in parts.cut((batch, parts.sizes(batch)) for batch in batches):
                records = list(itertools.chain.from_iterable(pieces))
                if self._check:
                    self._check(records, self._url, sum(writer.counts))
                mixed = np.fromiter(records, object)[writer.mixed(len(records))]
                writer.add(mixed.tolist(), len(records), size)
        return _Written(writer.counts, writer.record_bytes)

    def _write_pages(self, folder: Store) -> _Written | None:
        """Return None if a row does not fit. The check of its record will then say why."""
        if not self._layout:
            return None
        from tfx_convoy.data.parquet.file import open_parquet
        from tfx_convoy.data.parquet.pages import Layout, MisfitError

        layout, page_rows = Layout(self._layout), 0
        with open_parquet(self._url) as file, contextlib.suppress(MisfitError):
            with parts.PartWriter(folder, self._order.mix_key) as writer:
                for rows, size in layout.cut(file.converted_batches(self._order.wanted)):
                    fitting = _PAGE_BYTES * len(rows) // size
                    page_rows = page_rows or max(1, min(_PAGE_ROWS, fitting))
                    mixed = rows.take(writer.mixed(len(rows)))
                    writer.add(layout.pages(mixed, page_rows), len(rows), size)
            return _Written(writer.counts, writer.record_bytes, self._layout, page_rows or 1)
        return None

    def _check_unchanged(self) -> None:
        if storage.write_mark(self._url) != self._mark:
            raise InputError(f"{self._url} changed while it was read; run again once it is whole")

    def outcome(
        self, manifest: PackManifest, entry: CacheEntry | None = None, *, is_reused: bool = False
    ) -> Outcome:
        """The cache's manifest may name a copy of the file that another run has read."""
        own = {"source_url": self._url, "source_stamp": self._order.file.stamp}
        manifest = manifest.model_copy(update=own | {"cached_at": entry and entry.url})
        return Outcome(folder=self._order.folder, manifest=manifest, is_reused=is_reused)
