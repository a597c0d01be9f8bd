"""Notices a spreadsheet's row of totals, which would be taken for one more record."""

import numpy as np

from tfx_convoy.data.tables.blocks import TEXT, Block, matches
from tfx_convoy.errors import InputError

_WORDS = r"(?i)(totals?|grand total|sum):?"
_FEWEST_SUMMED = 5
"""With fewer rows, a cell may equal their sum by chance."""


class Totals:
    """The word alone proves nothing, since "sum" and "total" may be categories."""

    def __init__(self, url: str, columns: int) -> None:
        self._url, self._sums, self._rows = url, np.zeros(columns), 0
        self._named = 0
        self._gapped_line = self._summing_line = 0

    def add(self, block: Block) -> None:
        numbers, first = np.nan_to_num(block.numbers, posinf=0, neginf=0), block.codes[0]
        self._sums += numbers[block.codes].sum(1)
        self._rows += len(block)
        is_word = np.zeros(len(numbers), bool)
        is_word[first] = True
        is_word &= block.kinds == TEXT
        is_word[is_word] = matches(block.values.filter(is_word), _WORDS)
        named = np.flatnonzero(is_word[first])
        self._named, self._summing_line = self._named + len(named), 0
        if not len(named):
            return
        cells, line = block.codes[:, named[-1]], int(block.lines[named[-1]])
        if not block.lengths[cells].all() and "sum" not in block.text(0, named[-1]).lower():
            self._gapped_line = line
        own = numbers[cells]
        is_sum = (own != 0) & np.isclose(own, self._sums - own, rtol=1e-4, atol=0)
        if named[-1] == len(block) - 1 and is_sum.any() and self._rows > _FEWEST_SUMMED:
            self._summing_line = line

    def check(self) -> None:
        """Refuse a last row that adds up a column, or a lone "total" that has empty cells."""
        if line := self._summing_line or (self._named == 1 and self._gapped_line):
            raise InputError(f"{self._url}, line {line}, looks like a row of totals; remove it")
