import csv

import pytest

from tests.support.data import TRAIN_ROWS
from tests.support.modules import write_module
from tests.support.runs import MODELS, Run

OPTIONS = {
    "module": MODELS / "watched.py",
    "steps": None,
    "epochs": 40,
    "checkpoint_every_steps": 10,
}


def log_rows(run):
    with (run.plan / "log.csv").open() as file:
        return {int(row["epoch"]): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def calm(data, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("calm"), data, **OPTIONS)
    run.train()
    return run


def test_the_callbacks_decide_and_the_best_weights_are_exported(calm):
    rows, status = log_rows(calm), calm.status()
    assert 5 < len(rows) < 40
    assert status["step"] == -(-len(rows) * TRAIN_ROWS // 15)
    assert status["total_steps"] == -(-40 * TRAIN_ROWS // 15)
    assert f"A callback ended training at step {status['step']}." in calm.output
    last, best = rows[len(rows) - 1], rows[len(rows) - 6]
    assert float(last["learning_rate"]) <= float(best["learning_rate"]) / 4
    assert status["metrics"]["loss"] == float(best["val_loss"]) != float(last["val_loss"])
    assert "had already finished" in calm.train()


def test_what_callbacks_change_reaches_every_device(calm, data, tmp_path):
    run = Run(tmp_path, data, **OPTIONS, workers=1, devices_per_worker=2)
    run.train()
    assert run.model_bits() == calm.model_bits()


def test_only_the_chief_writes(calm):
    (line,) = (calm.plan / "tally").read_text().splitlines()
    assert line.startswith("0 ")
    assert (calm.plan / "best.keras").exists()


@pytest.mark.soak
def test_callbacks_keep_their_state_across_kills(calm, data, tmp_path):
    epochs = len(log_rows(calm))
    faults = [
        {"at": "evaluate", "step": 30, "rank": 1, "do": "kill"},
        {"at": "callback", "step": epochs - 4, "do": "kill"},
        {"at": "step", "step": calm.status()["step"] - 25, "rank": 1, "do": "kill"},
        {"at": "callback", "step": epochs - 1, "do": "kill"},
        {"at": "export", "do": "kill"},
    ]
    run = Run(tmp_path, data, faults, **OPTIONS)
    run.train()
    assert run.faults_fired() == 5
    assert run.model_bits() == calm.model_bits()
    assert log_rows(run) == log_rows(calm)
    assert set((run.plan / "tally").read_text().splitlines(True)) == {
        (calm.plan / "tally").read_text()
    }


@pytest.mark.soak
def test_evaluating_along_the_way_does_not_change_the_model(undisturbed, data, tmp_path):
    run = Run(tmp_path, data, eval_every_steps=70)
    run.train()
    assert [event["step"] for event in run.events("evaluated")] == [70, 140, 200]
    assert run.model_bits() == undisturbed.model_bits()
    assert "already at step 200, past the 17" in run.train(steps=None, epochs=1, expect=2)


def test_a_monitored_value_that_does_not_exist_is_refused(data, tmp_path):
    changes = "callbacks_fn = lambda context: [keras.callbacks.EarlyStopping()]"
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), eval=None)
    assert "monitors val_loss, but the logs have loss" in run.train(expect=2)
