"""Today's code shows, reports and resumes what each release wrote, as record.py kept it."""

import contextlib
import json
import shutil
import sqlite3
import tarfile
from pathlib import Path

import pytest

from tests.promises.record import (
    PLACE,
    PROGRAMS,
    RUNS,
    later_losses,
    launch_command,
    train_command,
    tune_command,
)
from tests.support.data import customers
from tests.support.runs import cli
from tfx_convoy.config.script import READ_ON_IMPORT
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.identity import run_key
from tfx_convoy.run.launch import read_launch
from tfx_convoy.run.rundir import Result
from tfx_convoy.run.training_record import TrainingRecord

HERE = Path(__file__).parent
RELEASES = sorted((HERE / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    for name in PROGRAMS:
        shutil.copy(HERE / name, tmp_path)
    for archive in request.param.glob("*.tar.xz"):
        with tarfile.open(archive) as packed:
            packed.extractall(tmp_path, filter="data")
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


since_version_2 = pytest.mark.parametrize(
    "release", RELEASES[1:], ids=lambda x: x.name, indirect=True
)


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


def test_a_stopped_run_resumes_to_the_model_that_its_release_made(release):
    assert "Resuming from step 20." in cli(*train_command(release, "run"))
    expected = json.loads((release / "run-losses.json").read_text())
    # The release made these on one worker, and on another processor.
    assert later_losses(release / "run") == pytest.approx(expected, rel=1e-4)


def test_a_stopped_run_on_a_mesh_comes_back_whole_and_goes_on_as_one_worker_would(release):
    """Its release drew dropout's masks with JAX, so only the first evaluation is the same."""
    shutil.copytree(release / "mesh-run", release / "alone")
    assert "Resuming from step 20." in cli(*train_command(release, "mesh-run"))
    cli(*train_command(release, "alone"), "--workers", "1")
    losses = later_losses(release / "mesh-run")
    assert losses[0] == pytest.approx(json.loads((release / "mesh-run-losses.json").read_text())[0])
    assert losses == pytest.approx(later_losses(release / "alone"), rel=1e-4)


def test_a_run_of_version_1_keeps_the_keys_of_its_shuffles():
    stored = json.loads((RELEASES[0] / "run/job.json").read_text())
    job = JobSpec.model_validate(stored | {"train_files": 2 * stored["train_files"]})
    assert JobSpec.from_bytes(job.concealed().to_bytes(), "").mix_keys["train"] == [0, 1]


@since_version_2
def test_a_stopped_script_resumes_to_the_model_that_its_release_made(release, monkeypatch):
    for name in READ_ON_IMPORT:  # which importing TFX or Keras sets
        monkeypatch.delenv(name, raising=False)
    then = json.loads(printed_then(release, "script-run-status.json"))
    now = json.loads(cli("status", release / "script-run", "--json"))
    # The advice after the cause is worded anew each time, and is not stored.
    assert now["bottleneck"].split(".")[0] == then.pop("bottleneck").split(".")[0]
    assert holds(now, then)
    expected = json.loads((release / "script-run-weights.json").read_text())
    for step in (then["step"], 36):
        output = cli(*launch_command(release), cwd=release)
        assert f"Resuming from step {step}." in output
        assert "set aside" not in output
        assert json.loads((release / "weights.json").read_text()) == pytest.approx(
            expected, abs=1e-5
        )


@since_version_2
def test_a_stopped_search_goes_on_to_the_result_of_its_release(release):
    assert "Resuming: 1 of them have a result already." in cli(*tune_command(release))
    now = json.loads(cli("status", release / "search", "--json"))
    then = json.loads((release / "search-status.json").read_text())
    assert now["best_trial"] == then["best_trial"]
    scores = [[trial["score"] for trial in each["trials"]] for each in (now, then)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.fixture
def project(release):
    """The pipeline's folder, with each stored path moved to where it is now."""
    for file in (release / "churn").rglob("*"):
        if file.suffix in (".json", ".config", ".py"):
            file.write_text(file.read_text().replace(str(PLACE), str(release)))
    with contextlib.closing(sqlite3.connect(release / "churn/runs/metadata.db")) as store, store:
        moved = str(PLACE), str(release)
        store.execute("UPDATE Artifact SET uri = replace(uri, ?, ?)", moved)
        store.execute(
            "UPDATE ArtifactProperty SET string_value = replace(string_value, ?, ?)", moved
        )
    return release / "churn"


@since_version_2
def test_a_pipelines_root_is_read_and_its_model_scores(project):
    shown = cli("clean", project / "runs", "--older-than", 0, "--yes")
    assert (": packed data" in shown, "artifact," in shown, "stays" in shown) == (
        True,
        False,
        False,
    )
    (project / "rows.csv").write_text(customers(3))
    lines = cli("predict", project / "runs/serving", project / "rows.csv").splitlines()
    assert len([line for line in lines if line.startswith("{")]) == 3


@pytest.mark.soak
@since_version_2
def test_the_next_night_in_a_pipelines_root_starts_from_its_model(project):
    (project.parent / "data").mkdir()
    for span in (0, 1):
        (project.parent / f"data/{span + 1}.csv").write_text(customers(seed=span))
    (project.parent / "data/2.csv").chmod(0o600)
    assert "Warm start: loaded" in cli("run", "pipeline.py", cwd=project)
    assert len(json.loads(cli("versions", project / "runs/serving", "--json"))) == 2
    for component in ("CsvSpans", "Transform", "Trainer"):
        assert (project / "runs/artifacts" / component).stat().st_mode & 0o777 == 0o700


def test_secrets_that_a_release_has_stored_are_not_carried_on():
    stored = json.loads((RELEASES[1] / "script-run/job.json").read_text())
    stored["script"] |= {"environment": {"API_KEY": "hush"}, "arguments": ["--password", "hush"]}
    stored["cluster"] = {"kind": "slurm", "env": {"PGPASSWORD": "hush"}}
    assert b"hush" not in JobSpec.model_validate(stored).concealed().to_bytes()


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
