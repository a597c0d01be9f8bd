import json
import os
import signal

import keras_tuner
import pytest

from tests.support.modules import SPACE, write_module
from tests.support.runs import STOPPED, Run, cli, wait_for


class Tune(Run):
    def __init__(self, folder, data, rates, **options):
        given = {"module": write_module(folder, SPACE % rates), "trials": len(rates), "steps": 60}
        given |= {"objective": "loss", "workers": 1, "checkpoint_every_steps": None}
        super().__init__(folder, data, **given | options)

    @property
    def environment(self):
        """With no plan of faults, so that each trial's agent is forked."""
        return dict(os.environ)

    def arguments(self, **changes):
        return ["tune", *super().arguments(**changes)[1:]]

    def trials(self):
        return {trial["values"]["rate"]: trial for trial in self.status()["trials"]}

    def terms(self):
        return {f.name: len(list(f.glob("terms/*.claim"))) for f in self.dir.glob("trials/*")}


@pytest.fixture(scope="module")
def searched(data, tmp_path_factory):
    search = Tune(tmp_path_factory.mktemp("search"), data, [1e-6, 1.0, 7.0, 10.0, 0.01], parallel=2)
    search.printed = search.train()
    return search


def test_weak_trials_stop_early_and_failed_ones_are_recorded(searched):
    trials = searched.trials()
    assert {rate: [s["step"] for s in each["scores"]] for rate, each in trials.items()} == {
        1e-6: [20],
        0.01: [20, 60],
        1.0: [20, 60],
        7.0: [],
        10.0: [],
    }
    assert [trials[rate]["state"] for rate in (1e-6, 1.0, 7.0)] == [
        "stopped early",
        "finished",
        "failed",
    ]
    assert "ValueError: no <b>sevens</b>" in trials[7.0]["error"]
    assert "NaN or infinite at step 1" in trials[10.0]["error"]
    assert searched.status()["best_trial"] == trials[1.0]["number"]
    assert "Traceback" not in searched.printed


def test_the_best_went_on_from_its_checkpoint_to_the_model_of_a_plain_run(searched, data, tmp_path):
    best = searched.dir / "best_hyperparameters.json"
    assert keras_tuner.HyperParameters.from_config(json.loads(best.read_text())).get("rate") == 1
    winner = json.loads(cli("status", searched.trials()[1.0]["run_dir"], "--json"))
    assert "Resuming from step 20." in winner["notices"]
    given = {"module": searched.options["module"], "steps": 60, "workers": 1}
    (plain := Run(tmp_path, data, **given, hyperparameters=best)).train()
    assert plain.model_bits() == searched.model_bits()


def test_the_data_is_packed_once(searched):
    assert len(list(searched.dir.glob("cache/packs/*"))) == 4
    assert not list(searched.dir.glob("trials/*/data/*/*/part-*"))


def test_status_and_the_report_compare_the_trials(searched):
    number = searched.trials()[1.0]["number"]
    title, names, first, *_ = cli("status", searched.dir).splitlines()
    assert title == f"finished; trial {number} is the best"
    assert names.split() == ["trial", "state", "step", "loss", "rate"]
    assert first.split()[:3] == [str(number), "finished", "60"]
    cli("report", searched.dir)
    page = (searched.dir / "report.html").read_text()
    assert "stopped early" in page
    assert page.count("<polyline") == 3
    assert "no &lt;b&gt;sevens" in page


def test_the_same_search_trains_nothing_and_another_is_refused(searched):
    before = searched.terms()
    assert "finished; trial" in searched.train(parallel=1)
    assert "trials: was 5, now 4\n  seed: was 0, now 1" in searched.train(2, trials=4, seed=1)
    assert searched.terms() == before
    assert searched.status()["state"] == "finished"


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.soak)]
)
def test_a_killed_search_resumes_with_no_finished_trial_repeated(searched, data, tmp_path, how):
    search = Tune(tmp_path, data, [1e-6, 1.0, 0.01])
    with search.start() as process:
        wait_for((search.dir / "trials/002/logs/term-1-events.jsonl").exists)
        os.kill(process.pid, how)
        assert process.wait() == (STOPPED if how == signal.SIGTERM else -how)
    assert search.status()["state"] == ("stopped" if how == signal.SIGTERM else "interrupted")
    assert "Resuming: 1 of them have a result already." in search.train()
    assert search.terms()["001"] == 1
    assert search.model_bits() == searched.model_bits()


@pytest.mark.soak
def test_with_one_round_every_trial_trains_to_the_end(data, tmp_path):
    search = Tune(tmp_path, data, [1e-6, 1.0, 0.01], rounds=1, direction="max", parallel=2)
    search.train()
    trials = search.trials()
    assert [[score["step"] for score in each["scores"]] for each in trials.values()] == [[60]] * 3
    assert search.status()["best_trial"] == trials[1e-6]["number"]


def test_if_all_trials_fail_the_search_does_and_a_mended_module_starts_anew(data, tmp_path):
    search = Tune(tmp_path, data, [7.0, 10.0], parallel=2)
    assert "all 2 trials have failed. The first: the model module" in search.train(expect=1)
    assert not (search.dir / "best_hyperparameters.json").exists()
    assert search.status()["state"] == "failed"
    write_module(tmp_path, SPACE % [0.5])
    refusal = search.train(expect=2, objective="auc")
    assert "the objective is auc, but the evaluation has loss" in refusal
    assert "The space has no other values for the 2 that" in search.output


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"eval": None}, SPACE % [1], "give --eval"),
        ({}, "", "has no hyperparameters_fn"),
        ({}, "def hyperparameters_fn(hp): pass", "declares nothing"),
        ({}, "def hyperparameters_fn(hp): hp.Int('a', 5, 1, sampling='x')", "module_under_test.py"),
    ],
)
def test_a_mistake_is_named_before_any_trial(data, tmp_path, changes, code, message):
    search = Tune(tmp_path, data, [1], **changes)
    write_module(tmp_path, code)
    assert message in search.train(expect=2)
    assert not search.dir.exists()
