"""Compares a span with the accepted ones.

Each measure is held against the accepted span that is nearest in it, so a weekend is compared with
a weekend, and a winter with a winter. It may lie as far from that as its own history suggests.
"""

import itertools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence

from tfx_convoy.data.tables.cells import key_of
from tfx_convoy.data.tables.options import Spans
from tfx_convoy.data.tables.spans import is_dated, place_of
from tfx_convoy.errors import listed
from tfx_convoy.gate.movement import Leeway
from tfx_convoy.gate.spans.column_drift import ColumnDrift, shares_of
from tfx_convoy.gate.spans.series import EMPTY, MISSED_ROWS, Past, angle, unusual
from tfx_convoy.gate.spans.summary import ColumnSummary, Estimate, Summary

_ROWS = Leeway(math.log(3), math.log(1.6))
_LARGEST_COUNTER = 1000  # A larger span number may be a code, such as 202612.


def changes(
    name: str,
    new: Summary,
    history: Sequence[Past],
    spans: Spans,
    required: Collection[str] = (),
) -> list[str]:
    """Return a line for each thing that is out of the ordinary. `required` are the labels' keys."""
    if not new.rows:
        return ["it has no rows"]
    if not history:
        return []
    found = [*_header_changes(new, history), *_row_changes(new, history)]
    for key in new.columns:
        known = [past for past in history if key in past.summary.columns]
        if known and key not in map(key_of, spans.may_drift):
            column = ColumnDrift(key, name, new, known)
            lines = column.changes(spans.max_drift, is_required=key in required)
            found += [f"{column.new.name}: {line}" for line in itertools.islice(lines, 1)]
    return found


def movement(new: Summary, old: Summary) -> dict[str, float]:
    """Return each column's largest change in a share of the rows."""
    pairs = ((each, old.columns[key]) for key, each in new.columns.items() if key in old.columns)
    return {now.name: max(each.change() for each in shares_of(now, then)) for now, then in pairs}


def missing_before(name: str, arrived: Collection[str]) -> list[str]:
    """Say so if far more spans are missing before this one than ever were."""
    names = sorted((each for each in arrived if place_of(each) <= place_of(name)), key=place_of)
    gaps = [place_of(b) - place_of(a) for a, b in itertools.pairwise(names)]
    if len(gaps) < 2 or (not is_dated(name) and place_of(name) > _LARGEST_COUNTER):
        return []
    usual = statistics.median(gaps[:-1])
    if gaps[-1] <= max(4 * usual, 1.5 * max(gaps[:-1])):
        return []
    return [f"about {round(gaps[-1] / usual) - 1} spans are missing since {names[-2]}"]


def _header_changes(new: Summary, history: Sequence[Past]) -> Iterator[str]:
    known = {key for past in history for key in past.summary.header}
    if come := [name for key, name in new.header.items() if key not in known]:
        yield f"it has a new column: {listed(come)}"
    last = history[-1].summary.columns
    if gone := [column.name for key, column in last.items() if key not in new.header]:
        yield f"it lacks {listed(gone)}"


def _row_changes(new: Summary, history: Sequence[Past]) -> Iterator[str]:
    summaries, turns = [past.summary for past in history], [past.is_turn for past in history]

    def count(summary: Summary) -> Estimate:
        return Estimate(math.log(summary.rows), summary.rows**-0.5)

    def repeats(summary: Summary) -> Estimate:
        return angle(summary.repeats, summary.hashed)

    if (near := unusual(count(new), [*map(count, summaries)], turns, _ROWS)) is not None:
        before = summaries[near].rows
        if new.rows < before or len(history) > 2:  # A first span is often a part of a day.
            yield f"it has {new.rows:,} rows, and {history[near].name} has {before:,}"
    if (near := unusual(repeats(new), [*map(repeats, summaries)], turns, EMPTY)) is not None:
        now, then = (each.repeats / each.hashed for each in (new, summaries[near]))
        if now > then:
            yield f"{now:.0%} of its rows repeat others, and {then:.0%} in {history[near].name}"
    for past in history:
        if _undated(past.summary) == _undated(new) and new.rows - new.repeats >= MISSED_ROWS:
            yield f"it has the same rows as {past.name}"


def _undated(summary: Summary) -> tuple[int, list[ColumnSummary]]:
    columns = [column for column in summary.columns.values() if column.kind != "date"]
    return summary.rows, columns or [*summary.columns.values()]
