"""Models that a plain split of the batch would change, against Keras's `fit` on one device."""

import dataclasses
import re
import textwrap

import numpy as np
import pytest

from tests.support.parity import ROWS, Pair

START = """
from keras import layers, ops
import tfx_convoy

SPEC |= {key: tf.io.FixedLenFeature([5], tf.int64) for key in ("tokens", "tags")}
SPEC |= {key: tf.io.FixedLenFeature([1], tf.float32) for key in ("weight", "amount")}
LOSS, METRICS, OPTIMIZER, Net = "binary_crossentropy", None, keras.optimizers.SGD(0.3), keras.Model
middle = lambda hidden: hidden
applying = lambda function: type("Coupled", (layers.Layer,), {"call": lambda _, x: function(x)})()

def model_fn(context):
    x = keras.Input((4,), name="x")
    model = Net(x, layers.Dense(1, "sigmoid", name="head")(middle(layers.Dense(5, "tanh")(x))))
    model.compile(OPTIMIZER, LOSS, metrics=METRICS)
    return model
"""
SPLIT = {
    "a loss of the whole batch": "LOSS = 'dice'",
    "a function of the user's": """
        LOSS = lambda y, p: ops.max(p[:, 0] - ops.cast(y, "float32")) + ops.std(p)
    """,
    "a subclass of a known loss": """
        class Ranked(keras.losses.MeanSquaredError):
            def call(self, y, p):
                return super().call(y, p - ops.mean(p))
        LOSS = Ranked()
    """,
    "compute_loss": """
        class Net(keras.Model):
            def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
                pairs = ops.softplus(y_pred - ops.transpose(y_pred))
                return ops.mean(pairs * ops.cast(y[:, None] < y[None], "float32")) + ops.var(x)
    """,
    "metrics whose state does not add up": """
        class Largest(keras.Metric):
            def __init__(self):
                super().__init__(name="largest")
                self.value = self.add_variable((), "zeros")
            def update_state(self, y, p, sample_weight=None):
                self.value.assign(ops.maximum(self.value, ops.max(p)))
            def result(self):
                return self.value
        def spread(y, p):
            return ops.std(p)
        METRICS = [Largest(), spread, keras.metrics.AUC(name="auc")]
    """,
    "a loss with a variable of its own": """
        running = tf.Variable(0.0)
        def LOSS(y, p):
            running.assign(0.5 * running + ops.mean(p))
            return ops.square(p[:, 0] - ops.cast(y, "float32")) * (1 + running)
    """,
    "all_gather in a layer": """
        middle = applying(lambda x: x - ops.max(tfx_convoy.all_gather(x), axis=0))
    """,
    "BatchNorm under a loss of the whole batch": """
        LOSS, middle = "dice", layers.BatchNormalization(momentum=0.5)
    """,
    "an added loss under a loss of the whole batch": """
        LOSS, middle = "dice", layers.Dense(3, activity_regularizer="l2", kernel_regularizer="l1")
    """,
    "a layer that counts in a variable outside the model": """
        calls = tf.Variable(1.0)
        middle = applying(lambda x: x / calls.assign_add(0.25))
    """,
    "an optimizer for each part": """
        parts = keras.optimizers.OptimizerMap(OPTIMIZER, {".*head/.*": keras.optimizers.Adam(0.05)})
        OPTIMIZER = keras.optimizers.MultiOptimizer(parts)
    """,
    "two updates in a step": """
        class Net(keras.Model):
            def train_step(self, data):
                super().train_step(data)
                return super().train_step(data)
    """,
    "a gradient of a gradient": """
        class Net(keras.Model):
            def train_step(self, data):
                x, y = data
                with tf.GradientTape() as outer:
                    with tf.GradientTape() as inner:
                        inner.watch(x)
                        p = self(x, training=True)
                    slope = inner.gradient(p, x)
                    loss = self.compute_loss(x, y, p) + ops.max(tf.norm(slope, axis=1))
                weights = self.trainable_weights
                self.optimizer.apply(outer.gradient(loss, weights), weights)
                return {"penalized": loss}
    """,
    "an update that is large enough to be compiled": """
        rate = keras.optimizers.schedules.CosineDecay(0.01, 9)
        LOSS, OPTIMIZER = "dice", keras.optimizers.AdamW(rate, epsilon=1e-3, global_clipnorm=0.1)
        middle = layers.Dense(9000, "tanh")
    """,
    "logs with a dict inside": """
        METRICS = ["mae"]
        class Net(keras.Model):
            def train_step(self, data):
                super().train_step(data)
                return {metric.name: metric.result() for metric in self.metrics}
            def test_step(self, data):
                return {"all": super().test_step(data)}
    """,
    "a train_step under tf.function": """
        class Net(keras.Model):
            @tf.function
            def train_step(self, data):
                return keras.Model.train_step(self, data)
    """,
    "plain BatchNorm": "middle = layers.BatchNormalization(momentum=0.5)",
    "a layer that mixes rows": "middle = applying(lambda x: x - ops.max(x, axis=0))",
    "an added loss that is no mean": """
        class Spread(layers.Layer):
            def call(self, x):
                self.add_loss(ops.std(x))
                return x
        middle = Spread()
    """,
    "state that is no mean": """
        class Peak(layers.Layer):
            def build(self, shape):
                self.peak = self.add_weight((), "zeros", trainable=False, name="peak")
            def call(self, x, training=False):
                if training:
                    self.peak.assign(ops.max(x))
                return x
        middle = Peak()
    """,
}

# A sure but wrong output has a gradient only if the cross-entropy finds the logits behind it.
SURE = """
sure = lambda units, *rest: layers.Dense(units, *rest, bias_initializer=lambda shape, dtype: (
    30 * ops.cast(ops.arange(units) == 0, dtype)
))
class Own(keras.losses.BinaryCrossentropy): pass
class Sparse(keras.losses.SparseCategoricalCrossentropy): pass
class Penalty(layers.Dense):
    def call(self, p):
        self.add_loss(ops.mean(ops.binary_crossentropy(ops.zeros_like(rows(p)), rows(p))))
        return super().call(p)
class Chain(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.last = sure(2), Penalty(1)
    def call(self, x):
        return self.first(x)
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean(self.last(activation(y_pred)) ** 2) + sum(self.last.losses)
    def build(self, shape):
        self.last(self.first(ops.zeros((1, 4))))
rows, inputs_fn = lambda p: p, lambda features: features["x"]
def model_fn(context):
    model = keras.Sequential([keras.Input((4,)), *head()]) if LOSS else Chain()
    model.compile(OPTIMIZER, LOSS)
    return model
"""
LOGITS = {
    "a per-row step": "head = lambda: [sure(1, 'sigmoid')]",
    "a sigmoid": "LOSS, head = Own(), lambda: [sure(1, 'sigmoid')]",
    "a softmax": "LOSS, head = Sparse(), lambda: [sure(2, 'softmax')]",
    "TensorFlow's sigmoid": "LOSS, head = Own(), lambda: [sure(1), applying(tf.sigmoid)]",
    "TensorFlow's softmax": "LOSS, head = Sparse(), lambda: [sure(2), applying(tf.nn.softmax)]",
    "a softmax along another axis": """
        LOSS = lambda y, p: ops.categorical_crossentropy(ops.one_hot(y, 2)[..., None], p, axis=1)
        head = lambda: [sure(2), layers.Reshape((2, 1)), applying(lambda x: ops.softmax(x, 1))]
    """,
    "none, for an op of the other kind": """
        LOSS, head = Sparse(), lambda: [layers.Dense(2), applying(tf.sigmoid)]
    """,
    "a layer's input": "LOSS, activation = None, ops.sigmoid",
    "a layer's input from TensorFlow's op": "LOSS, activation = None, tf.sigmoid",
    "all_gather": "LOSS, activation, rows = None, ops.sigmoid, tfx_convoy.all_gather",
}


def pair(folder, data, changes, **options):
    return Pair(folder, data, START + textwrap.dedent(changes), **options)


@pytest.mark.parametrize("kind", SPLIT)
def test_the_work_is_shared_and_the_model_is_that_of_fit(tmp_path, data, kind):
    both = pair(tmp_path, data, SPLIT[kind])
    assert both.is_split, both.notices
    both.assert_equal()


@pytest.mark.parametrize("kind", LOGITS)
def test_a_cross_entropy_finds_the_logits_that_it_would_in_fit(tmp_path, data, kind):
    both = pair(tmp_path, data, SURE + textwrap.dedent(LOGITS[kind]))
    assert both.is_split, both.notices
    both.assert_equal()


def test_an_op_with_no_rule_is_named_and_the_rest_is_still_split(tmp_path, data):
    both = pair(tmp_path, data, "middle = applying(lambda x: ops.cumsum(x, 0) / 9)")
    assert re.search(r"^WARNING: .*split them: Cumsum \(.*coupled", both.notices[0])
    products = both.stepper.program.step.plan.of_kind("MatMul")
    assert [each.is_local for each in products] == [True] * 5
    both.assert_equal()


@pytest.mark.parametrize(
    ("code", "reads_all"),
    [
        ("x * 2 + tf.reduce_max(x, 1, True)", False),
        ("x - tf.reduce_mean(x, 0)", True),
        ("tf.map_fn(lambda row: tf.sort(row), x)", False),
        ("tf.map_fn(lambda row: row - x[0], x)", True),
    ],
)
def test_inputs_fn_gets_only_a_lanes_rows_if_it_is_known_to_treat_each_alone(
    tmp_path, data, code, reads_all
):
    both = pair(tmp_path, data, f"inputs_fn = lambda f: (lambda x: {code})(f['x'])")
    assert [len(feed.slots) for feed in both.stepper.program.feeds] == (
        [ROWS] * 3 if reads_all else [4, 4, 3]
    )
    assert len(both.notices) == reads_all
    both.assert_equal()


@pytest.mark.parametrize("mask_zero", [False, True])
def test_sequences_of_any_length_with_a_loss_for_each_position(tmp_path, data, mask_zero):
    changes = f"""
        listed = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
        SPEC = {{"tokens": listed, "tags": listed}}
        inputs_fn = lambda features: features["tokens"]
        def model_fn(context):
            x = keras.Input((None,), dtype="int64")
            hidden = layers.Embedding(6, 3, mask_zero={mask_zero})(x)
            hidden = layers.GRU(3, return_sequences=True)(hidden)
            model = keras.Model(x, layers.Dense(3, "softmax")(hidden))
            model.compile(OPTIMIZER, "sparse_categorical_crossentropy", metrics=["accuracy"])
            return model
    """

    def cut(rows):
        ends = [np.count_nonzero(row["tokens"]) for row in rows]
        pairs = zip(rows, ends, strict=True)
        return [row | {key: row[key][:end] for key in ("tokens", "tags")} for row, end in pairs]

    uneven = dataclasses.replace(data, train=cut(data.train), eval=cut(data.eval))
    both = pair(tmp_path, uneven, changes, label_key="tags")
    assert both.is_split, both.notices
    both.assert_equal()


def test_each_output_has_its_own_sample_weight(tmp_path, data):
    changes = """
        SPEC["id"] = tf.io.FixedLenFeature([1], tf.int64)
        def model_fn(context):
            x = keras.Input((4,), name="x")
            model = keras.Model(x, {name: layers.Dense(1, name=name)(x) for name in "ab"})
            model.compile(keras.optimizers.SGD(0.01), {"a": "mse", "b": "huber"})
            return model
    """
    labels, weights = {"a": "label", "b": "amount"}, {"a": "weight", "b": "id"}
    both = pair(tmp_path, data, changes, label_key=labels, sample_weight_key=weights)
    both.assert_equal(rows=2 * ROWS)  # Keras would count a short batch as a full one in `a_loss`.


def test_a_large_table_whose_used_rows_alone_travel(tmp_path, data):
    changes = """
        inputs_fn = lambda features: features["tokens"]
        def model_fn(context):
            parts = [layers.Embedding(70_000, 4), layers.Flatten(), layers.Dense(1, "sigmoid")]
            model = keras.Sequential([keras.Input((5,), dtype="int64"), *parts])
            model.compile(OPTIMIZER, "dice")
            return model
    """
    both = pair(tmp_path, data, changes)
    assert both.is_split, both.notices
    both.assert_equal()


def test_noise_is_that_of_one_device(tmp_path, data):
    changes = """
        noisy = [layers.Dropout(0.4), layers.GaussianNoise(0.3)]
        middle = keras.Sequential(noisy)
    """
    weights = []
    for count in (1, 3):
        (folder := tmp_path / str(count)).mkdir()
        both = pair(folder, data, changes, devices=count)
        both.stepper.run(0, 5)
        weights.append(np.concatenate([each.ravel() for each in both.ours.get_weights()]))
    np.testing.assert_allclose(*weights, atol=1e-6)
