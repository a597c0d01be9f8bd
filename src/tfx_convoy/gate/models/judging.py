"""Decides whether a new model is no worse than the served one, on rows that neither has seen."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from tfx_convoy.errors import InputError
from tfx_convoy.gate.manifest import Exposure, Shard, SpanManifest
from tfx_convoy.gate.models.match import ALL, NEWEST, SURE, TRUSTED, Field, Match, finding
from tfx_convoy.gate.models.paired import Pairs
from tfx_convoy.gate.models.scores import Loader, Mask, Scorer, Scores, UnscoredError
from tfx_convoy.gate.models.slices import FEWEST_ROWS
from tfx_convoy.gate.verdict import Finding, Verdict


class Model(NamedTuple):
    score: Scorer
    exposure: Exposure
    version: int | None = None


def judge(
    manifest: SpanManifest,
    load: Loader,
    is_feature: Callable[[str], bool],
    candidate: Model,
    served: Model,
    anchor: Model | None,
    tolerance: float,
) -> Verdict:
    """The anchor is an older version that no later one has clearly beaten.

    Each night's model is held to it too, or losses too small to see in one night would add up.
    """
    sheet = _Sheet(manifest, load, is_feature, candidate)
    try:
        match = sheet.match(served, tolerance)
    except UnscoredError as error:
        raise InputError(
            "the served model cannot read this data, so the new one cannot be compared with it: "
            f"{error}\nIf the data is right, give Gate(tolerance=None) for one run."
        ) from None
    verdict = Verdict(
        loss=sheet.new.loss_name,
        findings=[*match.findings("served")],
        anchor=None if match.is_clear_gain() else served.version,
    )
    if refusal := _refusal(match, verdict.findings):
        verdict.refusals.append(refusal)
        if not sheet.is_fair_to(served):
            verdict.notes.append(
                "The served model may have trained on some of these rows, which favours it, and "
                "there are no others. To push all the same, give Gate(tolerance=None) for one run."
            )
    elif anchor and sheet.is_fair_to(anchor):
        with contextlib.suppress(UnscoredError):  # The data has changed since its time.
            against, name = sheet.match(anchor, tolerance), f"version {anchor.version}"
            whole = next(each for each in against.findings(name) if each.rows == ALL)
            verdict.findings.append(whole)
            # A step back towards the anchor is welcome, even if it does not get all the way.
            if whole.is_worse and not match.is_gain():
                verdict.refusals.append(f"Small losses have added up: it is worse than {name}.")
            if not against.is_clear_gain():
                verdict.anchor = anchor.version
    return verdict


def judge_alone(manifest: SpanManifest, load: Loader, score: Scorer) -> Verdict:
    """A first model must do better than to give every row the same answer."""
    scores = score(load(manifest.judged))
    scores = scores[scores.weights > 0].levelled()  # The constant knows these rows' level too.
    pairs = Pairs.independent(scores.constant().losses(), scores.losses(), scores.weights)
    whole = finding("a constant", NEWEST, found := pairs.difference())
    whole.is_worse = found.bound(SURE) >= 0
    refusal = "It does no better than a model that gives every row the same answer."
    refusals = [refusal] if whole.is_worse else []
    return Verdict(loss=scores.loss_name, findings=[whole], refusals=refusals)


def _refusal(match: Match, findings: Sequence[Finding]) -> str | None:
    if worse := [each for each in findings if each.is_worse]:
        whole = [each.rows for each in worse if not each.is_slice]
        where = whole[-1] if whole else max(worse, key=lambda each: each.low).rows
        article = "" if where.startswith(ALL) else "the "
        return f"It is worse than the served model on {article}{where}."
    if match.is_in_doubt():
        return "These rows are too few to show that it is no worse than the served model."
    return match.miscalibration()


class _Sheet:
    """The rows that the new model has never trained on, with its scores."""

    def __init__(
        self,
        manifest: SpanManifest,
        load: Loader,
        is_feature: Callable[[str], bool],
        candidate: Model,
    ) -> None:
        older = [
            shard
            for shard in manifest.shards
            if shard not in manifest.judged
            and manifest.is_current(shard.span)
            and manifest.is_unseen(shard, candidate.exposure)
        ]
        self._manifest, self._shards = manifest, [*manifest.judged, *older]
        self._rows = load(self._shards)
        self._features = {n: each for n, each in self._rows.features.items() if is_feature(n)}
        self.new: Scores = candidate.score(self._rows)

    def _rows_of(self, shards: Collection[Shard]) -> Mask:
        return np.array([shard in shards for shard in self._shards])[self._rows.origins]

    def is_fair_to(self, other: Model) -> bool:
        return any(self._manifest.is_unseen(each, other.exposure) for each in self._manifest.judged)

    def match(self, other: Model, tolerance: float) -> Match:
        manifest, old, new = self._manifest, other.score(self._rows), self.new
        if old.truth.shape != new.truth.shape:
            raise UnscoredError("it has another number of outputs")
        unseen = [shard for shard in self._shards if manifest.is_unseen(shard, other.exposure)]
        newest = [shard for shard in unseen if shard in manifest.judged] or manifest.judged
        # A span is trusted once a served model has learned from it. A newer one may be the fault.
        learned = {span for span, reading in other.exposure.readings.items() if reading.trained}
        trusted = [each for each in unseen if each.span in learned and each not in newest]
        is_scored = (old.weights > 0) & (new.weights > 0)
        by_name = {NEWEST: newest, TRUSTED: trusted, ALL: [*newest, *unseen]}
        sets = {name: self._rows_of(shards) & is_scored for name, shards in by_name.items()}
        if (sets[ALL] & ~sets[NEWEST]).sum() < FEWEST_ROWS:
            sets[ALL] = sets[NEWEST]
        if not sets[NEWEST].any():
            raise UnscoredError("none of its outputs is a number")
        keys = self._rows.features.get(manifest.split_key or "", np.arange(len(new)))
        spans = np.unique([shard.span for shard in self._shards], return_inverse=True)[1]
        entities = np.unique(keys, return_inverse=True)[1]
        field = Field(sets, self._features, entities, spans[self._rows.origins])
        return Match(field, old, new, tolerance)
