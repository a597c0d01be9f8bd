"""Parquet that stays in columns gives the batches that TensorFlow parses from the same rows."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from tests.data.packing import order_for
from tfx_convoy.config.data_files import DataFile
from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.data.layout import layout_for
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.data.packing import parts
from tfx_convoy.data.packing.orders import carry_out
from tfx_convoy.errors import StorageError
from tfx_convoy.run import rundir
from tfx_convoy.training.model.features import keys_read_by

Fixed, Ragged, Varying = tf.io.FixedLenFeature, tf.io.RaggedFeature, tf.io.VarLenFeature
NUMBERS = {
    "id": Fixed([], tf.int64),
    "grid": Fixed([2, 2], tf.float32),
    "gapped": Fixed([1], tf.int64, [-7]),
    "absent": Fixed([2], tf.float32, [1, 2]),
}
ALL = NUMBERS | {
    "title": Fixed([], tf.string, "none\0"),
    "pair": Fixed([2], tf.string),
    "seen": Ragged(tf.int64),
    "renamed": Ragged(tf.float32, "scores", row_splits_dtype=tf.int64),
    "words": Varying(tf.string),
    "rare": Varying(tf.int64),
    "rare words": Ragged(tf.string),
}
BATCH = 12


def table(rows, seed):
    chance = np.random.default_rng(seed)

    def lists(make, most):
        return [[make() for _ in range(chance.integers(most))] for _ in range(rows)]

    def word():
        return chance.bytes(chance.integers(200)) + b"\0" * chance.integers(2)

    return pa.table(
        {
            "id": chance.integers(-(2**63), 2**63, rows) >> chance.integers(64, size=rows),
            "grid": chance.normal(size=(rows, 2, 2)).tolist(),
            "gapped": pa.array(np.arange(rows), mask=chance.random(rows) < 0.3),
            "title": pa.array([word() for _ in range(rows)], mask=chance.random(rows) < 0.3),
            "pair": [[word(), b""] for _ in range(rows)],
            "seen": lists(lambda: chance.integers(10**6), 90),
            "scores": lists(chance.normal, 4),
            "words": lists(word, 4),
            "rare": [[n] if n % 97 == 0 else None for n in range(rows)],
            "rare words": [[""] if n % 97 == 0 else [] for n in range(rows)],
        }
    )


def packed(folder, tables, spec, in_columns):
    """`in_columns` tells for each table how it is packed."""
    run, files, manifests = rundir.RunDirectory(str(folder / f"run-{in_columns}")), [], []
    for place, (each, is_in_columns) in enumerate(zip(tables, in_columns, strict=True)):
        pq.write_table(each, file := folder / f"{place}.parquet")
        files += DataFile.matching(str(file))
        layout = layout_for(spec) if is_in_columns else None
        changes = {"folder": rundir.pack_folder("train", place), "layout": layout}
        order = order_for(file, run.root, wanted=keys_read_by(spec)).model_copy(update=changes)
        manifests.append(carry_out(order).result())
    return PackedSplit(run, "train", files, manifests), manifests


def feed_for(spec, slots):
    features = SimpleNamespace(
        spec=spec,
        only_picks=True,
        read=lambda records: tf.io.parse_example(records, spec),
        for_training=lambda features: (features,),
        with_rows_told=lambda batch, _: batch,
    )
    return RecordFeed(features, slots)


def plain(batch):
    flat = tf.nest.flatten(batch, expand_composites=True)
    return [(each.dtype, each.shape, each.numpy().tolist()) for each in flat]


@pytest.mark.parametrize("spec", [NUMBERS, ALL], ids=["numbers", "all"])
@pytest.mark.parametrize(("span", "first_step"), [(10 * BATCH, 0), (3 * BATCH, 57), (1200, 3)])
def test_the_batches_are_those_of_the_same_rows_as_records(
    tmp_path, monkeypatch, spec, span, first_step
):
    monkeypatch.setattr(parts, "_PART_BYTES", 9000)
    monkeypatch.setattr(parts, "_PART_RECORDS", 150)
    monkeypatch.setattr("tfx_convoy.data.parquet.file._BATCH_ROWS", 70)
    tables, found = [table(401, 0), table(1, 0)[:0], table(100, 1)], []
    order = DataOrder(501, BATCH, span, seed=5)
    for in_columns in ([0, 0, 0], [1, 1, 1], [1, 0, 0]):
        data, manifests = packed(tmp_path, tables, spec, in_columns)
        assert bool(data.layout) == all(in_columns)
        feed = feed_for(spec, range(3, 8))
        iterator = feed.start(data, order, first_step)
        assert tf.type_spec_from_value(iterator) == feed.iterator_spec
        cuts = [(each.part_records, each.record_bytes) for each in manifests]
        batches = [plain(next(iterator)) for _ in range(100)]
        found.append((cuts, data.read(np.arange(501)[::-3]).tolist(), batches))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("item", [Fixed([], tf.int64), Fixed([2], tf.int64, [0, 0])])
def test_a_file_with_a_row_that_does_not_fit_is_left_to_the_check_of_records(tmp_path, item):
    data, _ = packed(tmp_path, [table(50, 0)], {"gapped": item}, [1])
    assert data.layout is None
    with pytest.raises(tf.errors.InvalidArgumentError, match="gapped"):
        tf.io.parse_example(data.read(np.arange(50)), {"gapped": item})


@pytest.mark.parametrize(
    "item",
    [
        tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
        Ragged(tf.int64, partitions=[Ragged.UniformRowLength(2)]),
        tf.io.SparseFeature("seen", "scores", tf.float32, 9),
        Ragged(tf.int64, "id"),
    ],
)
def test_other_features_are_left_to_tensorflows_parser(item):
    assert layout_for(NUMBERS | {"other": item}) is None


def test_damage_to_a_page_is_caught(tmp_path):
    data, _ = packed(tmp_path, [table(50, 0)], ALL, [1])
    (part,) = tmp_path.glob("run*/data/train/*/part-*")
    content = bytearray(part.read_bytes())
    content[len(content) // 2] ^= 1
    part.write_bytes(content)
    with pytest.raises(StorageError, match="is damaged; the next start packs it"):
        data.read(np.arange(50))
