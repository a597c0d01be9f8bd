"""A Parquet file as a table of cells. Its own types say what they are."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tfx_convoy.data.parquet import columns as arrow
from tfx_convoy.data.parquet.columns import Leaf
from tfx_convoy.data.parquet.examples import encode
from tfx_convoy.data.parquet.file import Batch, ParquetFile, open_parquet
from tfx_convoy.data.sources.base import ValueType
from tfx_convoy.data.tables import blocks
from tfx_convoy.data.tables.blocks import Block, Table
from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.options import CsvFormat, Kind
from tfx_convoy.errors import InputError

_TYPES: dict[Kind, ValueType] = {"integer": "int64", "number": "float32"}
_KINDS: dict[ValueType, int] = {
    "int64": blocks.INTEGER,
    "float32": blocks.NUMBER,
    "string": blocks.TEXT,
}


def split_into_rows(leaf: Leaf, values: list[Any]) -> Iterator[list[Any]]:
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
        self._kinds: dict[str, int] = {}

    def kinds_in(self, block: Block) -> NDArray[np.int8]:
        """Text that spells a number stays text here, but text that spells a date is one."""
        spelled = block.kinds[block.codes]
        typed = np.array([self._kinds[key] for key in block.keys], np.int8)[:, None]
        is_as_spelled = (spelled == blocks.EMPTY) | (
            (spelled == blocks.DATE) & (typed == blocks.TEXT)
        )
        return np.where(is_as_spelled, spelled, typed)

    def blocks(self) -> Iterator[Block]:
        with open_parquet(self.url) as file:
            names = [
                n for key, n in self._open(file).items() if not self._stated or key in self._stated
            ]
            before = 0
            for batch in map(_without_nans, file.batches(names)):
                yield _block(batch, before)
                before += batch.rows

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Block, list[bytes]]]:
        with open_parquet(self.url) as file:
            names = self._open(file)
            wanted = {names[key]: _TYPES.get(c.kind, "string") for key, c in columns.items()}
            for batch in map(_without_nans, file.batches(wanted)):
                found = file.converted(batch, wanted).items()
                leaves = {columns[key_of(name)].name: leaf for name, leaf in found}
                yield _block(batch, 0), encode(leaves, batch.rows, with_empty=True)

    def _open(self, file: ParquetFile) -> dict[str, str]:
        """Return the columns' names, by their keys."""
        self.header, names = list(file.empty), dict[str, str]()
        for name, leaf in file.empty.items():
            if (key := key_of(name)) in names:
                raise InputError(f"{self.url} names the column {key} twice; rename one")
            names[key], kind = name, leaf.values.type
            self._kinds[key] = (
                blocks.DATE if arrow.is_date(kind) else _KINDS[arrow.value_type(kind)]
            )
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


def _block(batch: Batch, rows_before: int) -> Block:
    lines = rows_before + 1 + np.arange(batch.rows)
    return Block.of([*map(key_of, batch.leaves)], [*map(_cells, batch.leaves.values())], lines)


def _cells(leaf: Leaf) -> pa.Array:
    """Spell each row's value, or its list in JSON."""
    values = leaf.values
    if pa.types.is_temporal(values.type) and not arrow.is_date(values.type):
        values = arrow.numbers(values)
    elif pa.types.is_boolean(values.type):
        values = values.cast(pa.int8())
    raw = arrow.converted(values, "string")
    try:
        texts = raw.cast(pa.string())
    except pa.ArrowInvalid:
        texts = pa.array([each.decode(errors="backslashreplace") for each in raw.to_pylist()])
    if leaf.lists:
        rows = split_into_rows(leaf, texts.to_pylist())
        return pa.array([json.dumps(cells) if cells else "" for cells in rows], pa.string())
    places = pa.array(leaf.offsets[:-1], mask=np.diff(leaf.offsets) == 0)
    return texts.take(places).fill_null("")
