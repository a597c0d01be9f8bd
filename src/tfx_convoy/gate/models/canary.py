"""Decides about a canary from its and stable's answers to the same logged requests.

The intervals hold at every size of the log at once, so it may be asked as often as one likes.
"""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field

from tfx_convoy.documents import Document
from tfx_convoy.gate.models.match import ALL, NEWEST, TRUSTED, Match
from tfx_convoy.gate.models.match import Field as MatchField
from tfx_convoy.gate.models.paired import Pairs
from tfx_convoy.gate.models.scores import FeatureArrays, Floats, Mask, Scores
from tfx_convoy.gate.models.slices import FEWEST_ROWS, slices_of
from tfx_convoy.gate.verdict import Finding, Verdict

Decision = Literal["promote", "rollback", "wait"]

FEWEST_TO_PROMOTE = 500  # With so many labelled rows, a slice of one in ten has had its say.
_LEAST_SHIFT = 0.1  # It is a share of the standard deviation of stable's outputs.
_SHIFTS_SHOWN = 4


class Judgement(Document):
    model_config = ConfigDict(ser_json_inf_nan="null")

    verdict: Decision = "wait"
    reason: str = ""
    stable: int | None = None
    canary: int | None = None
    rows: int = 0
    labelled_rows: int = 0
    loss: str = "loss"
    findings: list[Finding] = Field(default_factory=list)
    skew: dict[str, str] = Field(default_factory=dict)
    """It is listed by feature."""
    shifts: list[str] = Field(default_factory=list)
    failed_rows: dict[str, int] = Field(default_factory=dict)
    """The first count is stable's, and the second the canary's."""
    notes: list[str] = Field(default_factory=list)
    applied: bool = False

    def lines(self) -> list[str]:
        table = Verdict(loss=self.loss, findings=self.findings).lines()
        skews = [f"Skew in {name}: {words}." for name, words in self.skew.items()]
        details = [*table, *skews, *self.shifts, *self.notes]
        return [f"{self.verdict}: {self.reason}", *(f"  {line}" for line in details)]


def compare(
    old: Scores, new: Scores, features: FeatureArrays, entities: NDArray[np.int64], tolerance: float
) -> Judgement:
    """Go by the rows that have a label, and that both have answered."""
    rows = (old.weights > 0) & (new.weights > 0)
    judgement = Judgement(labelled_rows=int(rows.sum()), loss=new.loss_name)
    if rows.sum() < FEWEST_ROWS:
        judgement.reason = f"Only {rows.sum()} rows have a label yet."
        return judgement
    sets = {NEWEST: rows, TRUSTED: rows & False, ALL: rows}
    field = MatchField(sets, features, entities, np.zeros_like(entities))
    match = Match(field, old, new, tolerance, is_sequential=True)
    judgement.findings = [*match.findings("stable")]
    whole, *slices = judgement.findings
    if worse := [each for each in judgement.findings if each.is_worse]:
        place = min(worse, key=lambda each: (each.is_slice, each.old - each.new)).rows
        judgement.verdict, judgement.reason = "rollback", f"It is worse on {place}."
    elif calibration := match.miscalibration():
        judgement.verdict, judgement.reason = "rollback", calibration
    elif rows.sum() < FEWEST_TO_PROMOTE or whole.high > match.tolerated():
        judgement.reason = "The rows do not yet rule out that it is worse."
    elif doubtful := [each.rows for each in slices if each.new - each.old > match.tolerated()]:
        judgement.reason = f"It may be worse on {doubtful[0]}."
    else:
        judgement.verdict, judgement.reason = "promote", "It is no worse than stable."
    if judgement.verdict == "rollback":
        gaps = new.losses()[rows] - old.losses()[rows]
        judgement.reason += _culprit(gaps, {name: each[rows] for name, each in features.items()})
    return judgement


def _culprit(gaps: Floats, features: FeatureArrays) -> str:
    """Find the slice that best sets the loss apart, though it may be too small for proof."""
    found = [
        ((gaps[rows].mean() - gaps.mean()) * math.sqrt(rows.sum() / (~rows).mean()), title, rows)
        for title, rows in slices_of(features, fewest=5)
    ]
    if not found or (best := max(found, key=lambda each: each[0]))[0] < 3 * gaps.std():
        return ""
    _, title, rows = best
    size, share = rows.mean(), gaps[rows].sum() / gaps.sum()
    return f" The rows where {title} are {size:.0%} of all, and have {share:.0%} of the added loss."


def shifts(old: Floats, new: Floats, features: FeatureArrays) -> list[str]:
    """Return where the canary's mean output has moved from stable's, overall and in the slices."""
    rows: Mask = np.asarray(np.isfinite(old).all(1) & np.isfinite(new).all(1))
    if rows.sum() < FEWEST_ROWS:
        return []
    groups = [("all rows", rows), *((f"rows where {n}", rows & m) for n, m in slices_of(features))]
    found = [*_shifts(old, new, groups, _LEAST_SHIFT * old[rows].std(0).max())]
    found.sort(key=lambda each: (not each[1].startswith("In all"), -each[0]))
    return [words for _, words in found[:_SHIFTS_SHOWN]]


def _shifts(
    old: Floats, new: Floats, groups: list[tuple[str, Mask]], least: float
) -> Iterator[tuple[float, str]]:
    chance = 0.005 / (len(groups) * old.shape[1])
    for title, rows in (group for group in groups if group[1].sum() >= FEWEST_ROWS):
        column = int(np.abs((new - old)[rows].mean(0)).argmax())
        pairs = Pairs.independent(old[rows, column], new[rows, column], np.ones(rows.sum()))
        found = pairs.difference(is_sequential=True)
        if (size := max(found.bound(chance), -found.bound(1 - chance))) > least:
            which = f"output {column}" if old.shape[1] > 1 else "output"
            yield (
                size,
                f"In {title}, the mean {which} goes from {found.old:.3g} to {found.new:.3g}.",
            )
