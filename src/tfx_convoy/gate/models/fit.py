"""Asks whether the served model fits a new span as it fits the accepted ones.

Labels that are flipped, shuffled or lost leave each column as it was, and only a model notices.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from tfx_convoy.data.tables.spans import is_dated, place_of
from tfx_convoy.gate.history import Fit, SpanHistory, SpanRecord
from tfx_convoy.gate.manifest import Exposure, SpanManifest
from tfx_convoy.gate.models.scores import FeatureArrays, Floats, Loader, Mask, Scorer, Scores
from tfx_convoy.gate.models.slices import FEWEST_ROWS, slices_of
from tfx_convoy.gate.movement import Leeway

# A ranking's fall is a share of the usual correlation. A bias is in standard deviations.
# The second number is what a label's movement of one standard deviation adds at first.
_LEEWAYS = {
    "ranking": (Leeway(0.13, 0.04, steps=2.5), 0.25),
    "bias": (Leeway(0.15, 0.04), 1.5),
    "slice ranking": (Leeway(0.3, 0.12, steps=2.5), 0.5),
    "slice bias": (Leeway(0.6, 0.45), 0.3),
}
_UNKNOWN_MOVEMENT = 0.25
_WANDERING = {False: 0.08, True: 0.4}  # It is for one day, by whether the label is a number.
_UNDATED_DAYS = 7
_CHANCE = 0.002  # With this chance, a measure takes the mere sampling of rows for a surprise.
_LESS = 1.5  # It counts standard errors.
_WEAKEST = 0.15  # Below this correlation, a model ranks nothing.
_REMEMBERED = 28


class _Sample(NamedTuple):
    """One span's rows, each centered on the span's own mean, since that is a measure of its own."""

    scores: Scores
    features: FeatureArrays
    answers: Floats
    truth: Floats
    residuals: Floats

    @classmethod
    def of(cls, scores: Scores, features: FeatureArrays) -> "_Sample":
        kept = scores.weights > 0
        scores, features = scores[kept], {name: each[kept] for name, each in features.items()}
        answers, truth = (each - each.mean(0) for each in (scores.outputs, scores.truth))
        slope = (answers * truth).sum() / ((answers**2).sum() or 1)
        residuals = (truth - slope * answers) / _spread(scores)
        # By rank, or a few outliers would decide.
        answers = stats.rankdata(answers, axis=0) / len(answers)
        truth = stats.rankdata(truth, axis=0) / len(truth) if scores.is_regression else truth
        answers, truth = (each - each.mean(0) for each in (answers, truth))
        return cls(scores, features, answers, truth, residuals)


class _Surprise(NamedTuple):
    size: float
    """Beyond what the sampling of rows explains."""
    step: float
    """It counts in either direction, and with less doubt.

    Later spans learn from it what is ordinary.
    """
    words: str


def unjudged(
    manifest: SpanManifest, records: Mapping[str, SpanRecord], exposure: Exposure
) -> list[str]:
    """Return the spans that have not passed yet, and that the served model has not learned from."""
    passed = {span for span, record in records.items() if record.fit and record.is_accepted}
    return [
        span
        for span, reading in manifest.readings.items()
        if span not in passed and not exposure.has_learned(span, reading)
    ]


def check_fit(
    manifest: SpanManifest,
    history: SpanHistory,
    exposure: Exposure,
    load: Loader,
    score: Scorer,
    is_feature: Callable[[str], bool],
) -> None:
    """Raise if one of the `unjudged` spans is held."""
    records, held = history.records(), {}
    samples: dict[str, _Sample | None] = {}

    def sample(span: str, *, is_new: bool = False) -> _Sample | None:
        if span not in samples:
            unseen = exposure.unseen(span, manifest.readings[span]) or {"eval", "test"}
            shards = manifest.shards_of(span) if is_new else manifest.shards_of(span, unseen)
            scores = score(rows := load(shards)) if shards else None
            samples[span] = None
            if scores and np.count_nonzero(scores.weights) > 1:
                sliced = {name: each for name, each in rows.features.items() if is_feature(name)}
                samples[span] = _Sample.of(scores, sliced)
        return samples[span]

    for span in unjudged(manifest, records, exposure):
        waiting = unjudged(manifest, records, exposure)
        accepted = [each for each in manifest.readings if each not in waiting]
        if not (record := records.get(span)) or not (new := sample(span, is_new=True)):
            continue
        past = [r.fit for r in records.values() if r.fit and r.is_accepted][-_REMEMBERED:]
        # After a change that was accepted, the spans may go on like it or go back to before it.
        turns = [each for each in accepted if each in records and records[each].is_turn]
        start = accepted.index(turns[-1]) if turns else 0
        groups = [[*filter(None, map(sample, g))] for g in (accepted[start:], accepted[:start])]
        fits = [_fit(new, group, past, _days_apart(manifest)) for group in groups if group]
        record.fit = min(fits, key=lambda fit: len(fit.changes), default=Fit())
        record.held_with = None if record.is_accepted else manifest.arrived
        history.write(span, record)
        if not record.is_accepted:
            held[span] = record.findings
    if held:
        raise history.hold(held)


def _days_apart(manifest: SpanManifest) -> float:
    gaps = np.diff([place_of(span) for span in manifest.readings])
    return float(np.median(gaps)) if is_dated(manifest.newest) and len(gaps) else _UNDATED_DAYS


def _fit(new: _Sample, accepted: Sequence[_Sample], past: Sequence[Fit], days: float) -> Fit:
    if min(len(new.truth), sum(len(each.truth) for each in accepted)) < FEWEST_ROWS:
        return Fit()
    found = _Comparison(new, accepted).surprises()
    # A label that moves from span to span shows seasons before any surprise is on record.
    season = math.sqrt(
        np.mean([step**2 for step in _label_steps(accepted)] or _UNKNOWN_MOVEMENT**2)
    )
    fit = Fit()
    for measure, surprise in found.items():
        leeway, rate = _LEEWAYS[measure]
        steps = [each.steps[measure] for each in past if measure in each.steps]
        first = leeway.first + rate * season
        if measure == "bias":  # The longer the spans, the further a level wanders between them.
            first = max(first, _WANDERING[new.scores.is_regression] * math.sqrt(days))
        allowed = leeway._replace(first=first).given(steps)
        # So one great change that a person accepts does not make such changes ordinary.
        fit.steps[measure] = min(max(0.0, surprise.step), allowed / 2)
        fit.changes += [surprise.words] if surprise.size > allowed else []
    return fit


def _spread(scores: Scores) -> float:
    """Return the label's.

    For classes it is never below that of one in twenty, whose changes matter.
    """
    spread = float(scores.truth.std(0).max())
    return spread or 1.0 if scores.is_regression else max(spread, 0.2)


def _unit(spans: Sequence[Scores]) -> Floats:
    """Return for each column the unit of a change in its mean. A rare class's goes by the odds."""
    if spans[0].is_regression:
        return np.array([max(map(_spread, spans))])
    shares = np.concatenate([each.truth for each in spans]).mean(0).clip(0.01, 0.99)
    return np.asarray(2.5 * shares * (1 - shares))


def _label_steps(samples: Sequence[_Sample]) -> Iterator[float]:
    for a, b in itertools.pairwise(each.scores for each in samples):
        yield max(0.0, (_gaps(a.truth, b.truth, _LESS) / _unit([a, b])).max())


def _correlation(answers: Floats, truth: Floats) -> tuple[float, float]:
    """Return it with its standard error."""
    x, y = (each - each.mean(0) for each in (answers, truth))
    x, y = (each / (math.sqrt((each**2).sum(1).mean()) or 1) for each in (x, y))
    value = float((x * y).sum(1).mean())
    influence = (x * y).sum(1) - value / 2 * ((x**2).sum(1) + (y**2).sum(1))
    if not (x.any() and y.any()):
        return 0.0, math.inf
    return value, max(float(influence.std()), 1 - value**2) / math.sqrt(len(x))


class _Comparison:
    def __init__(self, new: _Sample, accepted: Sequence[_Sample]) -> None:
        samples = [new, *accepted]
        self._new, self._accepted = new, accepted
        self._is_new = np.repeat(
            [True, False], [len(new.truth), sum(len(s.truth) for s in accepted)]
        )
        self._answers = np.concatenate([each.answers for each in samples])
        self._truth = np.concatenate([each.truth for each in samples])
        self._residuals = np.concatenate([each.residuals for each in samples])
        self._labels = np.concatenate([each.scores.truth for each in samples])
        self._outputs = np.concatenate([each.scores.outputs for each in samples])
        shared = [name for name in new.features if all(name in s.features for s in accepted)]
        self._features = {n: np.concatenate([s.features[n] for s in samples]) for n in shared}
        old = ~self._is_new
        self._usual = max(_correlation(self._answers[old], self._truth[old])[0], _WEAKEST)

    def surprises(self) -> dict[str, _Surprise]:
        errors = stats.norm.isf(_CHANCE)
        found = {
            "ranking": self._ranking("in all rows", np.ones_like(self._is_new), errors),
            "bias": self._bias(errors),
        }
        slices = [
            (f"where {name}", rows)
            for name, rows in slices_of(self._features)
            if (rows & self._is_new).sum() >= FEWEST_ROWS and (rows & ~self._is_new).sum() >= 10
        ]
        if slices:
            errors, fall = stats.norm.isf(_CHANCE / len(slices)), max(0, found["ranking"].size)
            found["slice ranking"] = max(self._ranking(*each, errors, fall) for each in slices)
            found["slice bias"] = max(self._slice_bias(*each, errors) for each in slices)
        return found

    def _ranking(self, where: str, rows: Mask, errors: float, fall: float = 0) -> _Surprise:
        """A slice counts by how much further it has fallen than all rows, which have the `fall`."""
        (now, error), (then, other) = (
            _correlation(self._answers[side], self._truth[side])
            for side in (rows & self._is_new, rows & ~self._is_new)
        )
        return _Surprise(
            (then - now - errors * math.hypot(error, other)) / self._usual - fall,
            (abs(then - now) - (errors - _LESS) * math.hypot(error, other)) / self._usual - fall,
            f"{where}, the served model's outputs have a correlation of {now:.2f} with the labels, "
            f"and of {then:.2f} in the accepted spans",
        )

    def _bias(self, errors: float) -> _Surprise:
        """Held against the nearest span, since a day of the week may have a bias of its own."""
        spread = _unit([each.scores for each in self._accepted])
        new, *old = (
            each.scores.truth - each.scores.outputs for each in (self._new, *self._accepted)
        )
        sides = [each for each in old if len(each) >= len(new) / 2] + [np.concatenate(old)]
        gaps = min((_gaps(new, side, errors) / spread for side in sides), key=np.max)
        step = min((_gaps(new, side, errors - _LESS) / spread).max() for side in sides)
        return _Surprise(gaps.max(), step, self._wording("in all rows", self._is_new, gaps))

    def _slice_bias(self, where: str, rows: Mask, errors: float) -> _Surprise:
        new, old = (self._residuals[rows & side] for side in (self._is_new, ~self._is_new))
        gaps, step = _gaps(new, old, errors), _gaps(new, old, errors - _LESS).max()
        return _Surprise(gaps.max(), step, self._wording(where, rows & self._is_new, gaps))

    def _wording(self, where: str, rows: Mask, gaps: Floats) -> str:
        is_binary = len(gaps) == 2 and not self._new.scores.is_regression
        column = 1 if is_binary else int(gaps.argmax())
        truth, answer = self._labels[rows, column].mean(), self._outputs[rows, column].mean()
        what = "the mean label"
        if not (is_binary or self._new.scores.is_regression):
            what = f"the share of class {column}"
        return f"{where}, {what} is {truth:.3g}, and the served model expects {answer:.3g}"


def _gaps(new: Floats, old: Floats, errors: float) -> Floats:
    """Return for each column by how much more than chance the two means differ."""
    pooled = np.concatenate([new - new.mean(0), old - old.mean(0)]).var(0)
    variance = sum(np.maximum(each.var(0), pooled) / len(each) for each in (new, old))
    return np.asarray(np.abs(new.mean(0) - old.mean(0)) - errors * np.sqrt(variance))
