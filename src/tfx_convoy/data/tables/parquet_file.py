"""A Parquet file as a table of cells. Its own types say what they are."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfx_convoy.data.parquet import columns as arrow
from tfx_convoy.data.parquet.columns import Leaf
from tfx_convoy.data.parquet.examples import encode
from tfx_convoy.data.parquet.file import Batch, ParquetFile, open_parquet
from tfx_convoy.data.sources.base import ValueType
from tfx_convoy.data.tables.cells import CellKind, Column, Row, Table, key_of, kind_of
from tfx_convoy.data.tables.options import CsvFormat, Kind
from tfx_convoy.errors import InputError

_TYPES: dict[Kind, ValueType] = {"integer": "int64", "number": "float32"}
_KINDS: dict[ValueType, CellKind] = {"int64": "integer", "float32": "number"}


def examples_of(values: Mapping[str, list[Any]], columns: Mapping[str, Column]) -> list[bytes]:
    """From each column's values, with None for an empty cell."""
    leaves, rows = {}, len(next(iter(values.values())))
    for key, leaf in arrow.leaves_of(pa.RecordBatch.from_pydict(values)).items():
        converted = arrow.converted(leaf.values, _TYPES.get(columns[key].kind, "string"))
        leaves[columns[key].name] = leaf._replace(values=converted)
    return encode(leaves, rows, with_empty=True)


def by_row(leaf: Leaf, values: list[Any]) -> Iterator[list[Any]]:
    edges = leaf.offsets.tolist()
    return map(values.__getitem__, map(slice, edges, edges[1:]))


class ParquetTable(Table):
    place_name = "row"
    has_types = True

    def __init__(self, url: str, layout: CsvFormat) -> None:
        if for_csv := layout.model_dump(exclude_defaults=True).keys() - {"required", "columns"}:
            raise InputError(f"{min(for_csv)} is for CSV, and {url} is Parquet; leave it out")
        self.url = url
        self.header = []
        self.lists = set()
        self._stated = (
            set(map(key_of, [*layout.columns, *layout.required])) if layout.columns else None
        )
        self._kinds: dict[str, CellKind | None] = {}

    def kind_in(self, key: str, cell: str) -> CellKind:
        return self._kinds[key] or ("date" if kind_of(cell, ".") == "date" else "text")

    def rows(self) -> Iterator[tuple[int, Row]]:
        with open_parquet(self.url) as file:
            names = [
                n for key, n in self._open(file).items() if not self._stated or key in self._stated
            ]
            batches = map(_without_nans, file.batches(names))
            yield from enumerate((row for batch in batches for row in _rows(batch)), 1)

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Row, bytes]]:
        with open_parquet(self.url) as file:
            names = self._open(file)
            wanted = {names[key]: _TYPES.get(c.kind, "string") for key, c in columns.items()}
            for batch in map(_without_nans, file.batches(wanted)):
                found = file.converted(batch, wanted).items()
                leaves = {columns[key_of(name)].name: leaf for name, leaf in found}
                records = encode(leaves, batch.rows, with_empty=True)
                yield from zip(_rows(batch), records, strict=True)

    def _open(self, file: ParquetFile) -> dict[str, str]:
        """The columns' names, by their keys."""
        self.header, names = list(file.empty), dict[str, str]()
        for name, leaf in file.empty.items():
            if (key := key_of(name)) in names:
                raise InputError(f"{self.url} names the column {key} twice; rename one")
            names[key], kind = name, leaf.values.type
            self._kinds[key] = "date" if arrow.is_date(kind) else _KINDS.get(arrow.value_type(kind))
            self.lists |= {key} if leaf.lists else set()
        return names


def _without_nans(batch: Batch) -> Batch:
    """As in a CSV file, a NaN is an empty cell."""
    leaves = dict(batch.leaves)
    for name, leaf in leaves.items():
        if pa.types.is_floating(leaf.values.type) and not leaf.lists:
            is_kept = ~np.isnan(leaf.values.to_numpy())
            offsets = np.concatenate([[0], np.cumsum(is_kept)])[leaf.offsets]
            leaves[name] = Leaf(leaf.values.filter(is_kept), offsets)
    return Batch(batch.rows, leaves)


def _rows(batch: Batch) -> list[Row]:
    rows: list[Row] = [{} for _ in range(batch.rows)]
    for name, leaf in batch.leaves.items():
        key, values = key_of(name), leaf.values
        if pa.types.is_temporal(values.type) and not arrow.is_date(values.type):
            values = arrow.numbers(values)
        elif pa.types.is_boolean(values.type):
            values = values.cast(pa.int8())
        raw = arrow.converted(values, "string").to_pylist()
        texts = [text.decode(errors="backslashreplace") for text in raw]
        for row, cells in zip(rows, by_row(leaf, texts), strict=True):
            if cells and (leaf.lists or cells[0]):
                row[key] = json.dumps(cells) if leaf.lists else cells[0]
    return rows
