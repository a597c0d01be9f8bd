"""Estimates the difference between two models' losses on the same rows, with an interval.

Both meet the same easy and hard rows, so most of each one's noise cancels.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from tfx_convoy.gate.models.scores import Floats, Mask

_TIGHTEST_AT = 500  # It counts rows.


class Difference(NamedTuple):
    rows: int
    old: float
    new: float
    error: float
    """It is the standard error of `new - old`."""
    freedom: int
    """These are its degrees of freedom."""
    is_sequential: bool = False
    """Its bounds then hold however often they are asked for while the rows grow."""

    def bound(self, chance: float) -> float:
        """The true difference lies below this with that chance."""
        if self.freedom < 1:
            return math.copysign(math.inf, chance - 0.5)
        errors = float(stats.t.ppf(chance, self.freedom))
        if self.is_sequential:
            tail = min(chance, 1 - chance)
            errors *= _anytime(self.freedom + 1, 2 * tail) / stats.norm.isf(tail)
        return self.new - self.old + self.error * errors


def _anytime(rows: int, chance: float) -> float:
    """Return the half-width of Robbins' normal-mixture confidence sequence, in standard errors."""
    logarithm = -2 * math.log(chance)
    mixed = rows * (logarithm + math.log(logarithm + 1)) / _TIGHTEST_AT
    return math.sqrt((1 + 1 / mixed) * (math.log(mixed + 1) + logarithm))


class Pairs(NamedTuple):
    old: Floats
    new: Floats
    weights: Floats
    entities: NDArray[np.int64]
    """The rows of one entity, such as a customer, count as one piece of evidence."""
    spans: NDArray[np.int64]

    @classmethod
    def independent(cls, old: Floats, new: Floats, weights: Floats) -> Self:
        return cls(old, new, weights, np.arange(len(old)), np.zeros(len(old), np.int64))

    def where(self, rows: Mask) -> Self:
        return type(self)(*(each[rows] for each in self))  # type: ignore[arg-type]

    def difference(self, *, is_sequential: bool = False) -> Difference:
        """Where spans disagree by more than chance, each counts more alike, and the error grows."""
        gaps, spans = self.new - self.old, np.unique(self.spans, return_inverse=True)[1]
        totals = np.bincount(spans, self.weights)
        within = self.weights / totals[spans]
        means = np.bincount(spans, within * gaps)
        noise = np.average((gaps - means[spans]) ** 2, weights=self.weights) or 1e-30
        variances = noise * np.bincount(spans, within**2)
        between = _between(means, variances)
        by_span = 1 / (variances + between) if between else totals
        by_span /= by_span.sum()
        shares = within * by_span[spans]
        old, new = float(shares @ self.old), float(shares @ self.new)
        entities = np.unique(self.entities, return_inverse=True)[1]
        sums = np.bincount(entities, shares * (gaps - (new - old)))
        variance = sums @ sums * len(sums) / max(1, len(sums) - 1) + between * by_span @ by_span
        return Difference(len(shares), old, new, math.sqrt(variance), len(sums) - 1, is_sequential)


def _between(means: NDArray[np.number], variances: NDArray[np.floating]) -> float:
    """DerSimonian and Laird's estimate of how much the spans' true means vary."""
    if len(means) < 2:
        return 0.0
    weights = 1 / variances
    excess = weights @ (means - np.average(means, weights=weights)) ** 2 - (len(means) - 1)
    return max(0.0, float(excess / (weights.sum() - weights @ weights / weights.sum())))
