"""Today's code shows, reports and resumes what each release wrote, as record.py kept it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.promises.record import PLACE, RUNS, later_losses, train_command
from tests.support.runs import cli
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.identity import run_key
from tfx_convoy.run.launch import read_launch
from tfx_convoy.run.rundir import Result
from tfx_convoy.run.training_record import TrainingRecord

HERE = Path(__file__).parent


@pytest.fixture(params=sorted((HERE / "released").iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path):
    shutil.copy(HERE / "model.py", tmp_path)
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def holds(now, then):
    """Whether `now` has all that `then` has. It may have more fields."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def printed_then(release, name):
    return (release / name).read_text().replace(str(PLACE), str(release))


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_is_shown_reported_and_audited(release, name):
    status = json.loads(cli("status", release / name, "--json"))
    assert holds(status, json.loads(printed_then(release, f"{name}-status.json"))), status
    assert cli("status", release / name).startswith("stopped at step 20 of 40\n")
    assert "Stopped at step 20" in Path(cli("report", release / name).strip()).read_text()
    assert cli("audit", release / name) == printed_then(release, f"{name}-audit.txt")


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_model_that_its_release_made(release, name):
    assert "Resuming from step 20." in cli(*train_command(release, name))
    expected = json.loads((release / f"{name}-losses.json").read_text())
    assert JobSpec.from_bytes((release / name / "job.json").read_bytes(), "").mixes_by_place
    # Not bit for bit, since another processor made these.
    assert later_losses(release / name) == pytest.approx(expected, rel=1e-4)


def test_a_submitted_job_is_read(release):
    job = read_launch(str(release / "submitted")).job
    assert (job.cluster.kind, job.steps, job.recipe.seed) == ("manual", 40, 3)


def test_a_retried_trainer_finds_the_run_directory_that_the_first_release_named():
    job = JobSpec.from_bytes((HERE / "released/1/run/job.json").read_bytes(), "the job")
    assert run_key(job) == "5e3653ab11f4fd51cf55"


def test_an_exported_models_documents_are_read(release):
    assert Result.from_bytes((release / "result.json").read_bytes(), "").step == 40
    record = TrainingRecord.from_bytes((release / "tfx_convoy_training.json").read_bytes(), "")
    assert (record.features, len(record.examples)) == (["x"], 8)


def test_a_serving_folder_is_listed_and_rolled_back(release):
    then = json.loads((release / "versions.json").read_text())
    config = release / "serving/models.config"
    config.write_text(printed_then(release, "serving/models.config"))
    assert holds(json.loads(cli("versions", release / "serving", "--json")), then)
    cli("rollback", release / "serving")
    older, newer = json.loads(cli("versions", release / "serving", "--json"))
    assert ("stable" in older["labels"], newer["rolled_back"]) == (True, True)
