"""Holds one measure of a new span against the same measure of the accepted spans."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfx_convoy.gate.movement import Leeway
from tfx_convoy.gate.spans.summary import Estimate, Summary

_ERRORS = 3  # It counts standard errors.
EMPTY = Leeway(0.4, 0.2)
MISSED_ROWS = 15  # So many rows of a kind do not stay away by chance.


class Past(NamedTuple):
    name: str
    summary: Summary
    is_turn: bool = False
    """It was accepted although it differed, so the step to it is no ordinary one."""


def angle(count: float, rows: int) -> Estimate:
    return Estimate(math.asin(math.sqrt(count / rows)), 0.5 / math.sqrt(rows))


def ordinary_steps(series: Sequence[Estimate], turns: Sequence[bool]) -> list[float]:
    pairs = itertools.pairwise(zip(series, turns, strict=True))
    return [abs(b.value - a.value) for (a, was), (b, is_turn) in pairs if not (was or is_turn)]


def unusual(
    new: Estimate,
    series: Sequence[Estimate],
    turns: Sequence[bool],
    leeway: Leeway,
    steps: Sequence[float] | None = None,
) -> int | None:
    """Return the place of the nearest in the series, if the new one is too far even from that."""
    gaps = [abs(new.value - e.value) - _ERRORS * math.hypot(new.error, e.error) for e in series]
    allowed = leeway.given(ordinary_steps(series, turns) if steps is None else steps)
    return int(np.argmin(gaps)) if gaps and min(gaps) > allowed else None
