"""Exports are run by the loader that TF Serving uses."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tests.support.modules import Stepper, make_job, write_module
from tests.support.parity import Pair
from tests.support.runs import Run
from tfx_convoy.serving.session import SessionModel

LISTED = """
SPEC = {{"tokens": {feature}}}
inputs_fn = lambda features: {inputs}
class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.scale = self.add_weight((), "ones")
    def call(self, x):
        scaled = x.with_values(tf.cast(x.values, tf.float32) * self.scale)
        return {{"listed": scaled, "total": {total}(scaled, axis=1)}}
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return tf.reduce_mean(y_pred["total"] ** 2)
def model_fn(context):
    model = Net()
    model.compile(keras.optimizers.SGD(0.001))
    return model
"""
KINDS = {
    "sparse": ("tf.io.VarLenFeature(tf.int64)", "tf.sparse.reduce_sum"),
    "ragged": ("tf.io.RaggedFeature(tf.int64)", "tf.reduce_sum"),
}


def trained(folder, data, changes, **recipe):
    records = [example(**row) for row in data.train[:8]]
    stepper = Stepper(make_job(folder, data, changes, **recipe), records, [])
    stepper.try_export()
    assert stepper.run(0, 3).finite
    stepper.export()
    return stepper.user_model.model, SessionModel(folder / "run/model")


@pytest.mark.parametrize("kind", KINDS)
def test_lists_of_any_length_go_in_and_come_out(tmp_path, data, kind):
    feature, total = KINDS[kind]
    changes = LISTED.format(feature=feature, inputs='features["tokens"]', total=total)
    model, served = trained(tmp_path, data, changes, label_key=None)
    with served:
        answers = served.predict([example(x=[0.0] * 4, tokens=each) for each in ([1, 2], [3])])
    scale = float(model.scale)
    assert scale < 0.9
    np.testing.assert_allclose(answers["listed"], np.array([[1, 2], [3, 0]]) * scale, rtol=1e-6)
    np.testing.assert_allclose(answers["total"], [3 * scale] * 2, rtol=1e-6)
    assert kind == "sparse" or answers["listed_lengths"].tolist() == [2, 1]


def test_a_sparse_keras_input(tmp_path, data):
    changes = """
        SPEC["tokens"] = tf.io.VarLenFeature(tf.int64)
        def inputs_fn(features):
            ids = features["tokens"]
            return tf.sparse.bincount(ids, minlength=6, maxlength=6, axis=-1, weights=None)
        def model_fn(context):
            x = keras.Input((6,), sparse=True, dtype="int64")
            y = keras.layers.Dense(1, "sigmoid")(keras.ops.cast(x, "float32"))
            return compiled(keras.Model(x, y))
    """
    model, served = trained(tmp_path, data, changes)
    with served:
        (answer,) = served.predict([example(x=[0.0] * 4, tokens=[1, 1, 4])])["outputs"]
    kernel, bias = model.get_weights()
    assert answer == pytest.approx(1 / (1 + np.exp(-(2 * kernel[1] + kernel[4] + bias))), 1e-5)


def test_signatures_fn_adds_to_the_default(tmp_path, data):
    changes = """
        def signatures_fn(model, context):
            @tf.function(input_signature=[tf.TensorSpec([None, 4])])
            def doubled(rows):
                return {"twice": 2 * model(rows)}
            return {"doubled": doubled}
    """
    _, served = trained(tmp_path, data, changes)
    with served:
        usual = served.predict([example(x=[1.0] * 4)])["outputs"]
        own = served.run({"rows": np.ones((1, 4), np.float32)}, "doubled")
    assert own["twice"] == pytest.approx(2 * usual)


def test_two_outputs_of_one_layer(tmp_path, data):
    changes = """
        def model_fn(context):
            x, head = keras.Input((4,), name="x"), keras.layers.Dense(1, name="head")
            model = keras.Model(x, [head(x), head(2 * x)])
            model.compile("sgd", ["mse", "mae"])
            return model
    """
    model, served = trained(tmp_path, data, changes, label_key={"head": "label"})
    with served:
        answers = served.predict([example(x=[1.0] * 4)])
    np.testing.assert_allclose([answers[n] for n in sorted(answers)], model(tf.ones([1, 4])), 1e-5)


def test_a_stateful_layer_trains_as_in_fit_and_serves_without_memory(tmp_path, data):
    changes = """
        def model_fn(context):
            x = keras.Input(batch_shape=(context.replica_batch_size, 4), name="x")
            y = keras.layers.SimpleRNN(1, "sigmoid", stateful=True)(keras.layers.Reshape((4, 1))(x))
            return compiled(keras.Model(x, y), "sgd")
    """
    pair = Pair(tmp_path, data, changes)
    assert "WARNING: The records are shuffled, so the stateful layer" in pair.notices[0]
    pair.assert_equal_training()
    pair.stepper.export()
    pair.theirs.layers[-1].reset_state()
    expected = pair.theirs(tf.ones([11, 4]))[:2]
    with SessionModel(tmp_path / "run/model") as served:
        for _ in range(2):
            answers = served.predict([example(x=[1.0] * 4)] * 2)
            np.testing.assert_allclose(answers["outputs"], expected, 1e-5)


MISTAKES = {
    "cannot be exported": """
        def signatures_fn(model, context):
            def own(x):
                return x.typo
            return {"own": tf.function(own, input_signature=[tf.TensorSpec([1])])}
    """,
    "cannot run on this data": """
        def loss(y, p):
            return p + tf.gather([0.0], tf.cast(y, tf.int32) * 5)[:, None]
        def model_fn(context):
            model = network()
            model.compile("sgd", loss)
            return model
    """,
}


@pytest.mark.parametrize("problem", MISTAKES)
def test_a_models_own_error_ends_the_run_at_once_with_its_line(tmp_path, data, problem):
    run = Run(tmp_path, data, module=write_module(tmp_path, MISTAKES[problem]))
    output = run.train(expect=2)
    assert problem in output
    (line,) = (
        each for each in MISTAKES[problem].splitlines() if "typo" in each or "gather" in each
    )
    assert line.strip() in output
    status = run.status()
    assert (status["state"], status["step"], status["restarts"]) == ("failed", 0, 0)
