"""The canary's verdict on a log that grows, asked for again and again."""

import numpy as np
import pytest

from tests.gate.days import day, logit_of
from tfx_convoy.gate.models import canary
from tfx_convoy.gate.models.scores import Scores
from tfx_convoy.gate.models.skew import InputProfile
from tfx_convoy.gate.options import TOLERANCE

FEATURES = ["segment", "tenure", "refund", "spend"]
TRIALS = [20, pytest.param(200, marks=pytest.mark.soak)]


def features_of(rows):
    return {name: rows[name].to_numpy(str if name == "segment" else float) for name in FEATURES}


def trial(seed, change, sizes, ends=("promote", "rollback")):
    """The first verdict that would end the trial. Both models have errors of their own."""
    rows, chance = day(seed, sizes[-1]), np.random.default_rng([seed, 1])
    logit = logit_of(rows).to_numpy()
    old, new = (
        Scores.of(
            "binary", rows.churned, 1 / (1 + np.exp(-each - chance.normal(0, 0.3, len(rows))))
        )
        for each in (logit, change(logit, rows))
    )
    for size in sizes:
        seen = np.arange(len(rows)) < size
        found = canary.compare(
            old[seen], new[seen], features_of(rows[seen]), np.arange(size), TOLERANCE
        )
        if found.verdict in ends:
            break
    return found


@pytest.mark.parametrize("trials", TRIALS)
def test_equal_models_are_hardly_ever_rolled_back_however_often_it_is_asked(trials):
    sizes = range(200, 4801, 200)
    found = [trial(seed, lambda logit, _: logit, sizes, ["rollback"]) for seed in range(trials)]
    print(sum(each.verdict == "rollback" for each in found), "rolled back")
    assert sum(each.verdict == "rollback" for each in found) <= 0.05 * trials
    assert sum(each.verdict == "promote" for each in found) >= 0.7 * trials


FAULTS = {
    "segment=public": lambda logit, rows: np.where(rows.segment == "public", -logit, logit),
    "all rows": lambda logit, rows: logit - 1.5 * np.log(rows.spend / 40),
    "refund over 0": lambda logit, rows: logit + np.minimum(0.03 * 99 * rows.refund, 4),
    "": lambda logit, _: logit + 0.8,
}


@pytest.mark.parametrize("trials", TRIALS)
def test_planted_faults_are_caught_within_2000_rows_and_named(trials):
    caught = 0
    for seed in range(trials):
        place = [*FAULTS][seed % len(FAULTS)]
        found = trial(seed, FAULTS[place], range(200, 2001, 200))
        caught += found.verdict == "rollback" and place in "\n".join(found.lines())
    print(caught, "caught")
    assert caught >= 0.95 * trials


SKEWS = {
    "spend": lambda rows: rows.spend * 2,
    "refund": lambda rows: rows.refund * 100,
    "segment": lambda rows: rows.segment.replace("office", "firm"),
    "tenure": lambda rows: rows.tenure.mask(rows.index % 3 == 0),
}


@pytest.mark.parametrize("trials", TRIALS)
def test_skew_names_the_one_feature_that_has_it(trials):
    right = 0
    for seed in range(trials):
        profile, rows = InputProfile.of(features_of(day(seed, 900)), 900), day(seed + 500, 2000)
        assert not profile.skews(features_of(rows), 2000)
        name = [*SKEWS][seed % len(SKEWS)]
        right += [*profile.skews(features_of(rows.assign(**{name: SKEWS[name]})), 2000)] == [name]
    assert right >= 0.95 * trials
    assert b"office" not in profile.to_bytes()


def test_a_shift_in_the_scores_is_found_in_its_slice():
    rows = day(1, 2000)
    old = logit_of(rows).to_numpy()[:, None]
    noise = np.random.default_rng(0).normal(0, 0.2, old.shape)
    assert canary.shifts(old, old + noise, features_of(rows)) == []
    moved = old + noise + (rows.segment == "public").to_numpy()[:, None]
    (found,) = canary.shifts(old, moved, features_of(rows))
    assert found.startswith("In rows where segment=public, the mean output goes from")
