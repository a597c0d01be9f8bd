import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfx_convoy.config.tuning import Tuning
from tfx_convoy.errors import InputError
from tfx_convoy.run.search import Score, Search
from tfx_convoy.tuning.oracle import draw_trials, due_trials


def space(hp):
    hp.Float("rate", 1e-4, 1, sampling="log", default=0.01)


def test_the_defaults_come_first_and_the_seed_fixes_the_rest():
    first, again, other = ([t.values for t in draw_trials(space, 5, seed)] for seed in (0, 0, 1))
    assert first == again
    assert first[0] == other[0] == {"rate": 0.01}
    assert first[1:] != other[1:]


def test_asking_for_a_whole_grid_gives_all_of_it():
    def grid(hp):
        for name in "abc":
            hp.Choice(name, [1, 2, 3])

    assert [len(draw_trials(grid, 27, seed)) for seed in range(5)] == [27] * 5


def test_a_small_space_gives_each_of_its_values_once():
    trials = draw_trials(lambda hp: hp.Choice("units", [8, 16, 32]), 10, 0)
    assert sorted(trial.values["units"] for trial in trials) == [8, 16, 32]


def test_a_value_may_bring_further_hyperparameters():
    def layers(hp):
        for number in range(hp.Int("layers", 1, 3)):
            hp.Int(f"units_{number}", 1, 99)
        with hp.conditional_scope("layers", [3]):
            hp.Boolean("skip")

    drawn = [trial.values for trial in draw_trials(layers, 30, 0)]
    for values in drawn:
        assert f"units_{values['layers'] - 1}" in values
        assert ("skip" in values) == (values["layers"] == 3)
    assert len({values.get("units_2") for values in drawn}) > 2


@settings(max_examples=15)
@given(st.permutations(range(9)), st.sampled_from(["min", "max"]), st.integers(0, 2))
def test_the_best_third_go_on_and_the_next_best_replaces_a_failure(scores, direction, failures):
    tuning = Tuning(trials=9, objective="x", direction=direction)
    search = Search.model_construct(
        tuning=tuning, lengths=[1, 3, 9], trials=draw_trials(space, 9, 0)
    )
    order = sorted(range(9), key=scores.__getitem__, reverse=direction == "max")
    while due := due_trials(search):
        for trial in due:
            if trial.scores and trial.number - 1 in order[:failures]:
                trial.error = "diverged"
            else:
                trial.scores.append(Score(step=0, value=scores[trial.number - 1]))
    rounds = [len(search.trials[place].scores) for place in order[failures:]]
    assert rounds == [3, 2, 2, 1, 1, 1, 1, 1, 1][: 9 - failures]
    assert search.ranking()[0].number - 1 == order[failures]


@pytest.mark.parametrize(
    ("trials", "full", "lengths"),
    [(2, 90, [90]), (3, 90, [30, 90]), (50, 100, [12, 34, 100]), (9, 2, [1, 2])],
)
def test_each_round_is_three_times_as_long(trials, full, lengths):
    assert Tuning(trials=trials, objective="loss").lengths(full) == lengths


def test_the_direction_follows_from_a_known_name_and_is_asked_for_otherwise():
    lower = ["loss", "val_loss", "rmse", "mean_absolute_error", "accuracy_head_loss", "mae"]
    higher = ["accuracy", "auc", "sparse_top_k_categorical_accuracy", "r2_score", "f1_score"]
    signs = [Tuning(trials=1, objective=name).sign for name in lower + higher]
    assert signs == [1] * len(lower) + [-1] * len(higher)
    with pytest.raises(InputError, match="whether a higher profit is better"):
        Tuning(trials=1, objective="profit")
