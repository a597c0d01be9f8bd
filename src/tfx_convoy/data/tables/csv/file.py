"""One CSV file as a table. What could be misread is refused, with the line and the cause."""

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.parquet.columns import Leaf
from tfx_convoy.data.parquet.examples import encode
from tfx_convoy.data.tables import blocks
from tfx_convoy.data.tables.blocks import Block, Table, changed, flags
from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.csv import dates
from tfx_convoy.data.tables.csv.amounts import Evidence, as_plain_numbers
from tfx_convoy.data.tables.csv.parsing import open_csv
from tfx_convoy.data.tables.csv.preamble import Header
from tfx_convoy.data.tables.csv.totals import Totals
from tfx_convoy.data.tables.options import CsvFormat, DecimalMark
from tfx_convoy.errors import InputError

_OTHER_MARK = {".": (",", "comma"), ",": (".", "point")}


class CsvFile(Table):
    place_name = "line"
    has_types = False

    def __init__(
        self, url: str, layout: CsvFormat, marks: Mapping[str, DecimalMark] | None = None
    ) -> None:
        """Without `marks`, the first reading leaves amounts as they stand, and gathers evidence."""
        self.url, self.header, self.lists = url, [], set()
        self.marks = marks
        """By its key, each column of amounts has its decimal mark."""
        self.evidence = Evidence([])
        self._layout = layout
        self._forms = {key_of(name): form for name, form in layout.date_formats.items()}

    def blocks(self) -> Iterator[Block]:
        return (plain for _, plain in self.as_written_and_plain())

    def as_written_and_plain(self) -> Iterator[tuple[Block, Block]]:
        """Yield each block twice. The second has its amounts as plain numbers."""
        with open_csv(self.url, self._layout.separator) as parser:
            self.header, keys = parser.header.names, self._keys(parser.header)
            named = [*filter(None, keys)]
            totals = Totals(self.url, len(named))
            self.evidence = Evidence(named) if self.marks is None else self.evidence
            for cells in parser.blocks():
                if not len(block := self._named(cells, keys, parser.header.line)):
                    continue
                for key, form in self._forms.items():
                    block = block.rewritten([key], functools.partial(self._as_iso, form))
                if self.marks is None:
                    self.evidence.add(block)
                totals.add(plain := self._with_plain_numbers(block))
                yield block, plain
            totals.check()

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Block, list[bytes]]]:
        for whole in self.blocks():
            block = whole.only(columns)
            pairs = zip(block.codes, columns.values(), strict=True)
            leaves = {column.name: _leaf(block, codes, column) for codes, column in pairs}
            yield block, encode(leaves, len(block), with_empty=True)

    def _keys(self, header: Header) -> list[str]:
        keys = [*map(key_of, header.names)]
        if twice := [key for key, count in collections.Counter(keys).items() if key and count > 1]:
            raise InputError(
                f"{self.url}, line {header.line}, names the column {twice[0]} twice; rename one"
            )
        if unknown := self._forms.keys() - keys:
            raise InputError(f"a date format is given for {min(unknown)}, which {self.url} lacks")
        return keys

    def _named(self, cells: Block, keys: list[str], header_line: int) -> Block:
        """Drop columns with no name, the headers of files that were joined, and missing cells."""
        block = replace(cells, keys=keys, codes=cells.codes[: len(keys)])
        column = next(place for place, key in enumerate(keys) if key)
        may_be_name = flags(pc.equal(pc.utf8_lower(block.values), self.header[column].lower()))
        suspects = block.take(rows := np.flatnonzero(may_be_name[block.codes[column]]))
        is_header = [
            all(key_of(suspects.text(place, row)) == key for place, key in enumerate(keys))
            for row in range(len(rows))
        ]
        if any(is_header):
            block = block.take(np.delete(np.arange(len(block)), rows[is_header]))
        if self._layout.missing:
            is_missing = flags(pc.is_in(block.values, pa.array(self._layout.missing)))
            block = replace(
                block, values=changed(block.values, is_missing, lambda x: [""] * len(x))
            )
        if block.lengths[block.codes[[not key for key in keys]]].any():
            raise InputError(
                f"{self.url} has a column with no name in line {header_line}; "
                "name it, or if that line is a title, remove it"
            )
        return block.only(filter(None, keys))

    def _with_plain_numbers(self, block: Block) -> Block:
        marks = self.marks or {}
        for mark in sorted(set(marks.values())):
            keys = [key for key in block.keys if marks.get(key) == mark]
            block = block.rewritten(keys, functools.partial(self._as_numbers, mark))
        return block

    def _as_iso(self, form: str, block: Block) -> pa.Array:
        found = [dates.as_iso(cell, form) for cell in block.values.to_pylist()]
        is_kept = (block.kinds >= blocks.GAP) | (block.kinds == blocks.DATE)
        if (is_wrong := np.array([each is None for each in found], bool) & ~is_kept).any():
            _, line, cell = block.first(is_wrong)
            raise InputError(
                f"{self.url}, line {line}: {cell!r} is no date of the form {form}; mend it"
            )
        return pc.coalesce(pa.array(found, pa.string()), block.values)

    def _as_numbers(self, mark: DecimalMark, block: Block) -> pa.Array:
        values, is_wrong = as_plain_numbers(block, mark)
        if is_wrong.any():
            (key, line, cell), (other, name) = block.first(is_wrong), _OTHER_MARK[mark]
            column = next(each for each in self.header if key_of(each) == key)
            raise InputError(
                f"{column} holds numbers, but {cell!r} in {self.url}, line {line}; if that is a "
                f"decimal {name}, {self._layout.remedies['decimal'].format(other)}"
            )
        return values


def _leaf(block: Block, codes: NDArray[np.int32], column: Column) -> Leaf:
    """Return one column's values, of the type that a tf.Example has for them."""
    is_number = column.kind in ("integer", "number")
    is_filled = block.kinds[codes] < (blocks.EMPTY if column.kind == "text" else blocks.GAP)
    filled, offsets = codes[is_filled], np.append(0, np.cumsum(is_filled))
    if column.kind == "number":
        with np.errstate(over="ignore"):
            return Leaf(pa.array(block.numbers[filled].astype(np.float32)), offsets)
    texts = block.values.take(filled)
    values = (
        pc.ascii_ltrim(texts, "+").cast(pa.int64()) if is_number else texts.cast(pa.large_binary())
    )
    return Leaf(values, offsets)
