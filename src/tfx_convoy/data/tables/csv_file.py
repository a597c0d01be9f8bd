"""The rows of one CSV file. What could be misread is refused, with the file and the cause."""

import contextlib
import csv
import gzip
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfx_convoy import storage
from tfx_convoy.data.tables import dates
from tfx_convoy.data.tables.cells import (
    CellKind,
    Column,
    Row,
    Table,
    is_gap,
    key_of,
    kind_of,
    number_in,
    without_gaps,
)
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.data.tables.parquet_file import examples_of
from tfx_convoy.errors import InputError

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_TOTALS = ("total", "totals", "grand total", "sum")
_SNIFFED_LINES = 20
_BATCH_ROWS = 4096


class CsvFile(Table):
    place_name = "line"
    has_types = False

    def __init__(self, url: str, layout: CsvFormat) -> None:
        self.url = url
        self.header = []
        self.lists = set()
        self._layout = layout
        self._separator = layout.separator

    def kind_in(self, key: str, cell: str) -> CellKind:
        return kind_of(cell, self._layout.decimal)

    def rows(self) -> Iterator[tuple[int, Row]]:
        lines = self._lines()
        first, self.header = next(lines, (0, []))
        if not self.header:
            raise InputError(f"{self.url} is empty; remove it, or give it a header line and rows")
        keys, empty = self._keys(first), {"", *self._layout.missing}
        forms = {key_of(name): form for name, form in self._layout.date_formats.items()}
        if unknown := forms.keys() - keys:
            raise InputError(f"a date format is given for {min(unknown)}, which {self.url} lacks")
        for number, cells in lines:
            if any(cells[len(keys) :]) or len(cells) < len(keys):
                raise InputError(self._misfit(first, number, len(cells)))
            if key_of(cells[0]) == keys[0] and list(map(key_of, cells)) == keys:
                continue  # files that were joined with their headers
            row = {key: cell for key, cell in zip(keys, cells, strict=False) if cell not in empty}
            if "" in row:
                raise InputError(self._unnamed(first))
            if cells[0].rstrip(":").casefold() in _TOTALS and not all(cells[: len(keys)]):
                raise InputError(
                    f"{self.url}, line {number}, looks like a row of totals; remove it"
                )
            for key in forms.keys() & row.keys():
                row[key] = self._as_iso(row[key], forms[key], number)
            yield number, row

    def _as_iso(self, cell: str, form: str, line: int) -> str:
        if date := dates.as_iso(cell, form):
            return date
        if is_gap(cell) or self.kind_in("", cell) == "date":
            return cell
        raise InputError(
            f"{self.url}, line {line}: {cell!r} is no date of the form {form}; mend it"
        )

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Row, bytes]]:
        decimal = self._layout.decimal
        readers: dict[str, Callable[[str], Any]] = {
            "integer": int,
            "number": lambda cell: number_in(cell, decimal),
        }
        rows = (without_gaps(row, columns) for _, row in self.rows())
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            values = {}
            for key, column in columns.items():
                read = readers.get(column.kind, str)
                values[key] = [read(row[key]) if key in row else None for row in batch]
            yield from zip(batch, examples_of(values, columns), strict=True)

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        with storage.open_input(self.url) as raw:
            stream = gzip.GzipFile(fileobj=raw) if self.url.endswith(".gz") else raw
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
            try:
                start = list(itertools.islice(text, _SNIFFED_LINES))
                separator = self._layout.separator
                self._separator = separator = (
                    _separator_in(start) if separator == "," else separator
                )
                reader = csv.reader(
                    itertools.chain(start, text),
                    delimiter=separator,
                    skipinitialspace=separator != " ",
                )
                for cells in reader:
                    if any(cells := [cell.strip() for cell in cells]):
                        yield reader.line_num, cells
            except UnicodeDecodeError:
                raise InputError(f"{self.url} is not UTF-8 text; save it as CSV UTF-8") from None
            except csv.Error as error:
                raise InputError(f"{self.url}, line {reader.line_num}: {error}; mend it") from None

    def _keys(self, line: int) -> list[str]:
        for separator, name in _SEPARATORS.items():
            if len(self.header) == 1 and separator in self.header[0]:
                raise InputError(
                    f"{self.url} is separated by {name}; save it with "
                    f"{_SEPARATORS.get(self._separator, self._separator)}, "
                    f"or {self._layout.remedies['separator'].format(separator)}"
                )
        keys = [key_of(name) for name in self.header]
        if twice := [key for key in keys if key and keys.count(key) > 1]:
            raise InputError(
                f"{self.url}, line {line}, names the column {twice[0]} twice; rename one"
            )
        return keys

    def _misfit(self, first: int, line: int, cells: int) -> str:
        advice = "quote any cell that holds the separator, and remove any title, note or total"
        if len(self.header) == 1:
            advice = f"if {self.header[0]!r} is a title, remove its line"
        return (
            f"{self.url}, line {line}, has {cells} cells, and the header in line {first} has "
            f"{len(self.header)}; {advice}"
        )

    def _unnamed(self, line: int) -> str:
        return (
            f"{self.url} has a column with no name in line {line}; "
            f"name it, or if that line is a title, remove it"
        )


def _separator_in(lines: list[str]) -> str:
    """Where that fails, as for one column or under a title, reading with commas says why."""
    header = next(filter(str.strip, lines), "")
    for sample in ("".join(lines), header):  # one odd row would spoil the first
        with contextlib.suppress(csv.Error):
            found = csv.Sniffer().sniff(sample, "".join(_SEPARATORS)).delimiter
            if header.count(found) > header.count(","):
                return found
    return ","
