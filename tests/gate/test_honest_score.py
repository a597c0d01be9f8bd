"""Which rows train, stop the training and judge, and what `init` does about leaks."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.gate.days import PATTERN, Root, day, name_of
from tests.support.runs import cli
from tfx_convoy.data.tables.blocks import Block
from tfx_convoy.data.tables.hashes import row_hashes
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError


def split(root, manifest, name):
    return root.frame([shard for shard in manifest.shards if shard.split == name])


def test_the_score_is_on_the_newest_span_which_neither_trains_nor_stops(tmp_path):
    root = Root(tmp_path, 3)
    manifest = root.read()
    train, stop, test = (split(root, manifest, name) for name in ("train", "eval", "test"))
    assert set(train.date) == set(stop.date) == {name_of(1), name_of(2)}
    assert (set(test.date), len(test), len(train) + len(stop)) == ({name_of(3)}, 1200, 2400)
    assert train.merge(stop).empty
    files = [f"{root.output}/{shard.path}" for shard in manifest.judged]
    assert sum(1 for _ in tf.data.TFRecordDataset(files, "GZIP")) == 1200
    assert [*root.read(newest=1).readings] == [name_of(2), name_of(3)]


def test_an_only_span_has_three_splits_of_its_own(tmp_path):
    root = Root(tmp_path, 1)
    manifest = root.read()
    parts = [split(root, manifest, name) for name in ("train", "eval", "test")]
    assert [len(part) for part in parts] == pytest.approx([900, 120, 180], rel=0.25)
    assert len(pd.concat(parts).drop_duplicates()) == 1200


@pytest.mark.parametrize(
    "spellings",
    [
        ("41", "41.0", "+41", "4.1e1", "041"),
        ("0.3", "0.30", ".3", "0.30000000000000004"),
        ("2026-03-01", "2026-03-01 00:00", "2026-03-01T00:00:00"),
        ("Caf\u00e9", "CAFE\u0301"),
        ("TRUE", "true", "1"),
    ],
)
def test_a_rows_hash_follows_from_its_values(spellings):
    rows = [{"a": cell, "b": "x"} for cell in (*spellings, "41.5")]
    *hashes, other = row_hashes(Block.of_rows(["a", "b"], rows))
    (with_gap,) = row_hashes(Block.of_rows(["c", "b", "a"], [rows[0] | {"c": "NA"}]))
    assert set(hashes) == {with_gap} != {other}


def test_a_corrected_day_gives_no_rows_to_judge_on_and_one_that_is_saved_anew_does(tmp_path):
    root = Root(tmp_path, 4)
    served = root.read().exposure
    trained = split(root, root.read(), "train")
    root.deliver(1, day(1).astype({"tenure": float})[::-1])
    root.deliver(2, day(2).assign(spend=day(2).spend + 0.01))
    manifest = root.read()
    for exposure in (served, manifest.exposure.on_top_of(served)):
        unseen = root.frame(
            [each for each in manifest.shards if manifest.is_unseen(each, exposure)]
        )
        assert set(unseen.date) == set(map(name_of, (1, 3, 4)))
        assert unseen.merge(trained).empty


def test_rows_that_an_older_span_has_too_are_not_tested_on(tmp_path):
    root, rows = Root(tmp_path), day(1, 2400).drop(columns="date")
    for number in (1, 2, 3):
        root.deliver(number, rows[200 * number :][:1200])
    manifest = root.read()
    assert len(test := split(root, manifest, "test")) == 200
    assert test.merge(split(root, manifest, "train")).empty
    root.deliver(4, rows[400:1500])
    with pytest.raises(InputError, match="span 2026-03-04 has no new row"):
        root.read()


def snapshot(number):
    rows = day(1, 500)
    return rows.assign(
        date=name_of(number), tenure=rows.tenure + number, customer=rows.index + 7000
    )


def test_a_key_keeps_each_customer_in_one_split(tmp_path):
    root = Root(tmp_path, split_key="Customer")
    for number in (1, 2, 3):
        root.deliver(number, snapshot(number))
    manifest = root.read()
    sets = [set(split(root, manifest, name).customer) for name in ("train", "eval", "test")]
    assert sum(map(len, sets)) == len(set.union(*sets)) == 500
    assert set(split(root, manifest, "test").date) == {name_of(3)}
    only = CsvFormat(columns={"tenure": "number"})
    with pytest.raises(InputError, match="split_key is customer; give a column that is read"):
        Root(tmp_path, split_key="customer", csv_format=only, pipeline_root=None).read()


def init(folder, days, label, *flags):
    root = Root(folder)
    for number, rows in enumerate(days, 1):
        root.deliver(number, rows)
    name = f"project{len(flags)}"
    said = cli(
        "init", name, "--data=data", "--label", label, "--spans", PATTERN, *flags, cwd=folder
    )
    return said, (folder / name / "pipeline.py").read_text()


def test_init_splits_by_a_column_whose_entities_repeat(tmp_path):
    said, pipeline = init(tmp_path, map(snapshot, (1, 2, 3)), "churned")
    assert "Split by: customer" in said
    assert "Numbers: tenure, refund, spend\n" in said
    assert 'split_key="customer"' in pipeline
    assert "split_key=None" in init(tmp_path, [], "churned", "--keep=customer")[1]


def test_init_only_proposes_a_key_whose_label_is_to_be_forecast(tmp_path):
    days = [day(number, 300).assign(store_id=np.arange(300)) for number in (1, 2, 3)]
    said, pipeline = init(tmp_path, days, "spend")
    assert "give --split-key store_id" in said
    assert "split_key=None" in pipeline


def test_init_leaves_out_what_gives_the_label_away_and_nothing_else(tmp_path):
    rows, chance = day(1), np.random.default_rng(0)
    rows = rows.assign(
        reason=np.where(rows.churned, chance.choice(["price", "moved"], len(rows)), None),
        left_on=np.where(rows.churned, "2026-03-02", None),
        days_unpaid=rows.churned * 30 + chance.random(len(rows)) * 30,
        gross=(rows.spend * 1.19).round(2),
    )
    said = init(tmp_path, [rows], "churned", "--keep=left_on")[0]
    assert "Numbers: tenure, refund, spend, gross\nCategories: segment\nDates: left_on\n" in said
    assert "Left out: reason, since it gives the label away" in said
    assert "Left out: gross, since it gives the label away" in init(tmp_path, [], "spend")[0]
