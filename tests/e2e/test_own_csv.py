"""From `tfx-convoy init` on a table of one's own to a prediction."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.data import customers
from tests.support.pipelines import artifacts
from tests.support.runs import CLI, MODELS, cli, is_gone, wait_for
from tfx_convoy.serving.session import SessionModel


def init(folder, label="churned", text=None, *flags, expect=0):
    (folder / "my data").mkdir(exist_ok=True)
    (folder / "my data/customers.csv").write_text(text or customers())
    return cli(
        "init", "churn", "--data", "my data", "--label", label, *flags, cwd=folder, expect=expect
    )


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("label", "task", "expected"),
    [
        ("CHURNED", "binary", [pytest.approx(1, abs=0.2)]),
        ("fee", "regression", [pytest.approx(2.7, abs=0.6)]),
        ("churned", "multiclass", pytest.approx([0, 1], abs=0.2)),
    ],
)
@pytest.mark.soak
def test_the_written_pipeline_pushes_a_model_that_has_learned(tmp_path, label, task, expected):
    output = init(tmp_path, label, None, *(["--task", task] if task == "multiclass" else []))
    assert f"600 rows; a {task} task" in output
    assert "Left out: Customer ID, since nearly every row has its own value" in output
    assert "The model is blessed." in cli("run", "churn/pipeline.py", cwd=tmp_path)
    (version,) = tmp_path.glob("churn/runs/serving/[0-9]*")
    row = {"Age (years)": [22.0], "plan": ["free"], "fee": [2.7], "churned": ["yes"]}
    del row[label.lower()]
    with SessionModel(version) as model:
        assert model.run(row, "serving_features")["outputs"][0].tolist() == expected


@pytest.mark.parametrize(
    ("label", "flags", "meaning"),
    [
        ("churned", [], "the chance of 'yes'"),
        ("fee", [], "the value of fee"),
        ("churned", ["--task", "multiclass"], "a chance for each of ['no', 'yes'], in that order"),
    ],
)
def test_init_says_what_a_prediction_is(tmp_path, label, flags, meaning):
    assert f"A prediction is {meaning}." in init(tmp_path, label, None, *flags)


def test_init_names_its_own_flags_and_loses_no_file(tmp_path):
    german = customers().replace(",", ";").replace(".", ",")
    assert "give --separator ';'" in init(tmp_path, "churned", german, expect=2)
    assert "give --decimal ','" in init(tmp_path, "churned", german, "--separator", ";", expect=2)
    assert "no column left; it has: Age (years), Customer ID" in init(tmp_path, "left", expect=2)
    assert "churned is empty in 1 rows of" in init(tmp_path, text=f"{customers()}c,1,,1,", expect=2)
    assert not (tmp_path / "churn").exists()
    output = init(
        tmp_path,
        "churned",
        german.replace("plan", '"the ""$plan""\\"'),
        "--separator",
        ";",
        "--decimal",
        ",",
    )
    assert "predict churn ROWS.csv --separator ';' --decimal ," in output
    assert repr('the "$plan"\\') in repr(
        compile((tmp_path / "churn/model.py").read_text(), "", "exec").co_consts
    )
    assert "pipeline.py exists" in init(tmp_path, expect=2)


@pytest.mark.soak
def test_a_killed_pipeline_leaves_no_process_and_resumes_its_trainer(tmp_path):
    init(tmp_path)
    shutil.copy(MODELS / "faults.py", tmp_path / "churn")
    edit(tmp_path / "churn/model.py", "    inputs, parts", "    import faults\n    inputs, parts")
    (plan := tmp_path / "faults").mkdir()
    (plan / "plan.json").write_text(json.dumps([{"at": "export", "do": "gate"}]))
    options = {"cwd": tmp_path, "env": os.environ | {"FAULT_PLAN": str(plan)}}
    first = subprocess.Popen([*CLI, "run", "churn/pipeline.py"], start_new_session=True, **options)
    wait_for(lambda: (plan / "at-gate").exists() or first.poll() is not None, seconds=400)
    family = psutil.Process(first.pid).children(recursive=True)
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    assert len(family) == 3  # the agent, the standby and the worker
    wait_for(lambda: all(map(is_gone, family)), seconds=20)

    output = cli("run", "churn/pipeline.py", **options)
    assert "Resuming from step 500." in output
    assert "The model is blessed." in output
    model = artifacts(tmp_path / "churn/runs", "Model")[-1]
    assert model.custom_properties["restarts"].int_value == 1
    assert Path(model.uri, "Format-Serving/saved_model.pb").exists()


@pytest.mark.soak
def test_an_error_in_preprocessing_shows_the_users_own_line(tmp_path):
    init(tmp_path)
    edit(tmp_path / "churn/model.py", '"fee"', '"Fee"')
    output = cli("run", "churn/pipeline.py", cwd=tmp_path, expect=2)
    assert "Transform failed in your code" in output
    assert "KeyError: 'Fee'" in output
    assert "site-packages" not in output


def test_data_that_breaks_a_schema_file_stops_the_run(tmp_path):
    init(tmp_path)
    (tmp_path / "schema.pbtxt").write_text(
        'feature { name: "fee" type: FLOAT float_domain { max: 5 } }'
    )
    edit(tmp_path / "churn/pipeline.py", "spans=SPANS,", 'schema_file="schema.pbtxt",')
    output = cli("run", "churn/pipeline.py", cwd=tmp_path, expect=2)
    assert "\n  fee: Unexpectedly high value" in output
    assert "Transform" not in output
