"""A table's cells as text, and what kind of value each one spells."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, Protocol

from tfx_convoy.data.tables.options import Kind
from tfx_convoy.documents import Record

Row = dict[str, str]
"""Cells that are not empty, by `key_of` their column."""
CellKind = Literal["integer", "number", "date", "text", "gap"]
"""A gap is a word for no value. In a column of text it is text, as NA is for Namibia."""

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DATE = re.compile(r"\d{4}-[01]\d-[0-3]\d([T ]\d\d:\d\d[:.\d]* ?(Z|UTC|[-+][:\d]+)?)?", re.ASCII)
_GAPS = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)"}
_GAPS |= {"none", "nil", "missing", "\\n", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}


class Column(Record):
    name: str
    kind: Kind
    is_list: bool = False


class Table(Protocol):
    """One file."""

    url: str
    header: list[str]
    """Known once the rows have been asked for."""
    place_name: str
    """What the rows' numbers count."""
    lists: set[str]
    """The keys of the columns that hold several values in a row."""
    has_types: bool

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Each with its number."""

    def kind_in(self, key: str, cell: str) -> CellKind: ...

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Row, bytes]]:
        """Each row with these columns alone, as cells and as a tf.Example."""


def key_of(column: str) -> str:
    return " ".join(column.split()).casefold()


def is_gap(cell: str) -> bool:
    return cell.casefold() in _GAPS


def without_gaps(row: Row, columns: Mapping[str, Column]) -> Row:
    """And with no other columns than these."""
    return {
        key: cell
        for key, cell in row.items()
        if key in columns and (columns[key].kind == "text" or not is_gap(cell))
    }


def kind_of(cell: str, decimal: str) -> CellKind:
    if _INTEGER.fullmatch(cell):
        return "integer"
    if (decimal == "." or "." not in cell) and _NUMBER.fullmatch(cell.replace(decimal, ".")):
        return "number"
    return "date" if _DATE.fullmatch(cell) else "gap" if is_gap(cell) else "text"


def number_in(cell: str, decimal: str) -> float:
    return float(cell.replace(decimal, "."))
