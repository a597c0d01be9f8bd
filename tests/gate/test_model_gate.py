"""The paired comparison, against SciPy and scikit-learn, and the verdicts that rest on it."""

import itertools

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from tests.gate.days import Root, day, model, name_of
from tfx_convoy.errors import InputError
from tfx_convoy.gate.manifest import Exposure
from tfx_convoy.gate.models.judging import Model, judge, judge_alone
from tfx_convoy.gate.models.paired import Pairs
from tfx_convoy.gate.models.scores import Scores, UnscoredError
from tfx_convoy.gate.options import Gate
from tfx_convoy.gate.verdict import Verdict

CHANCE = np.random.default_rng(0)


def test_the_losses_are_scikit_learns():
    chances, weights = CHANCE.dirichlet(np.ones(3), 50), CHANCE.random(50)
    classes, numbers = CHANCE.integers(0, 3, 50), CHANCE.normal(size=50)
    for task, labels, outputs, loss in (
        ("multiclass", classes, chances, metrics.log_loss),
        ("binary", classes % 2, chances[:, 0], metrics.log_loss),
        ("regression", numbers, chances[:, 0], metrics.mean_squared_error),
    ):
        expected = loss(labels, outputs, sample_weight=weights)
        assert Scores.of(task, labels, outputs, weights).loss() == pytest.approx(expected)


def test_the_interval_is_that_of_a_paired_t_test_and_copies_of_a_row_do_not_narrow_it():
    old, new = CHANCE.exponential(size=(2, 40))
    expected = stats.ttest_rel(new, old).confidence_interval()
    pairs = Pairs.independent(old, new, np.ones(40))
    for each in (pairs, Pairs(*(np.tile(column, 5) for column in pairs))):
        found = each.difference()
        assert (found.bound(0.025), found.bound(0.975)) == pytest.approx(tuple(expected))


def test_the_interval_holds_where_whole_spans_are_lucky():
    chance, spans, misses = np.random.default_rng(1), np.repeat(np.arange(7), 200), 0
    for _ in range(200):
        gaps = chance.normal(0, 0.3, 7)[spans] + chance.normal(size=1400)
        found = Pairs(0 * gaps, gaps, np.ones(1400), np.arange(1400), spans).difference()
        misses += not found.bound(0.025) < 0 < found.bound(0.975)
    assert misses < 30  # rows that are taken for independent miss about 130 times


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    root = Root(tmp_path_factory.mktemp("night"), 6)
    before = root.read().exposure
    root.deliver(7)
    manifest = root.read()

    def verdict(new, old=model(), anchor=None, exposure=before):  # noqa: B008
        candidate, served = Model(new, manifest.exposure), Model(old, exposure, 2)
        anchor = anchor and Model(anchor, before, 1)
        rest = candidate, served, anchor, Gate().tolerance
        return judge(manifest, root.load, lambda name: name != "churned", *rest)

    return verdict


def noisy(size, seed):
    def change(logit, _):
        return logit + size * np.random.default_rng(seed).uniform(-1.2, 1.2, len(logit))

    return model(change)


def test_chance_hardly_ever_refuses_an_equal_model(night):
    verdicts = [night(noisy(0.5, seed), noisy(0.5, seed + 100)) for seed in range(100)]
    assert sum(bool(each.refusals) for each in verdicts) <= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda logit, _: logit * 0.3 - 0.9, "It is worse than the served model on all rows."),
        (lambda logit, _: logit + 0.5, "It is less well calibrated: its mean output is 0.3"),
    ],
    ids=["weaker", "shifted"],
)
def test_a_worse_model_is_refused_with_the_place(night, change, message):
    verdict = Verdict.from_bytes(night(model(change)).to_bytes(), "the verdict")
    assert verdict.lines()[0].startswith(message)
    assert "change (95% interval)" in verdict.lines()[1]


def test_a_model_that_is_better_on_the_whole_is_refused_for_a_slice_that_nobody_named(night):
    def change(logit, rows):
        return np.where(rows["segment"] == "public", -2 - 0.6 * logit, logit)

    verdict = night(model(change), noisy(1.2, 0))
    assert verdict.refusals == [
        "It is worse than the served model on all rows where segment=public."
    ]
    whole = next(each for each in verdict.findings if each.rows == "all rows")
    assert whole.new < whole.old


def test_small_losses_do_not_add_up_and_a_clear_gain_moves_the_anchor(night):
    steps = [noisy(size, 0) for size in np.sqrt(np.linspace(0, 1.5, 13))]
    assert not any(night(new, old).refusals for old, new in itertools.pairwise(steps))
    assert night(steps[1], steps[0]).anchor == 2
    verdicts = [night(new, old, steps[0]) for old, new in itertools.pairwise(steps[1:])]
    assert (verdicts[0].refusals, verdicts[0].anchor) == ([], 1)
    assert verdicts[-1].refusals == ["Small losses have added up: it is worse than version 1."]
    assert not night(steps[-2], steps[-1], steps[0]).refusals
    assert night(steps[0], steps[-1], steps[-2]).anchor is None


def test_too_few_rows_pass_no_model_by_luck(tmp_path):
    root = Root(tmp_path)
    root.deliver(1, day(1, 60))
    manifest, passed = root.read(), 0
    for seed in range(20):
        models = (Model(each, manifest.exposure) for each in (noisy(3, seed), model()))
        passed += not judge(manifest, root.load, lambda _: False, *models, None, 0.03).refusals
    assert passed <= 2


def test_no_model_is_scored_on_rows_that_it_may_have_trained_on(night):
    def counts(exposure):
        found = night(model(), exposure=exposure).findings
        return {each.rows: each.count for each in found}

    assert counts(Exposure(through=name_of(6))) == {"all rows": 1200}
    assert 300 < counts(Exposure(through=name_of(3)))["all rows"] - 1200 < 420
    verdict = night(noisy(3, 0), exposure=Exposure(through=name_of(7)))
    assert "may have trained on some of these rows" in verdict.notes[0]


def test_a_served_model_that_cannot_score_stops_the_run_and_an_anchor_does_not(night):
    def blind(_):
        raise UnscoredError("it needs the column age")

    with pytest.raises(InputError, match=r"(?s)it needs the column age.*Gate\(tolerance=None\)"):
        night(model(), blind)
    assert not night(model(), anchor=blind).refusals


def test_a_first_model_must_beat_a_constant(tmp_path):
    root = Root(tmp_path, 2)
    manifest = root.read()
    assert not judge_alone(manifest, root.load, model()).refusals
    assert judge_alone(
        manifest, root.load, model(lambda logit, rows: np.sin(rows["tenure"]))
    ).refusals
