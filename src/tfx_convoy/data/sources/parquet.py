"""Parquet files. A column is a feature."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from tfx_convoy.config.data_files import is_parquet
from tfx_convoy.data.sources.base import (
    ColumnSchema,
    RecordSource,
    Selection,
    Tap,
    ValueType,
    Wanted,
)

if TYPE_CHECKING:
    from tfx_convoy.data.parquet.file import ParquetFile

_FOOTERS_AT_ONCE = 16
_WIDENING: list[ValueType] = ["int64", "float32", "string"]


def _opened(url: str) -> AbstractContextManager["ParquetFile"]:
    """A run on TFRecords is spared the import of Arrow."""
    from tfx_convoy.data.parquet.file import open_parquet

    return open_parquet(url)


class Parquet(RecordSource):
    name = "parquet"

    def claims(self, url: str) -> bool:
        return is_parquet(url)

    def read(self, url: str, wanted: Wanted, tap: Tap) -> Iterator[list[bytes]]:
        from tfx_convoy.data.parquet.examples import encode

        with _opened(url) as file:
            for batch in file.converted_batches(wanted):
                yield encode(batch.leaves, batch.rows)

    def selection(self, url: str, wanted: Wanted) -> Selection:
        with _opened(url) as file:
            partition = {key: value for key, value in file.partition.items() if key in wanted}
            settings = json.dumps([dict(wanted), partition], sort_keys=True)
            return Selection(byte_ranges=file.byte_ranges(wanted), settings=settings)

    def column_names(self, url: str) -> list[str]:
        with _opened(url) as file:
            return list(file.empty)

    def columns(self, urls: list[str]) -> dict[str, ColumnSchema]:
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
            files = [found for found in pool.map(_columns_in, urls) if found is not None]
        names = dict.fromkeys(name for found in files for name in found)
        return {name: _merged([found.get(name) for found in files]) for name in names}


def _columns_in(url: str) -> dict[str, ColumnSchema] | None:
    """Leave out those that hold no value at all. Return None if there are no rows."""
    from tfx_convoy.data.parquet.columns import value_type

    with _opened(url) as file:
        found = {}
        for name, leaf in file.empty.items():
            if name in file.partition:
                gaps = 0 if file.partition[name] is not None else file.rows
            else:
                gaps = 0 if leaf.lists else _gaps(file, name)
            if gaps < file.rows:
                shape = _shape(file, name) if leaf.lists else []
                kind = value_type(leaf.values.type)
                found[name] = ColumnSchema(value_type=kind, shape=shape, has_gaps=gaps > 0)
        return found if file.rows else None


def _gaps(file: "ParquetFile", name: str) -> int:
    """Most writers mark every column as nullable, so the schema does not tell."""
    notes = [chunk.statistics for chunk in file.chunks(name)]
    if all(note is not None and note.has_null_count for note in notes):
        return sum(note.null_count for note in notes)
    return sum(batch.rows - len(batch.leaves[name].values) for batch in file.batches([name]))


def _shape(file: "ParquetFile", name: str) -> list[int] | None:
    """Lists of one length, such as a vector from pandas, are stored as any others are."""
    count = sum(chunk.num_values for chunk in file.chunks(name))
    if count % file.rows:
        return None
    shapes = set()
    for batch in file.batches([name]):
        levels = batch.leaves[name].lists
        if not all(len(sizes) and sizes.min() == sizes.max() > 0 for sizes in levels):
            return None
        shapes.add(tuple(int(sizes[0]) for sizes in levels))
        # An empty list counts as a value too, so for lists of one only the data can tell.
        if count > file.rows:
            break
    shape = shapes.pop()
    return list(shape) if not shapes and math.prod(shape) * file.rows == count else None


def _merged(seen: list[ColumnSchema | None]) -> ColumnSchema:
    there = [column for column in seen if column]
    has_gaps = len(there) < len(seen) or any(column.has_gaps for column in there)
    shape = there[0].shape
    is_alike = all(column.shape == shape for column in there) and not (shape and has_gaps)
    kind = max((column.value_type for column in there), key=_WIDENING.index)
    return ColumnSchema(value_type=kind, shape=shape if is_alike else None, has_gaps=has_gaps)
