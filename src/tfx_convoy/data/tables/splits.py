"""Which split a row belongs to. That follows from its values, however they are spelled."""

import contextlib
import datetime
import functools
import hashlib
import json
import unicodedata
from typing import Literal, NamedTuple

from tfx_convoy.data.tables.cells import Row, key_of, kind_of, number_in

Part = Literal["train", "eval", "test"]
"""Rows of the part `test` are trained on too, unless no later rows can serve for the test."""
PARTS: tuple[Part, ...] = ("train", "eval", "test")

EVAL_ONE_IN = 3
_TEST_ONE_IN = 6
_TRUTH_VALUES = {"true": "1", "false": "0"}


class Splitter(NamedTuple):
    eval_one_in: int
    key: str | None
    decimal: str

    def part_of(self, row: Row, digest: int) -> Part:
        """`digest` is the row's hash. It decides unless the row has a value for the key."""
        if self.key and (cell := row.get(key_of(self.key))):
            digest = row_hash({"": cell}, self.decimal)
        rest, place = divmod(digest, self.eval_one_in)
        if place == self.eval_one_in - 1:
            return "eval"
        return "train" if rest % _TEST_ONE_IN else "test"


def row_hash(row: Row, decimal: str) -> int:
    values = [(key, value) for key, cell in row.items() if (value := _value_of(cell, decimal))]
    return int.from_bytes(hashlib.sha256(json.dumps(sorted(values)).encode()).digest()[:6])


@functools.lru_cache(1 << 16)
def _value_of(cell: str, decimal: str) -> str:
    """One spelling for each value, and no text for a gap."""
    kind = kind_of(cell, decimal)
    if kind == "gap":
        return ""
    if kind == "integer":
        return str(int(cell))
    if kind == "number":
        number = number_in(cell, decimal)
        # A model gets a float32, so further digits are only spelling.
        return str(int(number)) if number.is_integer() else f"{number:.7g}"
    if kind == "date":
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(cell.replace("UTC", "Z")).isoformat()
    text = unicodedata.normalize("NFC", cell).casefold()
    return _TRUTH_VALUES.get(text, text)
