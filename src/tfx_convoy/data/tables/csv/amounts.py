"""Numbers as people write them, such as 1,425.16, 1.425,16 or $1425.16.

One cell may not tell its decimal mark, as 1,425 does not. So the whole column decides.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.tables import blocks
from tfx_convoy.data.tables.blocks import Block, changed, count_by_column, flags, matches
from tfx_convoy.data.tables.options import DecimalMark

_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_GROUP_MARKS = f"{_SPACES}'\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN, _GAP = "[-+\N{MINUS SIGN}]", f"[{_SPACES}]?"
_LEAST_SHARE = 0.9
"""A column with so many amounts is one of numbers, and any other cell in it is a mistake."""

_NONE, _OTHER, _WHOLE, _SPACED, _POINT, _COMMA, _POINT_OR_GROUP, _COMMA_OR_GROUP = range(8)
_CLASSES = 8


def _pattern(decimal: DecimalMark) -> str:
    groups = [*_GROUP_MARKS, "," if decimal == "." else "."]
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in groups)
    fraction = f"[{decimal}]\\d+"
    body = rf"(?:(?:{grouped})(?:{fraction})?|(?:\d+(?:{fraction})?|{fraction})(?:[eE][-+]?\d+)?)"
    unsigned = rf"(?:\p{{Sc}}{_GAP}{body}|{body}(?:{_GAP}\p{{Sc}})?)"
    return rf"{_SIGN}?{unsigned}|\p{{Sc}}{_GAP}{_SIGN}{body}|\({unsigned}\)"


def _classes(block: Block) -> NDArray[np.int8]:
    """Tell for each value what it shows of the decimal mark."""
    kinds, values = block.kinds, block.values
    classes = np.select([kinds >= blocks.GAP, kinds <= blocks.NUMBER], [_NONE, _WHOLE], _OTHER)
    point = np.asarray(pc.find_substring(values, "."))
    classes[is_fraction := (kinds == blocks.NUMBER) & (point >= 0)] = _POINT
    places = np.flatnonzero((kinds == blocks.TEXT) | (is_fraction & (point == block.lengths - 4)))
    some = values.take(places)
    by_point, by_comma = (matches(some, _pattern(mark)) for mark in (".", ","))
    if (is_either := by_point & by_comma).any():
        undecided = some.filter(is_either)
        marks = ".*[.].*", ".*,.*", r"[^\p{Sc}]*"
        shown = [matches(undecided, pattern) for pattern in marks]
        either = np.select(shown, [_POINT_OR_GROUP, _COMMA_OR_GROUP, _SPACED], _WHOLE)
        classes[places[is_either]] = either
    classes[places[by_point & ~by_comma]], classes[places[by_comma & ~by_point]] = _POINT, _COMMA
    return classes.astype(np.int8)


class Evidence:
    """It learns from a file's cells which columns hold amounts, and with which decimal mark."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._counts = np.zeros((len(keys), _CLASSES), np.int64)
        self._spelled_out = np.zeros(len(keys), bool)
        """A column has this if some amount in it is no plain number."""
        self._currencies: dict[str, set[str]] = {key: set() for key in keys}

    def add(self, block: Block) -> None:
        classes = _classes(block)
        self._counts += count_by_column(classes[block.codes], _CLASSES)
        is_amount = (classes > _OTHER) & (block.kinds == blocks.TEXT)
        if not is_amount.any():
            return
        self._spelled_out |= is_amount[block.codes].any(1)
        signs = pc.extract_regex(block.values.filter(is_amount), r"(?P<sign>\p{Sc})").field(0)
        for sign in filter(None, signs.unique().to_pylist()):
            has_it = is_amount & flags(pc.match_substring(block.values, sign))
            for column in np.flatnonzero(has_it[block.codes].any(1)):
                self._currencies[self._keys[column]].add(sign)

    def agreed_mark(self, among: Collection[str]) -> DecimalMark | None:
        """Return the mark of those columns of numbers that leave no doubt, if they have one."""
        found = {mark for key, mark in self._own_marks().items() if mark and key in among}
        return found.pop() if len(found) == 1 else None

    def marks(self, among: Collection[str], given: DecimalMark | None) -> dict[str, DecimalMark]:
        """Return the decimal mark of each of these columns whose cells must be rewritten."""
        own, agreed, found = self._own_marks(), self.agreed_mark(among), {}
        for key, counts, is_spelled in zip(
            self._keys, self._counts, self._spelled_out, strict=True
        ):
            if key not in own or key not in among or len(self._currencies[key]) > 1:
                continue
            if counts[_POINT] and counts[_COMMA] and not given:
                continue
            mark = given or own[key] or agreed or (None if counts[_COMMA_OR_GROUP] else ".")
            has_points = counts[_POINT] or counts[_POINT_OR_GROUP]
            if mark and (is_spelled or (mark == "," and has_points)):
                found[key] = mark
        return found

    def _own_marks(self) -> dict[str, DecimalMark | None]:
        """Leave out columns of text. Digits in groups with spaces alone may be phone numbers."""
        found: dict[str, DecimalMark | None] = {}
        for key, counts in zip(self._keys, self._counts, strict=True):
            amounts = counts[_WHOLE:].sum()
            shows_more = counts[_WHOLE] or counts[_POINT:].any() or self._currencies[key]
            is_mere_digits = counts[_SPACED] and not shows_more
            if amounts and amounts >= _LEAST_SHARE * counts[_OTHER:].sum() and not is_mere_digits:
                is_clear = bool(counts[_POINT]) != bool(counts[_COMMA])
                found[key] = ("." if counts[_POINT] else ",") if is_clear else None
        return found


def as_plain_numbers(block: Block, decimal: DecimalMark) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Return the values with each amount rewritten, and mark those that have the other mark."""

    def plain(amounts: pa.Array) -> pa.Array:
        signed = pc.replace_substring_regex(amounts, "[(\N{MINUS SIGN}]", "-")
        digits = pc.replace_substring_regex(signed, f"[^-+0-9eE{decimal}]", "")
        return pc.replace_substring(digits, decimal, ".")

    fits, other = matches(block.values, _pattern(decimal)), _pattern("," if decimal == "." else ".")
    is_wrong = ~fits
    is_wrong[is_wrong] = matches(block.values.filter(is_wrong), other)
    return changed(block.values, fits, plain), is_wrong
