"""The rows of one CSV file. What could be misread is refused, with the file and the cause."""

import csv
import gzip
import hashlib
import io
import json
import re
from collections.abc import Iterator

from tfx_convoy import storage
from tfx_convoy.data.csv.options import CsvFormat, Kind
from tfx_convoy.errors import InputError

Row = dict[str, str]
"""Cells that are not empty, by `key_of` their column."""

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_TOTALS = ("total", "totals", "grand total", "sum")
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def key_of(column: str) -> str:
    return " ".join(column.split()).casefold()


def row_hash(row: Row) -> int:
    """From the cells alone, so that a row stays in its split from one run to the next."""
    return int.from_bytes(hashlib.sha256(json.dumps(sorted(row.items())).encode()).digest()[:6])


def kind_of(cell: str, decimal: str) -> Kind:
    if _INTEGER.fullmatch(cell):
        return "integer"
    is_number = (decimal == "." or "." not in cell) and _NUMBER.fullmatch(
        cell.replace(decimal, ".")
    )
    return "number" if is_number else "text"


def number_in(cell: str, decimal: str) -> float:
    return float(cell.replace(decimal, "."))


class CsvFile:
    def __init__(self, url: str, layout: CsvFormat) -> None:
        self.url = url
        self._layout = layout
        self.header: list[str] = []
        """Known once the rows have been asked for."""

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each with its line number."""
        lines = self._lines()
        first, self.header = next(lines, (0, []))
        if not self.header:
            raise InputError(f"{self.url} is empty; remove it, or give it a header line and rows")
        keys, empty = self._keys(first), {"", *self._layout.missing}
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
            yield number, row

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        with storage.open_input(self.url) as raw:
            stream = gzip.GzipFile(fileobj=raw) if self.url.endswith(".gz") else raw
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
            separator = self._layout.separator
            reader = csv.reader(text, delimiter=separator, skipinitialspace=separator != " ")
            try:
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
                    f"{_SEPARATORS.get(self._layout.separator, self._layout.separator)}, "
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
