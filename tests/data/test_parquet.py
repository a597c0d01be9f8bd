import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.data.packing import order_for
from tests.data.tables import examples_of
from tests.support.modules import build, make_job, write_module
from tests.support.runs import Run
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.data.packing.orders import carry_out
from tfx_convoy.data.parquet import columns
from tfx_convoy.data.parquet.examples import encode
from tfx_convoy.data.sources.registry import source_of
from tfx_convoy.errors import InputError
from tfx_convoy.serving.requests import values_in
from tfx_convoy.storage import Store

NO_SPEC = "del feature_spec_fn"
NOON = datetime.datetime(2026, 1, 31, 12, 0, 5, 900_000, datetime.UTC)
SECONDS = int(NOON.timestamp())


def written(path, table=None, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table or pa.table(arrays), path, row_group_size=50)
    return path


def read(path, **wanted):
    batches = source_of(str(path)).read(str(path), wanted, len)
    return [values_in(record) for batch in batches for record in batch]


def as_table(rows, *names):
    return pa.table({name: [row[name] for row in rows] for name in names})


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "i": st.none() | st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20),
                "f": st.none() | st.lists(st.floats(width=32, allow_nan=False), max_size=40),
                "\u00e9": st.none() | st.lists(st.binary(max_size=200), max_size=3),
            }
        ),
        min_size=2,
        max_size=6,
    )
)
def test_protobuf_reads_back_what_the_encoder_is_given(rows):
    kinds = {"i": pa.int64(), "f": pa.float32(), "\u00e9": pa.large_binary()}
    schema = pa.schema({name: pa.list_(kind) for name, kind in kinds.items()})
    batch = pa.RecordBatch.from_pylist(rows, schema).slice(1)
    records = encode(columns.leaves_of(batch), batch.num_rows)
    assert list(map(values_in, records)) == [{k: v for k, v in r.items() if v} for r in rows[1:]]


@pytest.mark.parametrize(
    ("array", "wanted", "expected"),
    [
        (pa.array([0, None, -3], pa.int8()), "int64", [[0], None, [-3]]),
        (pa.array([0.0, None, 1.5]), "float32", [[0], None, [1.5]]),
        (pa.array([False, None, True]), "int64", [[0], None, [1]]),
        (pa.array(["", None, "\u00e9"]), "string", [[b""], None, ["\u00e9".encode()]]),
        (pa.array(["b", None, "b"]).dictionary_encode(), "string", [[b"b"], None, [b"b"]]),
        (pa.array([decimal.Decimal("0.00"), decimal.Decimal("-1.25")]), "float32", [[0], [-1.25]]),
        (pa.array([2**53 + 1], pa.decimal128(38, 0)), "int64", [[2**53 + 1]]),
        (pa.array([2**64 - 1], pa.uint64()), "int64", [[-1]]),
        (pa.array([2.0, None]), "int64", [[2], None]),
        (pa.array([16777217]), "string", [[b"16777217"]]),
        (pa.array([NOON, None], pa.timestamp("ns", "Asia/Tokyo")), "int64", [[SECONDS], None]),
        (pa.array([NOON], pa.timestamp("ms")), "string", [[b"2026-01-31 12:00:05"]]),
        (pa.array([datetime.date(1969, 12, 31)]), "int64", [[-86_400]]),
        (pa.array([datetime.time(1, 2)]), "int64", [[3720]]),
        (pa.array([[0, 1], [], None]), "int64", [[0, 1], None, None]),
        (pa.array([[[1], [2, 3]], [None]]), "int64", [[1, 2, 3], None]),
        (pa.array([["a", None]]), "string", [[b"a", b""]]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)), "float32", [[1, 2], [3, 4]]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_each_type_of_column(tmp_path, array, wanted, expected):
    assert [row.get("c") for row in read(written(tmp_path / "a", c=array), c=wanted)] == expected


def test_structs_and_maps_are_columns_of_their_fields(tmp_path):
    seen = pa.array([[{"id": 1, "at": 0.5}, {"id": 2}], None])
    tags = pa.array([None, [("k", 7)]], pa.map_(pa.string(), pa.int8()))
    file = written(tmp_path / "a", user=[{"age": 0}, None], seen=seen, tags=tags)
    wanted = dict.fromkeys(["user.age", "seen.id", "tags.value"], "int64") | {"seen.at": "float32"}
    first, second = read(file, **wanted)
    assert first.pop("seen.at") == pytest.approx([0.5, math.nan], nan_ok=True)
    assert (first, second) == ({"user.age": [0], "seen.id": [1, 2]}, {"tags.value": [7]})


@pytest.mark.parametrize("array", [[1.5], ["a"], [[1, None]], [decimal.Decimal("0.5")]], ids=str)
def test_no_value_becomes_another(tmp_path, array):
    with pytest.raises(InputError, match=r"c in .* cannot be read as int64"):
        read(written(tmp_path / "a", c=array), c="int64")


def test_a_partitioned_folder_as_spark_leaves_it(tmp_path):
    table = pa.table({"x": [1, 2, 3], "day": [7, 7, 8], "city": ["a/b c", None, "007"]})
    pq.write_to_dataset(table, tmp_path / "t", ["day", "city"])
    (tmp_path / "t/_SUCCESS").touch()
    (tmp_path / "t/day=8/city=007/_committed_1").write_text("{}")
    for pattern in ("t", "t/day=*"):
        files = find_data_files("train", [f"{tmp_path}/{pattern}"])
        rows = [row for f in files for row in read(f.url, x="int64", day="int64", city="string")]
        assert rows == [
            {"x": [2], "day": [7]},
            {"x": [1], "day": [7], "city": [b"a/b c"]},
            {"x": [3], "day": [8], "city": [b"007"]},
        ]
    (tmp_path / "t/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta Lake table"):
        find_data_files("train", [f"{tmp_path}/t"])


def test_a_column_that_is_not_in_use_is_not_read_and_damage_to_one_in_use_is_named(tmp_path):
    file = written(tmp_path / "a", x=range(100), notes=[f"note {n}" for n in range(100)])
    before = carry_out(order_for(file, tmp_path / "1", wanted={"x": "int64"})).result()
    chunk, content = pq.read_metadata(file).row_group(1).column(1), bytearray(file.read_bytes())
    start, size = chunk.dictionary_page_offset, chunk.total_compressed_size
    content[start : start + size] = b"\xff" * size
    file.write_bytes(content)
    after = carry_out(order_for(file, tmp_path / "2", wanted={"x": "int64"})).result()
    assert (after.source_sha256, after.part_records) == (before.source_sha256, [100])
    with pytest.raises(InputError, match=f"{file} is not a Parquet file, or is damaged"):
        read(file, notes="string")


def test_the_spec_follows_from_all_the_files(tmp_path, data):
    common = {"x": [[0.0] * 4] * 2, "label": [0, 1], "image": [[[1, 2]] * 3] * 2}
    written(tmp_path / "t/a", **common, age=[1, 2], city=["a", "b"], ids=[[1], [2]], fee=[1, 2])
    written(tmp_path / "t/b", **common, age=[1, None], ids=[[], [2]], fee=[0.5, 2])
    assert build(make_job(tmp_path, data, NO_SPEC, tmp_path / "t")).context.feature_spec == {
        "x": tf.io.FixedLenFeature([4], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
        "image": tf.io.FixedLenFeature([3, 2], tf.int64),
        "age": tf.io.VarLenFeature(tf.int64),
        "city": tf.io.FixedLenFeature([], tf.string, ""),
        "ids": tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64),
        "fee": tf.io.FixedLenFeature([], tf.float32),
    }


@pytest.mark.parametrize(
    ("changes", "arrays", "message"),
    [
        (NO_SPEC, {"x": [1.0, None], "label": [0, 1]}, "x has nulls.* default_value"),
        (NO_SPEC, {"x": [[1.0], [1.0, 2.0]], "label": [0, 1]}, "x has lists that differ"),
        ("", {"X": [[1.0] * 4], "label": [0]}, "feature x is not in the data, which has X, label"),
        (NO_SPEC, {"x": [[1.0] * 4] * 2, "label": [0, None]}, "record 2 of .* has no label"),
    ],
)
def test_what_the_model_cannot_take_is_named(tmp_path, data, changes, arrays, message):
    with pytest.raises(InputError, match=message):
        build(make_job(tmp_path, data, changes, written(tmp_path / "a", **arrays)))


def test_only_what_inputs_fn_uses_is_wanted(tmp_path, data):
    file = written(tmp_path / "a", as_table(data.train, "x", "label", "city", "tokens"))
    changes = f"{NO_SPEC}\ninputs_fn = lambda features: dict(features.items())['x']"
    wanted = build(make_job(tmp_path, data, changes, file)).features.wanted
    assert wanted == {"x": "float32", "label": "int64"}


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_parquet_on_a_store_trains_and_resumes_as_tfrecords_do(bucket, data, tmp_path):
    store, module = Store(f"{bucket}/warehouse"), write_module(tmp_path, NO_SPEC)
    for name, rows in (("p=0/a", data.train[:190]), ("p=1/a", data.train[190:])):
        table = as_table(rows, "x", "label", "city")
        store.write(name, written(tmp_path / "a", table).read_bytes())
    options = {"eval": None, "steps": 40}
    ours = Run(tmp_path / "1", data, module=module, train=store.root, **options)
    ours.train(steps=20)
    assert "Resuming from step 20" in ours.train()
    theirs = Run(tmp_path / "2", data, module=write_module(tmp_path), **options)
    theirs.train()
    assert ours.model_bits() == theirs.model_bits()


def test_a_pipeline_reads_it_as_it_does_the_same_csv_and_keeps_each_zero(tmp_path):
    (tmp_path / "a.csv").write_text("n,Fee,day,city\n0,0,2026-01-31,\n,1.5,,NA\n7,,2026-02-01,b\n")
    days = [datetime.date(2026, 1, 31), None, datetime.date(2026, 2, 1)]
    arrays = {"n": [0, None, 7], "Fee": [0.0, 1.5, np.nan], "day": days, "city": [None, "NA", "b"]}
    found = [*map(examples_of, [tmp_path / "a.csv", written(tmp_path / "a", **arrays)])]
    assert found[0] == found[1]
    first = {"n": [0], "Fee": [0], "day": [b"2026-01-31"], "city": []}
    assert found[1][0][1] == first
