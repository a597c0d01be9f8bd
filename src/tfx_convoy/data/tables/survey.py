"""Learns a table's columns, the kinds of their cells and a sample, in one pass."""

import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from tfx_convoy.config.data_files import is_parquet
from tfx_convoy.data.tables import blocks
from tfx_convoy.data.tables.blocks import KINDS, Block, Table, count_by_column, flags
from tfx_convoy.data.tables.cells import CellKind, Column, Row, key_of, without_gaps
from tfx_convoy.data.tables.csv.file import CsvFile
from tfx_convoy.data.tables.hashes import Hashes, row_hashes
from tfx_convoy.data.tables.options import CsvFormat, DecimalMark, Kind
from tfx_convoy.data.tables.parquet_file import ParquetTable
from tfx_convoy.documents import Record

SAMPLE_ROWS = 3000
KEPT_HASHES = 50_000
_FLOAT_DIGITS = 7
_CODE_DIGITS = 16  # No quantity has so many.
_MOST_SAMPLED_CELLS = 3_000_000


class Cells(Record):
    """It counts those of one column in one file."""

    counts: dict[CellKind, int] = Field(default_factory=dict)
    firsts: dict[CellKind, tuple[int, str]] = Field(default_factory=dict)
    """They are the line and the text of the first of each kind."""
    longest_integer: int = 0
    codes: int = 0
    """It counts digits that name something, such as an id or the postcode 01234."""
    fractions: int = 0

    def filled(self, kind: Kind) -> int:
        return sum(self.counts.values()) - (0 if kind == "text" else self.counts.get("gap", 0))


class FileSurvey(Record):
    url: str
    names: dict[str, str]
    """It has each column's name as the file spells it, by its key."""
    cells: dict[str, Cells]
    lists: list[str]
    has_types: bool
    place_name: str
    rows: int
    sample: list[tuple[int, Row]]
    """It has the rows with the least hashes, in order, so that several files' samples merge."""
    least_hashes: list[int]
    """They are more than the sample has, in order. Equal rows have equal ones."""
    sum_of_hashes: int
    """It stays the same when the rows are spelled or sorted anew."""
    marks: dict[str, DecimalMark] = Field(default_factory=dict)
    """By its key, each column whose amounts have been rewritten has its decimal mark."""
    decimal: DecimalMark | None = None
    """All columns that leave no doubt have this mark."""


def open_table(url: str, layout: CsvFormat, marks: Mapping[str, DecimalMark] | None) -> Table:
    """`marks` are those that the file's survey has found."""
    return ParquetTable(url, layout) if is_parquet(url) else CsvFile(url, layout, marks)


def survey_file(
    url: str, layout: CsvFormat, texts: Collection[str] = (), sample_rows: int = SAMPLE_ROWS
) -> FileSurvey:
    """It reads a file with amounts twice. Those in the columns `texts` stay as they are written."""
    stated = {key_of(name): kind for name, kind in (layout.columns or {}).items()}
    numeric = [key for key, kind in stated.items() if kind in ("integer", "number")]
    is_known = stated and layout.decimal == ","
    table = open_table(url, layout, dict.fromkeys(numeric, ",") if is_known else None)
    survey = _read(table, stated, sample_rows)
    if isinstance(table, CsvFile):
        if table.marks is None:
            among = set(numeric if stated else survey.names) - set(map(key_of, texts))
            table.marks = table.evidence.marks(among, layout.decimal)
            survey = _read(table, stated, sample_rows) if table.marks else survey
            survey.decimal = table.evidence.agreed_mark(among)
        survey.marks = dict(table.marks)
    return survey


def _read(table: Table, stated: Collection[str], sample_rows: int) -> FileSurvey:
    tally, sample, least = _Tally(), _Sample(sample_rows), np.zeros(0, np.int64)
    rows = sum_of_hashes = 0
    for block in table.blocks():
        tally.add(block, table.kinds_in(block))
        hashes = row_hashes(block.only(key for key in block.keys if not stated or key in stated))
        sample.add(block, hashes)
        news = hashes[hashes < least[-1]] if len(least) == KEPT_HASHES else hashes
        least = np.sort(np.append(least, news), kind="stable")[:KEPT_HASHES]
        rows, sum_of_hashes = rows + len(block), sum_of_hashes + sum(hashes.tolist())
    return FileSurvey(
        url=table.url,
        names={key_of(name): name for name in table.header if name},
        cells=tally.cells(),
        lists=sorted(table.lists),
        has_types=table.has_types,
        place_name=table.place_name,
        rows=rows,
        sample=sample.rows(),
        least_hashes=least.tolist(),
        sum_of_hashes=sum_of_hashes,
    )


class _Tally:
    """It counts the cells of all columns at once, since a table may have thousands."""

    def __init__(self) -> None:
        self._keys: list[str] = []

    def add(self, block: Block, kinds: NDArray[np.int8]) -> None:
        if not self._keys:
            self._keys, self._firsts = block.keys, dict[tuple[int, int], tuple[int, str]]()
            self._counts = np.zeros((len(kinds), blocks.EMPTY + 1), np.int64)
            self._longest, self._codes, self._fractions = np.zeros((3, len(kinds)), np.int64)
        counts = count_by_column(kinds, blocks.EMPTY + 1)
        for column, kind in np.argwhere((counts > 0) & (self._counts == 0)).tolist():
            row = int((kinds[column] == kind).argmax())
            self._firsts[column, kind] = int(block.lines[row]), block.text(column, row)
        self._counts += counts
        unsigned = pc.ascii_ltrim(block.values, "+-")
        digits = np.asarray(pc.binary_length(unsigned))
        has_zero = flags(pc.starts_with(block.values, "0")) & (digits > 1)
        is_code = (flags(pc.ascii_is_decimal(unsigned)) & (has_zero | (digits >= _CODE_DIGITS)))[
            block.codes
        ]
        longest = np.where(kinds == blocks.INTEGER, digits[block.codes], 0).max(1, initial=0)
        self._longest = np.maximum(self._longest, longest)
        self._codes += (is_code & (kinds <= blocks.NUMBER)).sum(1)
        self._fractions += (~is_code & (kinds == blocks.NUMBER)).sum(1)

    def cells(self) -> dict[str, Cells]:
        found = {}
        for column, key in enumerate(self._keys):
            seen = {kind: name for kind, name in enumerate(KINDS) if self._counts[column, kind]}
            if seen:
                found[key] = Cells(
                    counts={name: int(self._counts[column, kind]) for kind, name in seen.items()},
                    firsts={name: self._firsts[column, kind] for kind, name in seen.items()},
                    longest_integer=int(self._longest[column]),
                    codes=int(self._codes[column]),
                    fractions=int(self._fractions[column]),
                )
        return found


class _Sample:
    """It keeps the rows with the least hashes, and fewer of a very wide table."""

    def __init__(self, size: int) -> None:
        self._size, self._highest = size, np.iinfo(np.int64).max
        self._blocks: list[Block] = []

    def add(self, block: Block, hashes: Hashes) -> None:
        self._size = min(self._size, _MOST_SAMPLED_CELLS // max(1, len(block.keys)))
        # The hashes take the place of the lines, and so stay with their rows.
        self._blocks.append(replace(block, lines=hashes).take(hashes < self._highest))
        if sum(map(len, self._blocks)) >= 2 * self._size:
            self._highest = int(self._merged().lines[-1])

    def _merged(self) -> Block:
        some = self._blocks
        starts = np.cumsum([0, *(len(each.values) for each in some)], dtype=np.int32)
        codes = np.hstack([each.codes + start for each, start in zip(some, starts, strict=False)])
        hashes = np.concatenate([each.lines for each in some])
        whole = Block(some[0].keys, pa.concat_arrays([each.values for each in some]), codes, hashes)
        self._blocks = [whole.take(np.argsort(hashes, kind="stable")[: self._size])]
        return self._blocks[0]

    def rows(self) -> list[tuple[int, Row]]:
        if not self._blocks:
            return []
        merged = self._merged()
        return list(zip(merged.lines.tolist(), merged.rows(), strict=True))


def sample_of(
    surveys: Sequence[FileSurvey], columns: Mapping[str, Column], rows: int = SAMPLE_ROWS
) -> list[Row]:
    items = heapq.merge(*(survey.sample for survey in surveys), key=lambda item: item[0])
    return [without_gaps(row, columns) for _, row in itertools.islice(items, rows)]


def digest_of(surveys: Sequence[FileSurvey]) -> str:
    """Return a digest of the rows' values alone."""
    return f"{sum(survey.sum_of_hashes for survey in surveys):x}"


def code_columns(surveys: Sequence[FileSurvey]) -> list[str]:
    """Return the keys of those whose digits are no quantity."""
    seen = {key: [s.cells[key] for s in surveys if key in s.cells] for key in surveys[0].names}
    return [
        key
        for key, some in seen.items()
        if any(cells.codes for cells in some) and not any(cells.fractions for cells in some)
    ]


def long_integers(surveys: Sequence[FileSurvey]) -> set[str]:
    """Return the keys of the columns that have one which a float32 might round."""
    pairs = (pair for survey in surveys for pair in survey.cells.items())
    return {key for key, cells in pairs if cells.longest_integer > _FLOAT_DIGITS}
