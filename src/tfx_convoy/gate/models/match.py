"""Finds where a new model is worse on one set of rows, and whether that is beyond chance."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.gate.models.paired import Difference, Pairs
from tfx_convoy.gate.models.scores import FeatureArrays, Mask, Scores
from tfx_convoy.gate.models.slices import FEWEST_ROWS, slices_of
from tfx_convoy.gate.verdict import Finding

NEWEST, TRUSTED, ALL = "newest rows", "trusted rows", "all rows"
_CHANCE = 0.002  # With this chance, one comparison takes an equal model for a worse one.
_SLICE_TOLERANCE = 0.15  # It adds to the whole's, since any new model trades one slice for another.
_DOUBT = 0.25  # The rows must be able to rule out a loss of this much beyond the tolerance.
SURE = 0.8
# It is a share of a constant guess's loss, so that two nearly perfect models are equal.
_LEAST_LOSS = 0.05


class Field(NamedTuple):
    """The rows of a match. Each array has an entry for each row."""

    sets: Mapping[str, Mask]
    features: FeatureArrays
    entities: NDArray[np.int64]
    spans: NDArray[np.int64]


def finding(against: str, rows: str, found: Difference) -> Finding:
    return Finding(
        against=against,
        rows=rows,
        count=found.rows,
        old=found.old,
        new=found.new,
        low=found.bound(0.025),
        high=found.bound(0.975),
    )


class Match:
    def __init__(
        self,
        field: Field,
        old: Scores,
        new: Scores,
        tolerance: float,
        *,
        is_sequential: bool = False,
    ) -> None:
        self._is_sequential = is_sequential
        self._field, self._old, self._new, self._tolerance = field, old, new, tolerance
        newest, every = field.sets[NEWEST], field.sets[ALL]
        losses = [old.losses(), new.losses()]
        if new.is_regression:  # Each model's Transform may scale the label in its own way.
            spreads = [each.truth[every].var() or 1 for each in (old, new)]
            losses[0] *= spreads[1] / spreads[0]
        self._pairs = Pairs(losses[0], losses[1], new.weights, field.entities, field.spans)
        self._least = _LEAST_LOSS * new[every].constant().loss()
        self._luck = self._movement(every & ~newest) + self._ageing(newest, every & ~newest)

    def _movement(self, rows: Mask) -> float:
        """Return how much loss the label's movement from span to span accounts for."""
        spans = [
            self._new[rows & (self._field.spans == n)] for n in np.unique(self._field.spans[rows])
        ]
        if len(spans) < 2:
            return 0.0
        whole = self._new[rows].constant().loss()
        apart = np.average([s.constant().loss() for s in spans], weights=[len(s) for s in spans])
        by_chance = 2 * whole * len(spans) / rows.sum()
        return max(0.0, float(whole - apart - by_chance))

    def _ageing(self, newest: Mask, older: Mask) -> float:
        """Return how much worse the old model does on later rows, beyond chance."""
        if older.sum() < FEWEST_ROWS:
            return 0.0
        later, earlier = self._pairs.old[newest], self._pairs.old[older]
        error = math.sqrt(later.var() / len(later) + earlier.var() / len(earlier))
        return max(0.0, float(later.mean() - earlier.mean() - 2 * error))

    def _on(self, rows: Mask) -> Difference:
        return self._pairs.where(rows).difference(is_sequential=self._is_sequential)

    def findings(self, against: str) -> Iterator[Finding]:
        """Yield them for each set of rows, and then for the slices in which the new model has lost.

        Where the world moves, which model suits one span better is partly luck. So only the
        comparison over all spans is held to the bare tolerance.
        """
        sets = self._field.sets
        whole = self._on(sets[ALL])
        for name, rows in sets.items():
            if name == ALL or (rows.sum() >= FEWEST_ROWS and (rows != sets[ALL]).any()):
                each = finding(against, name, found := self._on(rows))
                allowed = self._allowed(name, max(found.old, self._least))
                each.is_worse = found.new - found.old > allowed and found.bound(_CHANCE) > 0
                yield each
        tried = [
            (f"{name} where {title}", rows & sets[name])
            for title, rows in slices_of(self._field.features)
            for name in (ALL, TRUSTED)
            if (rows & sets[name]).sum() >= FEWEST_ROWS
        ]
        for title, rows in tried:
            if (found := self._on(rows)).bound(0.025) > 0:
                each, scale = finding(against, title, found), max(found.old, whole.old, self._least)
                allowed = (self._tolerance + _SLICE_TOLERANCE) * scale + 2 * self._luck
                is_large, each.is_slice = found.new - found.old > allowed, True
                each.is_worse = is_large and found.bound(_CHANCE / len(tried)) > 0
                yield each

    def _allowed(self, name: str, loss: float) -> float:
        if name == ALL:
            return self._tolerance * loss
        if name == NEWEST:
            return 3 * self._tolerance * loss + self._luck
        # A model that follows a trend gives up some of the past for the present.
        newest = self._on(self._field.sets[NEWEST])
        luck = self._luck if newest.new < newest.old else min(self._luck, loss / 2)
        return self._tolerance * loss + luck

    def miscalibration(self) -> str | None:
        """Say so if the new model's mean output is further from the labels' in each set of rows.

        A small shift costs little loss, and yet every total that is made from the scores is off.
        """
        sets = [rows for rows in self._field.sets.values() if rows.any()]
        for column in reversed(range(self._new.truth.shape[1])):
            if all(self._is_further_off(rows, column) for rows in sets):
                old, new = self._old[sets[-1]], self._new[sets[-1]]
                truth, before, now = (
                    new.mean(e[:, column]) for e in (new.truth, old.outputs, new.outputs)
                )
                return (
                    f"It is less well calibrated: its mean output is {now:.3g}, the served "
                    f"model's is {before:.3g}, and the labels' is {truth:.3g}."
                )
        return None

    def _is_further_off(self, rows: Mask, column: int) -> bool:
        before, now = (
            self._pairs._replace(old=each.truth[:, column], new=each.outputs[:, column])
            .where(rows)
            .difference(is_sequential=self._is_sequential)
            for each in (self._old, self._new)
        )
        added = abs(now.new - now.old) - abs(before.new - before.old)
        is_certain = now.bound(0.025) > 0 or now.bound(0.975) < 0
        spread = self._new.truth[self._field.sets[ALL], column].std()
        return is_certain and bool(added > math.sqrt(self._tolerance / 3) * spread)

    def tolerated(self) -> float:
        """Return the loss on all rows that counts as none."""
        return self._tolerance * max(self._on(self._field.sets[ALL]).old, self._least)

    def is_in_doubt(self) -> bool:
        """Tell whether the rows leave room for a large loss, so that a pass would be luck."""
        found = self._on(self._field.sets[ALL])
        allowed = (self._tolerance + _DOUBT) * max(found.old, self._least) + self._luck
        return found.bound(SURE) > allowed

    def is_clear_gain(self) -> bool:
        sets = (self._field.sets[name] for name in (ALL, NEWEST))
        return self.is_gain() and any(self._on(rows).bound(0.99) < 0 for rows in sets)

    def is_gain(self) -> bool:
        found = self._on(self._field.sets[ALL])
        return found.new < found.old
