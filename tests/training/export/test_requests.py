"""What an exported model asks of its clients, and what it tells of its data."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example, write_records
from tests.support.modules import Stepper, make_job
from tfx_convoy.config.spec import PinnedInput
from tfx_convoy.data.sources import feature_lists, made_up
from tfx_convoy.run.training_record import NO_VALUE, TRAINING_RECORD, TrainingRecord
from tfx_convoy.serving import requests
from tfx_convoy.serving.check import check_model
from tfx_convoy.serving.options import Demands
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store
from tfx_convoy.training.export.named_inputs import NamedInputs

SUBCLASS = """
    SPEC["ids"] = tf.io.RaggedFeature(tf.int64)
    SPEC["city"] = tf.io.FixedLenFeature([], tf.string)
    SPEC["weight"] = tf.io.FixedLenFeature([], tf.float32, 2.5)
    SPEC["amount"] = tf.io.FixedLenFeature([], tf.float32)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(1, activation="sigmoid")
        def call(self, f):
            ids = tf.reduce_sum(tf.cast(f["ids"], tf.float32) + 1, 1) / 9
            letters = tf.cast(tf.strings.length(f["city"]), tf.float32) / 9
            return self.head(f["x"] * (ids + letters + f["weight"])[:, None] / 9)

    model_fn = lambda context: compiled(Net())
"""
ROWS = [
    {"x": [1.25, 2.25, 3.25, 4.25], "ids": [0, -1, 77], "city": "secret", "weight": 0.75},
    {"x": [0.25, 0.75, 5.25, 6.25], "city": "hidden"},
]


@pytest.fixture(scope="module")
def job(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("subclass")
    records = [example(**row, amount=1.0, label=1) for row in ROWS]
    job = make_job(folder, data, SUBCLASS, write_records(folder / "train", records))
    Stepper(job, records, []).export()
    return job


def test_ragged_optional_and_unused_features(job):
    records = [example(**row) for row in ROWS]
    with SessionModel(f"{job.run_dir}/model") as model:
        expected, signature = model.predict(records)["outputs"], model.signature("serving_features")
        assert set(signature.inputs) == {"x", "ids", "city", "weight"}
        assert set(signature.defaults) == {"ids", "weight"}
        np.testing.assert_allclose(model.predict(records, "serving_features")["outputs"], expected)
        alone = {name: [value] for name, value in ROWS[0].items()}
        np.testing.assert_allclose(
            model.run(alone, "serving_features")["outputs"], expected[:1], 1e-6
        )
        fewer = {name: [value] * 3 for name, value in ROWS[1].items()}
        np.testing.assert_allclose(
            model.run(fewer, "serving_features")["outputs"], expected[[1] * 3], 1e-6
        )


def test_an_input_of_the_base_model_is_still_taken(job, tmp_path):
    module = tf.Module()
    module.serve = tf.function(lambda amount: amount, [tf.TensorSpec([None], name="amount")])
    tf.saved_model.save(module, str(tmp_path / "base"), {"serving_features": module.serve})
    changes = {"run_dir": str(tmp_path), "base_model": PinnedInput.of("", f"{tmp_path}/base")}
    records = [example(**row, amount=1.0, label=1) for row in ROWS]
    Stepper(job.model_copy(update=changes), records, []).export()
    with SessionModel(tmp_path / "model") as model:
        row = {name: [value] for name, value in ROWS[0].items()}
        answers = [model.run(row | more, "serving_features") for more in ({}, {"amount": [3.0]})]
    assert answers[0]["outputs"] == answers[1]["outputs"]


def test_a_feature_list_by_name_is_what_parsing_gives():
    steps = [[[1, 2], [], [3]], [[4]], []]
    lists = [[{"int64_list": {"value": step}} for step in row] for row in steps]
    messages = ({"feature_list": {"ids": {"feature": row}}} for row in lists)
    records = [tf.train.SequenceExample(feature_lists=m).SerializeToString() for m in messages]
    spec = {"ids": feature_lists.as_list("ids", tf.io.RaggedFeature(tf.int64))}
    padded = tf.ragged.constant(steps, tf.int64).to_tensor(NO_VALUE["int64"])
    named = NamedInputs(spec, {}).parse([padded])["ids"]
    assert named.to_list() == feature_lists.parse(records, spec)["ids"].to_list() == steps


def test_no_value_of_the_data_travels_with_the_model(job, tmp_path):
    folder = Store(f"{job.run_dir}/model")
    warmup = tmp_path / "assets.extra/tf_serving_warmup_requests"
    warmup.parent.mkdir()
    files, options = [job.train_files[0].url], {"label_keys": [], "served": None}
    verdict = check_model(folder.root, files, **options, demands=Demands(), warmup_file=str(warmup))
    assert (verdict.refusals, "it answers as it did in training" in verdict.passed) == ([], True)
    records = folder.read_document(TRAINING_RECORD, TrainingRecord).examples
    records += [r for w in requests.warmups_in(Store(str(tmp_path))) for r in w.inputs["examples"]]
    shared = {v for record in records for some in requests.values_in(record).values() for v in some}
    real = {b"secret", b"hidden", 77, -1, 0.75, *ROWS[0]["x"], *ROWS[1]["x"]}
    assert (len(records), shared & real) == (5, set())


def test_made_up_text_keeps_its_form_unless_it_is_long_or_binary():
    texts = ["2026-03-09T18:30", "Tom 7", "x" * 40 + " 1", "\x00\x01,"]
    (record,) = made_up.answered([example(t=texts)], [], lambda _: {})
    assert requests.values_in(record)["t"] == [b"1111-11-11T11:11", b"aaa 1", b"a" * 42, b"aaa"]
    assert (
        made_up.answered([example(t=texts)], [], lambda some: {"": tf.io.decode_png(some[0])}) == []
    )
