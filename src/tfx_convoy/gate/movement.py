"""Estimates how far a measure may move from one span to the next without a fault."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_PRIOR_WEIGHT = 4  # It counts spans, so that a first weekend is no surprise.


class Leeway(NamedTuple):
    """What is allowed where a measure has never moved."""

    first: float
    """It holds while there is no history to go by."""
    least: float
    """It holds after a long history. A smaller change does no harm, however certain it is."""
    steps: float = 4
    """A change may be this many times the usual step."""

    def given(self, steps: Sequence[float]) -> float:
        """Return what these movements allow, beyond what the sampling of rows explains."""
        prior = self.first**2 * _PRIOR_WEIGHT / (_PRIOR_WEIGHT + len(steps))
        usual = sum(step**2 for step in steps) / max(1, len(steps))
        return max(self.least, math.sqrt(prior + self.steps**2 * usual))
