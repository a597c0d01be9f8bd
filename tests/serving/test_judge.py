"""`tfx-convoy judge` on SavedModels that are not ours."""

import json
import shutil

import pytest
import tensorflow as tf
from sklearn.metrics import log_loss

from tests.gate.days import day, logit_of
from tests.support.data import example, write_records
from tests.support.runs import cli
from tests.support.serving import push, save_model
from tfx_convoy.serving.registry import Registry

ROWS = day(1, 2000).drop(columns=["date", "tenure"]).assign(x=logit_of(day(1, 2000)).round(4))
SPEC = {
    "x": tf.io.FixedLenFeature([1], tf.float32),
    "segment": tf.io.FixedLenFeature([1], tf.string),
}


def model(folder, logit, spec=SPEC):
    return save_model(folder, lambda _, given: tf.sigmoid(logit(given)), spec=spec)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model(folder / "weak", lambda given: given["x"] / 2 - 0.7)
    model(folder / "good", lambda given: given["x"])
    model(folder / "unfair", lambda g: tf.where(g["segment"] == "public", -g["x"], g["x"]))
    model(folder / "nan", lambda given: given["x"] + 0 * tf.math.log(2 - given["x"]))
    return folder


def judge(base, *flags):
    return json.loads(cli("judge", base, "--json", *flags).rpartition("}")[0] + "}")


def test_late_labels_are_joined_and_a_better_canary_is_promoted(models, tmp_path):
    base = tmp_path / "base"
    push(models / "weak", base)
    better = push(models / "good", base, label="canary")
    log = ROWS.drop(columns="churned").assign(id=ROWS.index).to_dict("records")
    (tmp_path / "log.jsonl").write_text(
        "".join(f'{{"instances": [{json.dumps(row)}]}}\n' for row in log)
    )
    given = "--rows", tmp_path / "log.jsonl", "--labels", tmp_path / "labels.csv", "--key", "id"
    labels = ROWS.churned[::-1].rename_axis("ID")

    labels[:20].to_csv(tmp_path / "labels.csv")
    found = judge(base, *given, "--apply")
    assert (found["verdict"], found["rows"], found["labelled_rows"]) == ("wait", 2000, 20)
    labels[:1500].to_csv(tmp_path / "labels.csv")
    found = judge(base, *given, "--apply")
    expected = log_loss(ROWS.churned[500:], tf.sigmoid(ROWS.x[500:]))
    assert (found["verdict"], found["findings"][0]["new"]) == ("promote", pytest.approx(expected))
    assert Registry(str(base)).labels() == {"stable": better, "canary": better}
    assert "no canary other than stable" in cli("judge", base, *given)


def test_the_highest_version_of_a_stock_pushers_folder_is_rolled_back_for_a_slice(models, tmp_path):
    base = tmp_path / "base"
    for number, name in ((1, "weak"), (2, "good"), (3, "unfair")):
        shutil.copytree(models / name, base / str(number))
    records = [example(x=row.x, segment=row.segment, y=row.churned) for row in ROWS.itertuples()]
    file = write_records(tmp_path / "log.gz", [*records, example(y=1)])
    found = judge(base, "--rows", file)
    assert (found["verdict"], found["failed_rows"]) == ("wait", {"stable": 1, "canary": 1})
    assert any("segment=public" in shift for shift in found["shifts"])
    output = cli("judge", base, "--rows", file, "--label-key", "y", "--apply")
    assert "rollback: It is worse on" in output
    assert "all rows where segment=public" in output
    registry = Registry(str(base))
    assert (registry.labels()["stable"], registry.history.pushes[3].rolled_back) == (2, True)
    assert "It is worse" in registry.history.moves[-1].reason


def test_a_canary_that_fails_on_rows_needs_no_labels_to_go(models, tmp_path):
    base = tmp_path / "base"
    stable = push(models / "good", base)
    push(models / "nan", base, label="canary")
    ROWS.to_parquet(file := tmp_path / "log.parquet")
    assert "name it as the key" in cli("judge", base, "--rows", file, "--labels", file, expect=2)
    found = judge(base, "--rows", file, "--apply")
    assert (found["verdict"], found["failed_rows"]["canary"]) == ("rollback", (ROWS.x >= 2).sum())
    assert Registry(str(base)).labels() == {"stable": stable, "canary": stable}
