"""Finds what is out of the ordinary in one column of a span."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfx_convoy.data.tables.spans import place_of
from tfx_convoy.gate.movement import Leeway
from tfx_convoy.gate.spans.series import EMPTY, MISSED_ROWS, Past, angle, ordinary_steps, unusual
from tfx_convoy.gate.spans.summary import RANKS, ColumnSummary, Estimate, Summary

# Shares are compared as angles, whose sampling error does not depend on the share.
_SHARE = Leeway(0.45, 0.15)
_SIGN = Leeway(1.0, 0.6)
_SIZE = Leeway(math.log(5), math.log(1.5))
_LEVEL = Leeway(3.5, 0.75)  # It is in standard deviations.
_LARGE_VALUE, _RENAMED_VALUE = 0.03, 0.06  # They are shares of the rows.


class ColumnDrift:
    def __init__(self, key: str, span: str, new: Summary, history: Sequence[Past]) -> None:
        self.new = new.columns[key]
        self._old = [past.summary.columns[key] for past in history]
        self._names = [past.name for past in history]
        self._turns = [past.is_turn for past in history]
        self._is_newest = place_of(span) > place_of(history[-1].name)

    def changes(self, max_drift: float | None, *, is_required: bool) -> Iterator[str]:
        """The most telling one comes first."""
        new, last = self.new, self._old[-1]
        if new.filled and last.filled and (new.kind == "text") != (last.kind == "text"):
            yield f"it is of kind {new.kind}, and of kind {last.kind} in {self._names[-1]}"
        if max_drift is not None:
            yield from self._beyond(max_drift)
            return
        yield from self._share("it is empty", lambda each: each.rows - each.filled, EMPTY)
        if new.kind == "date":
            yield from self._stall()
            return
        if is_required:
            yield from self._collapse()
        if _mostly([each.distinct <= 1 for each in self._old]):
            return  # It describes the span and not the row, as a month does.
        yield from self._size()
        if not _mostly(self._advances([*self._old, new])) or is_required:
            yield from self._renaming()
            yield from self._values()
            yield from self._filler()
            yield from self._share("it is negative", _negative, _SIGN)
            yield from self._level()

    @staticmethod
    def _advances(columns: Sequence[ColumnSummary]) -> list[bool]:
        """Tell for each span whether it begins where the last has ended, like a counter."""
        ranges = [each.quantiles for each in columns if each.quantiles]
        return [b[0] >= a[-1] and b[-1] > a[0] for a, b in itertools.pairwise(ranges)]

    def _stall(self) -> Iterator[str]:
        advances, now, then = self._advances(self._old), self.new.quantiles, self._old[-1].quantiles
        is_clock = len(advances) > 1 and all(advances) and self._is_newest
        if is_clock and now and then and now[-1] <= then[-1]:
            yield f"it has always moved on, and now ends no later than in {self._names[-1]}"

    def _collapse(self) -> Iterator[str]:
        rarest = min(1 - _commonest(each) / each.rows for each in self._old)
        if self.new.distinct == 1 and rarest * self.new.rows >= MISSED_ROWS:
            for value in self.new.counts:
                yield self._wording(f"it is {value!r}", _counter([value]))

    def _renaming(self) -> Iterator[str]:
        """Report a large category that has given way to another, if none has before."""
        large = {v for each in self._old for v in each.counts if each.share(v) >= _RENAMED_VALUE}
        if self.new.kind != "text" or any(
            large - each.counts.keys() for each in self._old if _is_ample(each)
        ):
            return
        known = {value for each in self._old for value in each.counts}
        come = {value: n for value, n in self.new.counts.items() if value not in known}
        for value in sorted(large - self.new.counts.keys()):
            share = min(each.share(value) for each in self._old)
            expected = share * self.new.rows
            is_missed = share >= _RENAMED_VALUE and expected >= MISSED_ROWS
            if is_missed and max(come.values(), default=0) > expected / 2:
                other = min(come, key=lambda each: abs(come[each] - expected))
                yield (
                    f"{value!r} was in {self._old[-1].share(value):.0%} of the rows and is gone, "
                    f"and {other!r} is new in {self.new.share(other):.0%}"
                )

    def _values(self) -> Iterator[str]:
        spans = [self.new, *self._old]
        large = sorted({v for each in spans for v in each.counts if each.share(v) >= _LARGE_VALUE})
        usual = {v for v in self._old[-1].counts if _mostly([v in c.counts for c in self._old])}
        groups = {f"it is {value!r}": {value} for value in large}
        groups |= {"it has a usual value": usual} if self.new.kind == "text" else {}
        counters = {what: _counter(values) for what, values in groups.items()}
        # A value that appears for the first time has no history, so the column's stands for it.
        all_steps = [
            ordinary_steps([angle(count(each), each.rows) for each in self._old], self._turns)
            for count in counters.values()
        ]
        steps = [*map(max, zip(*all_steps, strict=True))]
        for what, count in counters.items():
            yield from self._share(what, count, _SHARE, steps)

    def _filler(self) -> Iterator[str]:
        """Report a value that has displaced the others, in a column whose values all move."""
        new, *series = (angle(_commonest(each), each.rows) for each in (self.new, *self._old))
        near = unusual(new, series, self._turns, _SHARE)
        if near is not None and new.value > series[near].value:
            value = max(self.new.counts, key=self.new.share)
            yield self._wording(f"it is {value!r}", _counter([value]), near)

    def _share(
        self,
        what: str,
        count: Callable[[ColumnSummary], int],
        leeway: Leeway,
        steps: Sequence[float] | None = None,
    ) -> Iterator[str]:
        new, *series = (angle(count(each), each.rows) for each in (self.new, *self._old))
        if (near := unusual(new, series, self._turns, leeway, steps)) is not None:
            yield self._wording(what, count, near)

    def _wording(self, what: str, count: Callable[[ColumnSummary], int], near: int = -1) -> str:
        now, then = (count(each) / each.rows for each in (self.new, self._old[near]))
        return f"{what} in {now:.0%} of the rows, and in {then:.0%} in {self._names[near]}"

    def _size(self) -> Iterator[str]:
        """Leave out the zeros, which would hide a change of unit in a sparse column."""
        places = [place for place, each in enumerate(self._old) if each.sizes]
        turns = [self._turns[place] for place in places]
        for rank, new in enumerate(self.new.sizes):
            series = [self._old[place].sizes[rank] for place in places]
            if (near := unusual(new, series, turns, _SIZE)) is not None:
                now, then = math.exp(new.value), math.exp(series[near].value)
                yield (
                    f"a {'large' if rank else 'typical'} value is {now:.4g}, which is "
                    f"{now / then:.3g} times the {then:.4g} of {self._names[places[near]]}"
                )

    def _level(self) -> Iterator[str]:
        places = [place for place, each in enumerate(self._old) if each.quantiles]
        if not (places and self.new.quantiles):
            return
        inner = [each.quantiles[1:-1] for each in (self.new, *(self._old[p] for p in places))]
        if not (spread := statistics.median(map(statistics.pstdev, inner[1:]))):
            return
        new, *series = (Estimate(statistics.fmean(values) / spread, 0) for values in inner)
        new = new._replace(error=self.new.filled**-0.5)
        turns = [self._turns[place] for place in places]
        if (near := unusual(new, series, turns, _LEVEL)) is not None:
            now, then = new.value * spread, series[near].value * spread
            yield f"its mean is {now:.4g}, and {then:.4g} in {self._names[places[near]]}"

    def _beyond(self, limit: float) -> Iterator[str]:
        """Apply the user's own limit to the largest change in any share of the rows."""
        largest = [max(shares_of(self.new, old), key=_Shares.change) for old in self._old]
        near = min(range(len(largest)), key=lambda place: largest[place].change())
        what, now, then = largest[near]
        chance = 2.3 * math.sqrt(1 / self.new.rows + 1 / self._old[near].rows)
        if abs(now - then) > max(limit, chance):
            yield f"{what} in {now:.0%} of the rows, and in {then:.0%} in {self._names[near]}"


class _Shares(NamedTuple):
    what: str
    now: float
    then: float

    def change(self) -> float:
        return abs(self.now - self.then)


def shares_of(new: ColumnSummary, old: ColumnSummary) -> Iterator[_Shares]:
    pair = new, old
    yield _Shares("it is empty", *(1 - each.filled / each.rows for each in pair))
    if new.kind == "text":
        for value in sorted(new.counts | old.counts):
            yield _Shares(f"it is {value!r}", new.share(value), old.share(value))
        count = _counter(old.counts)
        yield _Shares("it has a usual value", *(count(each) / each.rows for each in pair))
    elif new.kind != "date":
        for edge in new.quantiles + old.quantiles:
            below = (np.searchsorted(each.quantiles, edge, "right") / len(RANKS) for each in pair)
            yield _Shares(f"it is at most {edge:.6g}", *map(float, below))


def _is_ample(column: ColumnSummary) -> bool:
    """Tell whether it has so many rows that a large category would be among them."""
    return column.rows * _RENAMED_VALUE >= MISSED_ROWS / 2


def _commonest(column: ColumnSummary) -> int:
    return max(column.counts.values(), default=0)


def _negative(column: ColumnSummary) -> int:
    return round(column.filled * sum(value < 0 for value in column.quantiles) / len(RANKS))


def _counter(values: Collection[str]) -> Callable[[ColumnSummary], int]:
    return lambda column: sum(column.counts.get(value, 0) for value in values)


def _mostly(facts: Sequence[bool]) -> bool:
    return bool(facts) and 2 * sum(facts) >= len(facts)
