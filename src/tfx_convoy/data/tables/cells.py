"""Tells what kind of value the text of a table's cell spells."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Literal

from tfx_convoy.data.tables.options import Kind
from tfx_convoy.documents import Record

Row = dict[str, str]
"""It has the cells that are not empty, by `key_of` their column."""
CellKind = Literal["integer", "number", "date", "text", "gap"]
"""A gap is a word for no value. In a column of text it is text, as NA is for Namibia."""

PATTERNS: dict[CellKind, str] = {
    "integer": r"[-+]?[0-9]{1,18}",
    "number": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "date": r"\d{4}-[01]\d-[0-3]\d([T ]\d\d:\d\d[:.\d]* ?(Z|UTC|[-+][:\d]+)?)?",
}
"""The first that fits counts. Python and Arrow read them alike."""
GAPS = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null", "(null)"}
GAPS |= {"none", "nil", "missing", "\\n", "?", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_COMPILED = {kind: re.compile(pattern, re.ASCII) for kind, pattern in PATTERNS.items()}


class Column(Record):
    name: str
    kind: Kind
    is_list: bool = False


def key_of(column: str) -> str:
    return unicodedata.normalize("NFC", " ".join(column.split())).casefold()


def is_gap(cell: str) -> bool:
    return cell.casefold() in GAPS


def without_gaps(row: Row, columns: Mapping[str, Column]) -> Row:
    """Keep only these columns, and in those of numbers or dates only the real values."""
    return {
        key: cell
        for key, cell in row.items()
        if key in columns and (columns[key].kind == "text" or not is_gap(cell))
    }


def kind_of(cell: str) -> CellKind:
    found = (kind for kind, pattern in _COMPILED.items() if pattern.fullmatch(cell))
    return next(found, "gap" if is_gap(cell) else "text")
