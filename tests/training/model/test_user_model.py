import pytest

from tests.support.data import example, write_records
from tests.support.modules import build, make_job
from tfx_convoy.errors import InputError

OWN_STEP = """
class Own(keras.Sequential):
    def train_step(self, data): ...
model_fn = lambda context: compiled(Own([keras.layers.Dense(1)]))
"""
TWO_OUTPUTS = """
def model_fn(context):
    x = keras.Input((4,), name="x")
    return compiled(keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in "ab"]))
"""
KERAS_2 = """
import tf_keras
model_fn = lambda context: compiled(tf_keras.Sequential([tf_keras.layers.Dense(1)]))
"""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("del model_fn", "has no model_fn; define"),
        ("run_fn = model_fn; del model_fn", "has no model_fn"),
        ("callbacks_fn = lambda _: keras.callbacks.History()", "returned History; return a list"),
        ("del feature_spec_fn", "define feature_spec_fn"),
        ("feature_spec_fn = list", "feature_spec_fn returned list"),
        ("model_fn = lambda context: None", "returned NoneType; return a keras.Model"),
        ("model_fn = lambda context: network()", "not compiled; call model.compile"),
        (KERAS_2, "Keras 2"),
        (OWN_STEP, "train_step returned NoneType; return a dict"),
        ("model_fn = lambda context: compiled(network(), run_eagerly=True)", "remove run_eagerly"),
        ("model_fn = lambda context: compiled(network('z'))", "input z is not in the data.* has x"),
        ("model_fn = lambda context: compiled(network('label'))", "must not see"),
        ("del SPEC['label']", "label is not in the feature spec, which has x"),
        ("SPEC['label'] = tf.io.VarLenFeature(tf.int64)", "needs a number in every record"),
        ("SPEC['x'] = tf.io.FixedLenFeature([5], tf.float32)", "record 1 of .*train-0.* Key: x"),
        (
            "SPEC['z'] = SPEC['x']; model_fn = lambda context: compiled(network('z'))",
            "has no z, only amount, city, id, label",
        ),
        (TWO_OUTPUTS, "outputs are a, b, but the label key is label"),
        ("inputs_fn = lambda features: features['x'][:, :3]", "cannot train: ValueError"),
        ("import sys; sys.exit(4)", "SystemExit: 4"),
    ],
)
def test_a_wrong_module_gets_its_cause(tmp_path, data, changes, message):
    with pytest.raises(InputError, match=message):
        build(make_job(tmp_path, data, changes))


@pytest.mark.parametrize("spec", ["", "SPEC['Label'] = tf.io.FixedLenFeature([], tf.int64, 0)"])
def test_a_label_that_is_not_in_the_data_lists_what_is(tmp_path, data, spec):
    with pytest.raises(InputError, match=r"label Label is not in the data, which has amount, city"):
        build(make_job(tmp_path, data, spec, label_key="Label"))


def test_a_traceback_begins_in_the_users_code(tmp_path, data):
    changes = "def inputs_fn(features):\n    return features['typo']"
    with pytest.raises(InputError) as caught:
        build(make_job(tmp_path, data, changes))
    assert "return features['typo']" in str(caught.value)
    assert "tfx_convoy" not in str(caught.value)


def test_a_record_that_does_not_parse_is_found_by_number(tmp_path, data):
    features = build(make_job(tmp_path, data)).features
    records = [example(**row) for row in data.train]
    records[137] = b"\xff not a message"
    with pytest.raises(InputError, match=r"record 1138 of some/file is not a tf\.Example"):
        features.check_records(records, "some/file", 1000)


def test_no_training_records(tmp_path, data):
    with pytest.raises(InputError, match=r"train split is empty: no records in .*nothing"):
        build(make_job(tmp_path, data, train=write_records(tmp_path / "nothing", [])))


def test_an_input_that_only_ever_gets_its_default_is_pointed_out(tmp_path, data):
    changes = """
        SPEC["z"] = tf.io.FixedLenFeature([4], tf.float32, [0] * 4)
        model_fn = lambda context: compiled(network("z"))
    """
    notices = []
    build(make_job(tmp_path, data, changes), notices)
    assert notices == ["The first records have no z; defaults stand in for them."]


def test_the_context(tmp_path, data):
    changes = """
        def model_fn(context):
            global given
            given = context
            return compiled(network())
    """
    job = make_job(tmp_path, data, changes, custom_config={"a": [1]}, hyperparameters={"b": 2})
    context = build(job).module.given
    assert (context.custom_config, context.hyperparameters) == ({"a": [1]}, {"b": 2})
    assert set(context.feature_spec) == {"x", "label"}
    assert (context.global_batch_size, context.replica_count) == (8, 1)


def test_workers_run_the_copy_taken_at_the_start(tmp_path, data):
    (tmp_path / "helpers_under_test").mkdir()
    (tmp_path / "helpers_under_test/__init__.py").write_text("from . import sizes")
    (tmp_path / "helpers_under_test/sizes.py").write_text("UNITS = 3")
    job = make_job(tmp_path, data, "from helpers_under_test import sizes")
    for file in tmp_path.rglob("*.py"):
        file.write_text("raise RuntimeError('edited since')")
    module = build(job).module
    assert module.sizes.UNITS == 3
    assert module.__file__ == str(tmp_path / "module_under_test.py")
