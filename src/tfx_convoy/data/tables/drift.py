"""Compares each span with the one before it.

One measure serves all columns: the largest change in a share of the rows. For numbers that is the
Kolmogorov-Smirnov distance, which outliers cannot blunt as they do a histogram's.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfx_convoy.data.tables.cells import Column, Row, key_of, number_in
from tfx_convoy.data.tables.options import Spans
from tfx_convoy.errors import InputError

_CHANCE = 2.3  # standard units, past which 1 in 20,000 equal columns would lie


class Change(NamedTuple):
    rows: str
    """Which, in words."""
    before: float
    after: float

    @property
    def size(self) -> float:
        return abs(self.after - self.before)


def check_drift(
    samples: Mapping[str, list[Row]], columns: Mapping[str, Column], spans: Spans, decimal: str
) -> None:
    """`samples` are by span, oldest first."""
    if unknown := [name for name in spans.may_drift if key_of(name) not in columns]:
        raise InputError(f"may_drift names {unknown[0]}, and the data has no such column")
    watched = {k: c for k, c in columns.items() if k not in map(key_of, spans.may_drift)}
    for (old, before), (new, after) in itertools.pairwise(samples.items()):
        if not after:
            raise InputError(f"span {new} has no rows; mend it, or give Spans(skipped=[{new!r}])")
        if new in spans.accepted or not before:
            continue
        limit = max(spans.max_drift, _CHANCE * math.sqrt(1 / len(before) + 1 / len(after)))
        findings = []
        for key, column in watched.items():
            cells = [[row.get(key) for row in rows] for rows in (before, after)]
            change = max(_changes(cells, column, decimal), key=lambda change: change.size)
            if change.size > limit:
                shares = f"{change.before:.0%} of the rows, now {change.after:.0%}"
                findings.append(f"{column.name}: {change.rows} in {shares}")
        if findings:
            raise InputError(
                "\n  ".join([f"span {new} has drifted from span {old}:", *findings])
                + f"\nIf the data is wrong, mend it or give Spans(skipped=[{new!r}]). If it is "
                f"right, give Spans(accepted=[{new!r}]), or name the columns in may_drift."
            )


def _changes(
    cells: Sequence[Sequence[str | None]], column: Column, decimal: str
) -> Iterator[Change]:
    sizes = [len(side) for side in cells]

    def change(rows: str, counts: Sequence[float]) -> Change:
        return Change(rows, counts[0] / sizes[0], counts[1] / sizes[1])

    yield change("empty", [side.count(None) for side in cells])
    if column.kind == "date" or column.is_list:  # dates always move on
        return
    if column.kind == "text":
        old, new = (collections.Counter(filter(None, side)) for side in cells)
        yield from (change(repr(value), [old[value], new[value]]) for value in old | new)
        # Many values that are each spelled anew would otherwise go unseen.
        common = [value for value, count in old.items() if count >= max(5, sizes[0] / 200)]
        yield change("a usual value", [sum(side[value] for value in common) for side in (old, new)])
        return
    values = [np.sort([number_in(cell, decimal) for cell in side if cell]) for side in cells]
    if len(edges := np.unique(np.concatenate(values))):
        below = [np.searchsorted(side, edges, "right") for side in values]
        worst = int(np.abs(below[0] / sizes[0] - below[1] / sizes[1]).argmax())
        yield change(f"at most {edges[worst]:.10g}", [side[worst] for side in below])
