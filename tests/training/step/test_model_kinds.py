"""Each way of writing a model trains, and its export answers as the trained model does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tests.support.modules import Stepper, make_job
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.training.step.seeds import Seeds

KINDS = {
    "sequential": """
        layers = [keras.Input((4,)), keras.layers.Dense(1, activation="sigmoid")]
        model_fn = lambda context: compiled(keras.Sequential(layers))
    """,
    "sequential without an input": """
        model_fn = lambda context: compiled(keras.Sequential([keras.layers.Dense(1, "sigmoid")]))
    """,
    "subclass": """
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = keras.layers.Dense(1, "sigmoid")
            def call(self, features):
                return self.dense(features["x"])
        model_fn = lambda context: compiled(Net())
    """,
    "inputs_fn with a table": """
        SPEC["city"] = tf.io.FixedLenFeature([], tf.string)
        LOOKUP = keras.layers.StringLookup(vocabulary=["oslo", "lima"])
        def inputs_fn(features):
            return features["x"] + tf.cast(LOOKUP(features["city"]), tf.float32)[:, None] / 9
    """,
    "list of inputs and a variable-length one": """
        SPEC["tokens"] = tf.io.VarLenFeature(tf.int64)
        inputs_fn = lambda features: [features["x"], tf.sparse.to_dense(features["tokens"])]
        def model_fn(context):
            x, tokens = keras.Input((4,)), keras.Input((None,), dtype="int64")
            text = keras.layers.Embedding(6, 2, mask_zero=True)(tokens)
            text = keras.layers.GRU(2, dropout=0.1)(text)
            both = keras.layers.Concatenate()([x, text])
            return compiled(keras.Model([x, tokens], keras.layers.Dense(1, "sigmoid")(both)))
    """,
    "own compute_loss": """
        class Own(keras.Sequential):
            def compute_loss(self, x, y, y_pred, sample_weight=None):
                return tf.reduce_mean((y_pred[:, 0] - tf.cast(y, tf.float32)) ** 2)
        def model_fn(context):
            model = Own([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
            model.compile("adam")
            return model
    """,
    "list of outputs, one without a loss": """
        def model_fn(context):
            x = keras.Input((4,), name="x")
            outputs = [keras.layers.Dense(1, "sigmoid", name="outputs")(x), x * 2]
            model = keras.Model([x], outputs)
            model.compile("adam", ["binary_crossentropy", None])
            return model
    """,
    "jit_compile": "model_fn = lambda context: compiled(network(), jit_compile=True)",
    "accumulation": """
        optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps=2, use_ema=True)
        model_fn = lambda context: compiled(network(), optimizer)
    """,
    "loss scaling": """
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())
        model_fn = lambda context: compiled(network(), optimizer)
    """,
}


@pytest.fixture
def records(data):
    return [example(**row) for row in data.train[:32]]


@pytest.mark.parametrize("kind", KINDS)
def test_trains_and_exports(tmp_path, data, records, kind):
    job, notices = make_job(tmp_path, data, KINDS[kind]), []
    stepper = Stepper(job, records, notices)
    early, late = stepper.run(0, 50), stepper.run(50, 100)
    assert (late.step, late.finite, notices) == (100, True, [])
    assert late.mean_loss < early.mean_loss

    built = stepper.user_model
    stepper.export()
    unlabelled = [
        example(**{k: v for k, v in row.items() if k != "label"}) for row in data.train[:32]
    ]
    with SessionModel(tmp_path / "run/model") as served:
        answers = served.predict(unlabelled)
    expected = built.model(built.features.parse(tf.constant(records))[0])
    np.testing.assert_allclose(answers["outputs"], keras.tree.flatten(expected)[0], rtol=1e-5)


def test_a_stop_ends_a_call_after_one_step(tmp_path, data, records):
    result = Stepper(make_job(tmp_path, data), records, []).run(5, 100, stop=True)
    assert (result.step, result.stop) == (6, True)


def test_randomness_that_cannot_resume_is_pointed_out(tmp_path, data, records):
    changes = """
        noise = keras.layers.Lambda(lambda x: x + tf.random.gamma(tf.shape(x), 2.0))
        model_fn = lambda c: compiled(keras.Sequential([keras.Input((4,)), noise, network()]))
    """
    notices = []
    Stepper(make_job(tmp_path, data, changes), records, notices)
    assert "tf.random (RandomGamma)" in notices[0]


def test_an_optimizer_that_xla_cannot_compile_still_runs(tmp_path, data, records):
    changes = """
        rate = lambda: tf.reshape(tf.numpy_function(lambda x: x, [0.01], tf.float32), [])
        layers = [network(), *(keras.layers.Dense(1) for _ in range(5))]
        model_fn = lambda context: compiled(keras.Sequential(layers), keras.optimizers.SGD(rate))
    """
    notices = []
    assert Stepper(make_job(tmp_path, data, changes), records, notices).run(0, 3).step == 3


def test_masks_follow_from_the_seed_and_the_step():
    dropout = keras.layers.Dropout(0.5, seed=3)
    model = keras.Sequential([keras.Input((200,)), dropout])
    seeds = [Seeds([(dropout.seed_generator.state.value, 3)], seed) for seed in (0, 1)]

    def masks(own, step):
        own.set_for(step)
        return [model(np.ones((1, 200)), training=True).numpy().tobytes() for _ in range(2)]

    drawn = [mask for own in seeds for step in (0, 1) for mask in masks(own, step)]
    assert len(set(drawn)) == 8
    assert masks(seeds[0], 0) == drawn[:2]


def test_a_model_that_keras_cannot_save_is_still_exported(tmp_path, data, records):
    changes = """
        class Opaque(keras.layers.Dense):
            def get_config(self):
                raise NotImplementedError("no config")
        model_fn = lambda context: compiled(keras.Sequential([keras.Input((4,)), Opaque(1)]))
    """
    notices = []
    Stepper(make_job(tmp_path, data, changes), records, notices).export()
    assert notices == ["No model.keras was written: NotImplementedError: no config"]
    assert (tmp_path / "run/result.json").exists()


DEEP = """
    def model_fn(context):
        kinds = [lambda: keras.layers.Dense(4, "relu"), keras.layers.LayerNormalization] * 8
        layers = [keras.Input((4,)), *(kind() for kind in kinds), EXTRA, keras.layers.Dense(2)]
        model = keras.Sequential(layers)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model
"""


def test_a_long_dense_model_is_compiled_and_a_bad_label_is_still_named(tmp_path, data, records):
    changes = DEEP.replace("EXTRA", "keras.layers.Identity()")
    bad = [*records[1:], example(**data.train[0] | {"label": 2})]
    stepper = Stepper(make_job(tmp_path, data, changes), bad, [])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"2 classes, .*\[0\] \[2\]"):
        stepper.run(0, 1)


def test_a_model_that_looks_things_up_is_not_compiled(tmp_path, data, records):
    changes = DEEP.replace("EXTRA", "keras.layers.Lambda(lambda x: tf.gather(x, [0, 1], axis=1))")
    bad = [*records[1:], example(**data.train[0] | {"label": 2})]
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 2"):
        Stepper(make_job(tmp_path, data, changes), bad, []).run(0, 1)


def test_an_optimizer_that_xla_can_compile_is_compiled(tmp_path, data, records):
    changes = """
        layers = [network(), *(keras.layers.Dense(1) for _ in range(5))]
        model_fn = lambda c: compiled(keras.Sequential(layers), keras.optimizers.SGD(lambda: 0.01))
    """
    notices = []
    assert Stepper(make_job(tmp_path, data, changes), records, notices).run(0, 3).step == 3
    assert notices == []
