import csv
import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from tests.support.runs import cli
from tests.support.serving import push, save_model
from tfx_convoy.cli.main import app
from tfx_convoy.errors import InputError
from tfx_convoy.serving import scoring
from tfx_convoy.serving.batch import output
from tfx_convoy.serving.batch.model_folder import model_in

CSV = 'Order ID;x\n007;[1, 2, 3, 4.5]\n"a;""b";[0, 0, 0, 1.5]\n;[1, 1, 1, 1.5]\n'
SUMS = [10.5, 1.5, 4.5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The stable version adds up x, and the canary doubles that."""
    folder = tmp_path_factory.mktemp("batch")
    both = save_model(
        folder / "one", lambda total, _: {"sum": total, "pair": tf.tile(total, [1, 2])}
    )
    push(both, folder / "serving")
    push(save_model(folder / "two", scale=2.0), folder / "serving", label="canary")
    (folder / "rows.csv").write_text(CSV)
    return folder


@pytest.fixture
def predict(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(scoring, "_ROWS_IN_MEMORY", 2)
    monkeypatch.setattr(output, "_ROWS_AT_ONCE", 2)
    return lambda *words: app(["predict", *map(str, words)], standalone_mode=False)


def test_a_folder_is_scored_with_no_server_and_each_row_has_its_key(folder):
    lines = cli(
        "predict", "./serving", "rows.csv", "--key", "order id", "--label", "canary", cwd=folder
    )
    assert [*map(json.loads, lines.splitlines())] == [
        {"order id": key, "outputs": [2 * total]}
        for key, total in zip(["007", 'a;"b', None], SUMS, strict=True)
    ]


def test_csv_out_has_a_column_for_each_value(predict, tmp_path):
    predict("./one", "rows.csv", "--key", "Order ID", "--output", tmp_path / "out.CSV")
    assert list(csv.reader((tmp_path / "out.CSV").read_text().splitlines())) == [
        ["Order ID", "pair_0", "pair_1", "sum"],
        *([key, *[str(total)] * 3] for key, total in zip(["007", 'a;"b', ""], SUMS, strict=True)),
    ]


def test_a_key_that_begins_like_a_formula_stays_text_in_csv(predict, tmp_path):
    keys = ["=1+2", "@SUM(A1)", "+cmd", "-A1", "-5", "+1.5", "a=b"]
    rows = "".join(f"{key};[1, 2, 3.0, -9]\n" for key in keys)
    (tmp_path / "in.csv").write_text(f"=id;x\n{rows}")
    for name in ("out.csv", "out.jsonl"):
        predict("./one", tmp_path / "in.csv", "--key", "=id", "--output", tmp_path / name)
    header, *found = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[0] == "'=id"
    assert [row[0] for row in found] == [*(f"'{key}" for key in keys[:4]), *keys[4:]]
    assert {row[-1] for row in found} == {"-3"}
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["=id"] for line in lines] == keys


def test_parquet_keys_keep_their_types_through_a_folder_of_files(predict, tmp_path):
    days = [None, None, datetime.date(2026, 1, 31), None]
    keys = {"id": pa.array([2**64 - n for n in range(1, 5)], pa.uint64()), "day": days}
    table = pa.table(keys | {"x": [[n, 0.5, 0, 0] for n in range(4)]})
    (tmp_path / "in").mkdir()
    pq.write_table(table[:3], tmp_path / "in/a")
    pq.write_table(table[3:], tmp_path / "in/b")
    predict(
        "./serving", tmp_path / "in", "--key=id", "--key=day", "--output", tmp_path / "o.parquet"
    )
    found = pq.read_table(tmp_path / "o.parquet")
    assert found.select(["id", "day"]).equals(table.select(["id", "day"]))
    assert found["sum"].to_pylist() == [0.5, 1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("./nothing rows.csv", "holds no model"),
        ("./serving rows.csv --version 1", "has no version 1"),
        ("./one rows.csv --label stable", "holds one model"),
        ("./one rows.csv --deadline 3", "no server is asked"),
        ("./one rows.csv --server 127.0.0.1:8500", "no server is asked"),
        ("./one rows.csv --key id", "has no key column id; it has Order ID, x"),
        ("./one rows.csv --output out.xlsx", "use .csv, .parquet or .jsonl"),
        ("./one rows.csv --output rows.csv", "would replace the rows"),
    ],
)
def test_a_mistake_is_named(predict, words, message):
    with pytest.raises(InputError, match=message):
        predict(*words.split())


def test_a_bare_name_still_goes_to_the_server_though_a_folder_has_it(folder):
    printed = cli("predict", "one", "absent.csv", cwd=folder, expect=2)
    assert "asking the server for one. For the folder of that name, write ./one" in printed


@pytest.mark.parametrize(
    ("cell", "cause"), [("[1.5]", "the model refused it"), ("", "x is empty, but the model needs")]
)
def test_a_bad_row_is_named_and_the_earlier_output_stays(predict, tmp_path, cell, cause):
    (tmp_path / "rows.csv").write_text(f"{CSV}z;{cell}\n")
    (kept := tmp_path / "out.parquet").write_text("before")
    with pytest.raises(InputError, match=f"line 5 of .*rows.csv: {cause}"):
        predict("./one", tmp_path / "rows.csv", "--output", kept)
    assert kept.read_text() == "before"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_run_that_has_exported_nothing_is_named_as_such(tmp_path):
    (tmp_path / "job.json").write_text("{}")
    with pytest.raises(InputError, match="has exported no model; let it finish"):
        model_in(str(tmp_path), None, None)
