"""From `tfx-convoy init` on a table of one's own to a prediction."""

import datetime
import io
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import unicodedata
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from tests.data.tables import released_hash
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
    output = cli("run", "churn/pipeline.py", "--param", "workers=2", cwd=tmp_path)
    assert "The model is blessed." in output
    assert "WARNING" not in output
    (version,) = tmp_path.glob("churn/runs/serving/[0-9]*")
    row = {"Age (years)": [22.0], "plan": ["free"], "fee": [2.7], "churned": ["yes"]}
    del row[label.lower()]
    with SessionModel(version) as model:
        answer = model.run(row, "serving_features")["outputs"][0].tolist()
        shouted = model.run(row | {"plan": ["FREE"]}, "serving_features")["outputs"][0].tolist()
    assert shouted == answer == expected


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


@pytest.mark.parametrize(("label", "score"), [("fee", "an RMSE"), ("churned", "an AUC")])
def test_the_threshold_asks_for_a_linear_models_score_on_the_eval_split(tmp_path, label, score):
    output = init(tmp_path, label)
    table = pd.read_csv(tmp_path / "my data/customers.csv", dtype=str).iloc[:, 1:]
    cells = (row.dropna().rename(str.casefold).to_dict() for _, row in table.iterrows())
    for_eval = np.array([released_hash(row) % 5 == 4 for row in cells])
    table = table.astype({"Age (years)": float, "fee": float}).fillna("none")
    truth = table.pop(label) if label == "fee" else table.pop(label) == "yes"
    inputs = pd.get_dummies(table)
    answers = LinearRegression().fit(inputs[~for_eval], truth[~for_eval]).predict(inputs[for_eval])
    expected = (root_mean_squared_error if label == "fee" else roc_auc_score)(
        truth[for_eval], answers
    )
    assert float(re.search(f"linear model has {score} of ([\\d.]+)", output)[1]) == pytest.approx(
        expected, rel=0.01
    )
    bound = re.search(r"at_(most|least)=([\d.]+)", (tmp_path / "churn/pipeline.py").read_text())[2]
    assert float(bound) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(
    ("label", "flags", "truth"),
    [("fee", [], [3.5, 9]), ("churned", [], [0, 1]), ("churned", ["--task=multiclass"], [0, 1])],
)
def test_the_written_ensemble_trains_on_the_mean_of_its_members_own_losses(
    tmp_path, label, flags, truth
):
    init(tmp_path, label, None, *flags)
    module = runpy.run_path(str(tmp_path / "churn/model.py"))
    members = np.random.default_rng(0).normal(size=(2, 4, module["SCORES"])).astype("float32")

    def loss_of(scores, combine):
        given = keras.Input(scores.shape[1:])
        model = module["compiled"](given, combine(given), "sgd")
        return model.compute_loss(y=np.float32(truth)[:, None], y_pred=model(scores))

    alone = [loss_of(members[:, number], keras.layers.Identity()) for number in range(4)]
    assert float(loss_of(members, module["averaged"])) == pytest.approx(np.mean(alone), rel=1e-5)


def warehouse(rows=900):
    """A table in which only the weekday tells who has churned."""
    days = [
        datetime.date(2023, 12, 1) + datetime.timedelta(7 * n % 200 + n % 3) for n in range(rows)
    ]
    return {
        "account": [10**18 + n % 5 for n in range(rows)],
        "zip": [f"0{n % 7}100" for n in range(rows)],
        "counter": [16777216 + n % 2 for n in range(rows)],
        "calls": [None if n % 9 == 0 else n % 4 for n in range(rows)],
        "day": days,
        "churned": [int(day.weekday() >= 5) for day in days],
    }


def as_german_csv(table):
    table = table | {"day": [day.strftime("%d.%m.%Y") for day in table["day"]]}
    rows = [table, *zip(*table.values(), strict=True)]
    return "\n".join(";".join(str(cell).replace("None", "NA") for cell in row) for row in rows)


def test_init_tells_codes_from_numbers_and_makes_features_of_dates(tmp_path):
    table = warehouse()
    output = init(tmp_path, text=as_german_csv(table))
    assert "Numbers: counter, calls\nCategories: account, zip\nDates: day\n" in output
    assert "--date-format day=%d.%m.%Y" in output
    assert '"counter": "integer"' in (tmp_path / "churn/pipeline.py").read_text()
    days = [*table["day"], datetime.date(1900, 3, 1), datetime.date(2000, 2, 29)]
    texts = tf.constant([f"{day} 18:30" for day in days] + ["2026-01-31"])
    module = runpy.run_path(str(tmp_path / "churn/model.py"))
    parts = {key: value.numpy() for key, value in module["date_parts"]({"day": texts}).items()}
    assert parts["day: day"][:-1].tolist() == [
        (day - datetime.date(1970, 1, 1)).days for day in days
    ]
    assert list(map(int, parts["day: weekday"][:-1])) == [day.weekday() for day in days]
    assert parts["day: hour"][-2:].tolist() == [18, 0]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"1\.2\.26 is no date of the form"):
        module["date_parts"]({"day": tf.constant(["1.2.26"])})


@pytest.mark.soak
def test_from_parquet_to_a_second_night_with_a_columns_first_gap(tmp_path):
    table = warehouse() | {"seen": [[1, 2][: n % 3] for n in range(900)]}
    pq.write_to_dataset(pa.table(table), tmp_path / "data", ["zip"])
    output = cli("init", "churn", "--data", "data", "--label", "churned", cwd=tmp_path)
    assert "Dates: day\nLeft out: seen, since it holds lists" in output
    assert "The model is blessed." in cli("run", "churn/pipeline.py", cwd=tmp_path)
    (version,) = tmp_path.glob("churn/runs/serving/[0-9]*")
    row = {"account": ["1"] * 2, "zip": ["01100"] * 2, "counter": [16777217] * 2}
    with SessionModel(version) as model:
        answers = model.run(row | {"day": ["2024-03-02", "2024-03-04"]}, "serving_features")
    assert answers["outputs"][:, 0].tolist() == pytest.approx([1, 0], abs=0.2)

    table["counter"] = [None if n % 10 == 0 else value for n, value in enumerate(table["counter"])]
    pq.write_to_dataset(pa.table(table), tmp_path / "data", ["zip"])
    assert "The model is blessed." in cli("run", "churn/pipeline.py", cwd=tmp_path)


def test_init_keeps_amounts_and_its_model_has_one_spelling_for_each_word(tmp_path):
    table = pd.read_csv(io.StringIO(customers()))
    table["fee"] = [f"${1000 * fee:,.2f}" for fee in table["fee"]]
    output = init(tmp_path, text="sep=,\nCustomers in May\n\n" + table.to_csv(index=False))
    assert "Numbers: Age (years), fee\n" in output
    words = ["Zürich", "", "ÉCOLE", "서울", "Việt Nam", "ガス", "a\N{GRINNING FACE}"]
    category = runpy.run_path(str(tmp_path / "churn/model.py"))["category"]
    expected = [unicodedata.normalize("NFD", word.lower()).encode() for word in words]
    for form in ("NFC", "NFD"):
        spelled = tf.constant([[unicodedata.normalize(form, word)] for word in words])
        assert category(spelled).numpy().tolist() == expected


def test_init_names_its_own_flags_and_loses_no_file(tmp_path):
    german = customers().replace(",", ";").replace(".", ",")
    assert "give --decimal ','" in init(tmp_path, "churned", german, "--decimal=.", expect=2)
    assert "give its separator" in init(tmp_path, "churned", german, "--separator=,", expect=2)
    assert "give --separator ';'" in init(tmp_path, "churned", german, "--separator=|", expect=2)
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
    assert "predict churn ROWS.csv --separator ';' --decimal , --key 'Customer ID'" in output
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
    names = sorted(process.cmdline()[3].rpartition(".")[2] for process in family)
    os.killpg(first.pid, signal.SIGKILL)
    first.wait()
    # The worker is a fork of the standby, and the serving check's inspection starts early.
    assert names == ["agent", "inspection", "standby", "standby", "tfx-convoy-janitor"]
    wait_for(lambda: all(map(is_gone, family)), seconds=20)

    output = cli("run", "churn/pipeline.py", **options)
    assert "Resuming from step " in output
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
    edit(tmp_path / "churn/pipeline.py", "allow_gaps=True,", 'schema_file="schema.pbtxt",')
    output = cli("run", "churn/pipeline.py", cwd=tmp_path, expect=2)
    assert "\n  fee: Unexpectedly high value" in output
    assert "Transform" not in output
