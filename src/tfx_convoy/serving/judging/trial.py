"""Scores logged requests with stable and with the canary, and moves the label if asked to."""

import contextlib
from collections.abc import Callable

import numpy as np

from tfx_convoy.config.options import Problem
from tfx_convoy.errors import InputError
from tfx_convoy.gate.models import canary
from tfx_convoy.gate.models.canary import Judgement
from tfx_convoy.gate.models.scores import FeatureArrays, Floats, Scores
from tfx_convoy.gate.models.skew import PROFILE, InputProfile
from tfx_convoy.gate.options import Target
from tfx_convoy.serving import promotion
from tfx_convoy.serving.judging.logged import Logged, late_labels, read_requests, truth_of
from tfx_convoy.serving.judging.order import JudgeOptions
from tfx_convoy.serving.judging.scorer import (
    LoadedModel,
    features_of,
    loaded_model,
    skipping_failures,
)
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store


def contenders(registry: Registry) -> tuple[int, int] | None:
    """Stable and the canary. In a folder with no labels, those are the two highest versions."""
    labels, versions = registry.config.labels(), registry.versions()
    if not labels:
        return (versions[-2], versions[-1]) if len(versions) > 1 else None
    stable = labels.get("stable", 0)
    return (stable, labels["canary"]) if stable and labels.get("canary", stable) != stable else None


def judge_canary(options: JudgeOptions, say: Callable[[str], None]) -> Judgement:
    registry = Registry(options.serving_dir)
    registry.check_has_versions()
    if not (versions := contenders(registry)):
        stable = registry.labels().get("stable")
        return Judgement(stable=stable, reason="There is no canary other than stable.")
    with contextlib.ExitStack() as stack:
        models = [stack.enter_context(loaded_model(registry.store.url(str(n)))) for n in versions]
        judgement = _Trial(options, registry, versions, models).judgement()
    if options.apply and judgement.verdict != "wait":
        winner = versions[judgement.verdict == "promote"]
        promotion.end_trial(
            options.serving_dir, versions, winner, options.server, say, judgement.reason
        )
        judgement.applied = True
    return judgement


class _Trial:
    def __init__(
        self,
        options: JudgeOptions,
        registry: Registry,
        versions: tuple[int, int],
        models: list[LoadedModel],
    ) -> None:
        self._options = options
        self._registry = registry
        self._versions = versions
        self._models = models
        own_labels = None if options.labels else options.label_key
        columns = [*filter(None, (options.key, own_labels))]
        self._logged: Logged = read_requests(options.requests, options.csv_format, columns, models)
        self._label_key, self._labels = own_labels, self._logged.cells.get(own_labels or "")
        if options.labels and options.key:
            self._label_key, late = late_labels(
                options.labels, options.csv_format, options.key, options.label_key
            )
            self._labels = [late.get(key or "") for key in self._logged.cells[options.key]]

    def judgement(self) -> Judgement:
        records, options = self._logged.records, self._options
        (old, old_causes), (new, new_causes) = (
            skipping_failures(m.outputs, records) for m in self._models
        )
        known = [model.record.features for model in self._models if model.record]
        features = {
            name: values
            for name, values in features_of(records).items()
            if (
                any(name in each for each in known)
                if known
                else name not in (self._label_key, options.key)
            )
        }
        old_fails, new_fails = (~np.isfinite(each).all(1) for each in (old, new))
        if old_fails.all():
            raise InputError(
                f"stable answers none of the rows: {old_causes.get(0, 'it gives NaN')}"
            )
        judgement = Judgement(reason="No row has a label, so neither can be shown to be better.")
        if (lost := new_fails & ~old_fails).any():
            cause = new_causes.get(int(lost.argmax()), "its output is NaN or infinite")
            reason = f"It fails on {lost.sum():,} rows that stable answers: {cause}"
            judgement = Judgement(verdict="rollback", reason=reason)
        elif old.shape != new.shape:
            reason = f"It has {new.shape[1]} outputs for a row, and stable has {old.shape[1]}."
            judgement = Judgement(verdict="rollback", reason=reason)
        elif self._labels is not None:
            judgement = self._compared(old, new, features)
        if old.shape == new.shape:
            judgement.shifts = canary.shifts(old, new, features)
        judgement.stable, judgement.canary = self._versions
        unread = self._logged.unread
        judgement.rows = len(records) + len(unread)
        judgement.failed_rows = {
            "stable": len(unread) + int(old_fails.sum()),
            "canary": len(unread) + int(new_fails.sum()),
        }
        if count := judgement.failed_rows["stable"]:
            cause = next(iter([*unread, *old_causes.values()]), "its output is NaN or infinite")
            judgement.notes.append(f"Stable fails on {count:,} rows: {cause}")
        if profile := self._profile():
            judgement.skew = profile.skews(features, len(records))
        else:
            judgement.notes.append("Neither version has a profile of its rows, so skew is unknown.")
        return judgement

    def _profile(self) -> InputProfile | None:
        folders = (Store(self._registry.store.url(str(n))) for n in reversed(self._versions))
        return next(
            filter(None, (each.read_document(PROFILE, InputProfile) for each in folders)), None
        )

    def _target(self, version: int) -> Target | None:
        push = self._registry.history.pushes.get(version)
        return push.lineage.target if push else None

    def _compared(self, old: Floats, new: Floats, features: FeatureArrays) -> Judgement:
        column, truths = str(self._label_key), []
        for version, model in zip(self._versions, self._models, strict=True):
            usual = column if model.transforms_into(column) else "label"
            output = target.label_key if (target := self._target(version)) else usual
            truths.append(truth_of(model, self._logged.records, column, self._labels or [], output))
        target = self._target(self._versions[1]) or self._target(self._versions[0])
        task = self._options.task or (target.task if target else _likely_task(truths[0], old))
        scores = (Scores.of(task, *pair) for pair in zip(truths, (old, new), strict=True))
        keys = self._logged.cells.get(self._options.key or "") or [None] * len(old)
        names = [key or f"row {place}" for place, key in enumerate(keys)]
        entities = np.unique(names, return_inverse=True)[1]
        return canary.compare(
            next(scores), next(scores), features, entities, self._options.tolerance
        )


def _likely_task(truth: Floats, outputs: Floats) -> Problem:
    known, answers = truth[np.isfinite(truth)], outputs[np.isfinite(outputs)]
    are_chances = ((answers >= 0) & (answers <= 1)).all()
    if outputs.shape[1] == 1:
        return "binary" if are_chances and np.isin(known, (0, 1)).all() else "regression"
    if are_chances and np.nanmax(np.abs(outputs.sum(1) - 1)) < 0.01:
        return "multiclass"
    raise InputError("the outputs are no chances that add up to 1, so the task is unclear; give it")
