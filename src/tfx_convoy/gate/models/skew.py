"""Finds training-serving skew, feature by feature."""

import hashlib
import math
import re
from collections.abc import Iterator

import numpy as np
from pydantic import Field

from tfx_convoy.documents import Document, Record
from tfx_convoy.gate.models.scores import FeatureArray, FeatureArrays
from tfx_convoy.gate.models.slices import gaps_in

PROFILE = "assets.extra/tfx_convoy_profile.json"
_LEAST_CHANGE = 0.15  # It is a change in a share of the rows.
_CHANCE = 2.5  # About 1 in 100,000 equal features pass so many standard units.
_FEWEST_ROWS = 20  # So many stand behind any figure, so that none tells of a single row.
_RANKS = np.linspace(0.05, 0.95, 19)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class FeatureProfile(Record):
    empty: float
    shares: dict[str, float] = Field(default_factory=dict)
    """They are the common texts', by digest, since the profile is pushed with the model."""
    edges: list[float] = Field(default_factory=list)
    """They are quantiles of the numbers other than 0, rounded."""
    below: list[float] = Field(default_factory=list)
    """Each is the share of those numbers that are at most as large as an edge."""
    zeros: float = 0
    others: int = 0
    """It tells how many numbers the edges stand for."""


class InputProfile(Document):
    rows: int
    features: dict[str, FeatureProfile]

    @classmethod
    def of(cls, features: FeatureArrays, rows: int) -> "InputProfile":
        return cls(rows=rows, features={name: _profile(each) for name, each in features.items()})

    def skews(self, features: FeatureArrays, rows: int) -> dict[str, str]:
        """Describe each feature's largest change in words."""
        found: dict[str, str] = {}
        for name, then in self.features.items():
            changes = _changes(then, self.rows, features.get(name, np.full(rows, np.nan)))
            excess, words = max(changes)
            found |= {name: words} if excess > 0 else {}
        return found


def _digest(text: str) -> str:
    return hashlib.sha256(text.casefold().encode()).hexdigest()[:12]


def _others(values: FeatureArray) -> FeatureArray:
    return np.sort(values[np.isfinite(values) & (values != 0)])


def _counts(values: FeatureArray) -> dict[str, tuple[str, int]]:
    texts, counts = np.unique(np.char.lower(values[values != ""]), return_counts=True)
    return {_digest(text): (str(text), int(n)) for text, n in zip(texts, counts, strict=True)}


def _profile(values: FeatureArray) -> FeatureProfile:
    profile = FeatureProfile(empty=gaps_in(values).mean())
    if values.dtype.kind != "f":
        if not _DATE.match(max(values, key=len)):  # A request's date is always a later one.
            least = max(_FEWEST_ROWS, len(values) / 200)
            profile.shares = {
                k: n / len(values) for k, (_, n) in _counts(values).items() if n >= least
            }
        return profile
    profile.zeros, others = float((values == 0).mean()), _others(values)
    if len(others) >= _FEWEST_ROWS:
        profile.edges = sorted({float(f"{edge:.3g}") for edge in np.quantile(others, _RANKS)})
        profile.below = (np.searchsorted(others, profile.edges, "right") / len(others)).tolist()
        profile.others = len(others)
    return profile


def _changes(then: FeatureProfile, rows: int, values: FeatureArray) -> Iterator[tuple[float, str]]:
    """Yield each with how far it is past its limit."""

    def change(what: str, now: float, before: float, *counts: int) -> tuple[float, str]:
        chance = _CHANCE * math.sqrt(sum(1 / count for count in counts or (rows, len(values))))
        words = f"{what} in {now:.0%} of the requests, and in {before:.0%} in training"
        return abs(now - before) - max(_LEAST_CHANGE, chance), words

    yield change("it is empty", gaps_in(values).mean(), then.empty)
    if gaps_in(values).all():
        return
    if values.dtype.kind != "f":
        counts = _counts(values) if then.shares else {}
        for key, (text, count) in counts.items():
            yield change(f"it is {text!r}", count / len(values), then.shares.get(key, 0))
        usual = sum(count for key, (_, count) in counts.items() if key in then.shares)
        yield change("it has a usual value", usual / len(values), sum(then.shares.values()))
        return
    yield change("it is 0", (values == 0).mean(), then.zeros)
    if len(others := _others(values)):
        for edge, before in zip(then.edges, then.below, strict=True):
            now = np.searchsorted(others, edge, "right") / len(others)
            yield change(
                f"unless 0, it is at most {edge:g}", float(now), before, then.others, len(others)
            )
