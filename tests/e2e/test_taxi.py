import json
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import example
from tests.support.pipelines import artifacts
from tests.support.runs import CHECKOUT, cli
from tests.support.serving import preview
from tfx_convoy.serving.session import SessionModel


@pytest.fixture(scope="module")
def taxi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taxi")
    shutil.copytree(CHECKOUT / "pipelines/taxi", folder / "taxi")
    return folder, cli("run", "taxi/pipeline.py", cwd=folder, fresh=True)


def test_the_model_is_trained_on_two_workers_blessed_and_pushed(taxi):
    folder, output = taxi
    assert "on 2 workers (multi-worker)" in output
    assert "The model is blessed." in output
    evaluator_auc = float(re.search(r"Evaluator +auc ([\d.]+)", output)[1])
    assert evaluator_auc >= 0.92
    (version,) = folder.glob("runs/taxi/serving/[0-9]*")
    assert f"pushed to      {version}" in output
    assert (version / "assets/payment_type").exists()
    assert (version / "assets.extra/tf_serving_warmup_requests").exists()
    verdict = Path(artifacts(folder / "runs/taxi", "InfraBlessing")[0].uri, "verdict.json")
    assert "it answers as it did in training" in verdict.read_text()

    model = artifacts(folder / "runs/taxi", "Model")[-1].custom_properties
    assert [model[key].int_value for key in ("steps", "restarts", "workers")] == [600, 0, 2]
    assert model["eval_auc"].double_value == pytest.approx(evaluator_auc, abs=0.002)


def test_each_component_gets_one_line_and_the_noise_goes_to_a_log(taxi):
    folder, output = taxi
    assert len(re.findall(r"^\w+ +done in ", output, re.MULTILINE)) == 9
    assert not re.search(r"WARNING|absl|cuda|\x1b", output)
    assert "cuda" in min(folder.glob("runs/taxi/artifacts/logs/*.log")).read_text()


def test_summaries_are_in_model_run_and_the_run_directory_is_gone(taxi):
    root = taxi[0] / "runs/taxi"
    model_run = Path(artifacts(root, "ModelRun")[0].uri)
    assert "Finished at step 600" in (model_run / "report.html").read_text()
    assert list(model_run.glob("train/events.out.tfevents.*"))
    assert list(model_run.glob("validation/events.out.tfevents.*"))
    assert [each.name for each in (root / "artifacts/Trainer/runs").iterdir()] == ["cache"]


def test_the_served_model_scores_raw_trips_without_a_label(taxi, tmp_path):
    # Away from the pipeline's root, so a vocabulary that the model lacks cannot be found.
    shutil.copytree(taxi[0] / "runs/taxi/serving", tmp_path / "serving")
    hidden = (taxi[0] / "runs").rename(taxi[0] / "hidden")
    try:
        command = [sys.executable, CHECKOUT / "serving/score_trips.py", tmp_path / "serving"]
        output = subprocess.check_output(command, text=True)
    finally:
        hidden.rename(taxi[0] / "runs")
    by_card, by_cash = map(float, re.findall(r"big tip ([\d.]+)", output))
    assert by_card > 0.3
    assert by_cash < 0.05  # tips in cash are not recorded


def test_predict_scores_the_sample_trips(taxi):
    with preview(str(taxi[0] / "runs/taxi/serving/models.config")) as served:
        where = ("--server", served.addresses["grpc"], "--label", "stable")
        lines = cli("predict", "taxi", CHECKOUT / "serving/trips.csv", *where).splitlines()
    by_card, by_cash, with_gaps = (json.loads(line)["outputs"][0] for line in lines)
    assert by_cash < 0.05 < min(by_card, with_gaps)


def test_the_example_client_logs_requests_that_give_its_answers_again(taxi, tmp_path):
    serving, log = taxi[0] / "runs/taxi/serving", tmp_path / "requests.jsonl"
    with preview(str(serving / "models.config")) as served:
        command = [
            sys.executable,
            CHECKOUT / "serving/log_requests.py",
            served.addresses["rest"],
            log,
        ]
        answers = [
            line.split(" ", 1) for line in subprocess.check_output(command, text=True).splitlines()
        ]
    cli("predict", serving, log, "--key", "request_id", "--output", tmp_path / "again.jsonl")
    again = map(json.loads, (tmp_path / "again.jsonl").read_text().splitlines())
    assert [(key, pytest.approx(json.loads(text), abs=1e-6)) for key, text in answers] == [
        (each["request_id"], each["outputs"]) for each in again
    ]


def test_named_features_and_examples_get_the_same_answers_with_gaps(taxi):
    trip = runpy.run_path(str(CHECKOUT / "serving/score_trips.py"))["TRIPS"][0]
    (version,) = taxi[0].glob("runs/taxi/serving/[0-9]*")
    present = {
        key: value for key, value in trip.items() if key not in ("company", "pickup_latitude")
    }
    with SessionModel(version) as model:
        named = {key: [value] for key, value in (trip | {"pickup_latitude": math.nan}).items()}
        assert model.run(named, "serving_features") == model.predict([example(**present)])


@pytest.mark.soak
def test_editing_a_file_that_the_model_does_not_import_trains_nothing(taxi):
    (taxi[0] / "taxi/notes.py").write_text("print('unrelated')")
    output = cli("run", "taxi/pipeline.py", cwd=taxi[0])
    assert "Training to step" not in output
    assert len(artifacts(taxi[0] / "runs/taxi", "ModelRun")) == 1
