import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2

from tests.support.data import example, write_records
from tests.support.modules import build, make_job, write_module
from tests.support.runs import Run, cli
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.tf_example import keeping
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import TRAINING_RECORD, TrainingRecord
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.storage import Store
from tfx_convoy.training.model import schema

MODULE = """
    CONTEXT = {"x": SPEC["x"], "label": SPEC["label"]}
    LISTS = {"clicks": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)}
    SPEC = CONTEXT | LISTS

    def model_fn(context):
        x, clicks = keras.Input((4,), name="x"), keras.Input((None,), dtype="int64", name="clicks")
        seen = keras.layers.Embedding(6, 3, mask_zero=True)(clicks)
        both = keras.layers.Concatenate()([x, keras.layers.GlobalAveragePooling1D()(seen)])
        model = keras.Model({"x": x, "clicks": clicks}, keras.layers.Dense(1, "sigmoid")(both))
        return compiled(model, keras.optimizers.SGD(0.5))
"""
PAIR = MODULE + "    feature_spec_fn = lambda: (CONTEXT, LISTS)"


def sequence(context, **lists):
    message = tf.train.SequenceExample.FromString(example(**context))
    for name, steps in lists.items():
        for step in steps:
            one = tf.train.Example.FromString(example(step=step)).features.feature["step"]
            message.feature_lists.feature_list[name].feature.append(one)
    return message.SerializeToString()


def sessions(rows):
    return [
        sequence({"x": r["x"], "label": r["label"]}, clicks=r["tokens"][r["tokens"] > 0])
        for r in rows
    ]


def test_two_workers_train_evaluate_and_serve_what_keras_does(tmp_path, data):
    rows, module = data.train[:12], write_module(tmp_path, MODULE)
    file = write_records(tmp_path / "sessions", records := sessions(rows))
    run = Run(tmp_path, data, module=module, train=file, eval=file, steps=5, global_batch_size=12)
    run.train()

    exec(module.read_text(), plain := {})
    keras.utils.set_random_seed(0)
    model = plain["model_fn"](None)
    x, clicks, y = (np.array([row[key] for row in rows]) for key in ("x", "tokens", "label"))
    inputs = {"x": x.astype("float32"), "clicks": clicks}
    model.fit(inputs, y, batch_size=12, epochs=5, verbose=0)
    assert run.status()["metrics"]["loss"] == pytest.approx(model.evaluate(inputs, y), rel=1e-5)
    with SessionModel(run.dir / "model") as served:
        for answers in (served.predict(records), served.run(inputs, "serving_features")):
            np.testing.assert_allclose(answers["outputs"], model(inputs), atol=1e-5)
        with pytest.raises(tf.errors.OpError, match="clicks must be a feature list"):
            served.predict([example(x=x[0], clicks=[1, 2])])
    assert "serving_features gives the same" in cli("verify", run.dir / "model", "--examples", file)
    record = Store(str(run.dir / "model")).read_document(TRAINING_RECORD, TrainingRecord)
    assert record.features == ["clicks", "x"]


def test_a_schemas_feature_lists_parse_as_tfx_decodes_them():
    from tfx_bsl.tfxio import tensor_representation_util, tf_sequence_example_record

    records = [sequence({"user": 3}, items=[[1, 2], [3]]), sequence({"user": 4}, items=[[5]])]
    lists = {"feature": [{"name": "items", "type": "INT"}]}
    features = [{"name": "user", "type": "INT"}]
    features += [{"name": "##SEQUENCE##", "type": "STRUCT", "struct_domain": lists}]
    plain, stated = (schema_pb2.Schema(feature=features) for _ in range(2))
    theirs = tf_sequence_example_record.TFSequenceExampleBeamRecord("test", ["t"], plain)
    tensor_representation_util.SetTensorRepresentationsInSchema(
        stated, theirs.TensorRepresentations()
    )
    for each, name in ((plain, "items"), (stated, "##SEQUENCE##.items")):
        parsed = feature_lists.parse(tf.constant(records), schema.feature_spec(each))
        assert parsed.keys() == {"user", name}
        assert parsed[name].to_list() == [[[1, 2], [3]], [[5]]]


def test_a_label_in_a_feature_list_stays_out_of_requests():
    record = sequence({"x": 1.0}, clicks=[1], label=[0])
    kept = keeping(record, {"x", "clicks"}.__contains__)
    assert tf.train.SequenceExample.FromString(kept) == tf.train.SequenceExample.FromString(
        sequence({"x": 1.0}, clicks=[1])
    )


@pytest.mark.parametrize(
    ("module", "first", "later", "message"),
    [
        (PAIR, "plain", None, "record 1 of .* clicks must be a feature list"),
        (MODULE, "lists", "plain", "record 41 of .* clicks must be a feature list"),
        (MODULE, "plain", "lists", "has clicks as a feature list .* the first training records"),
        (MODULE, "none", "lists", "return the context's spec and the feature lists' spec"),
        (
            MODULE + "    SPEC['clicks'] = tf.io.FixedLenFeature([], tf.int64, 0)",
            "lists",
            None,
            "which a FixedLenFeature cannot read",
        ),
    ],
)
def test_records_of_another_kind_are_refused(tmp_path, data, module, first, later, message):
    context = {"x": np.ones(4), "label": 1}
    kinds = {"lists": sequence(context, clicks=[1]), "plain": example(**context, clicks=[1])}
    kinds["none"] = sequence(context)
    records = [kinds[first]] * 40 + [kinds[later or first]]
    job = make_job(tmp_path, data, module, write_records(tmp_path / "rows", records))
    with pytest.raises(InputError, match=message):
        build(job).features.check_records(records, "rows", 0)


def test_a_feature_that_no_sampled_record_has_is_pointed_out(tmp_path, data):
    changes = """
        SPEC["tags"] = tf.io.RaggedFeature(tf.int64, "tagz")
        SPEC["weight"] = tf.io.FixedLenFeature([], tf.float32, 1.0)
        def inputs_fn(f):
            tags = tf.cast(tf.reduce_sum(f["tags"], 1), tf.float32)
            return f["x"] * (f["weight"] + tags)[:, None]
    """
    lacking = write_records(tmp_path / "eval", [example(x=np.ones(4), label=1)])
    job, notices = make_job(tmp_path, data, changes), []
    build(job.model_copy(update={"eval_files": find_data_files("eval", [str(lacking)])}), notices)
    assert notices == [
        "The first records have no tagz; defaults stand in for them.",
        "WARNING: The first eval records have no weight, unlike those of training.",
    ]
