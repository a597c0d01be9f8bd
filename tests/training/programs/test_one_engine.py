"""A script gets all that a module gets from the step, and plain Keras's model."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.safety.scripts import Script

MIXING = """
    from keras import layers, ops
    x = np.random.normal(size=(45, 6)).astype("float32")

    @tf.custom_gradient
    def clipped(rows):
        return tf.identity(rows), lambda gradient: tf.clip_by_norm(gradient, 0.05)

    class Mixing(keras.Layer):
        def __init__(self, way):
            super().__init__()
            self.way, self.seeds = way, keras.random.SeedGenerator(1)
            self.gate = self.add_weight((), "zeros")
        def compute_output_shape(self, shape):
            return shape
        def call(self, rows, training=False):
            return self.way(self, rows) + 0 * self.gate if training else rows

    def by_permutation(self, rows):
        partners = keras.random.shuffle(ops.arange(ops.shape(rows)[0]), seed=self.seeds)
        return 0.7 * rows + 0.3 * ops.take(rows, partners, axis=0)

    def by_strength(self, rows):
        return rows + keras.random.uniform((), seed=self.seeds) * (ops.flip(rows, 0) - rows)

    def capped(self, rows):
        asks = ops.cast(rows[:, :1] > 0, "float32")
        return rows + asks * ops.cast(ops.cumsum(asks, 0) <= 3, "float32") * ops.tanh(rows)

    late = lambda self, rows: rows + self.gate * ops.mean(rows**2, 0)
    ways = by_permutation, by_strength, capped, late, lambda _, rows: clipped(rows)
    parts = [layers.Dense(4), *map(Mixing, ways), layers.BatchNormalization(), layers.Dropout(0.2)]
    source = keras.Input((6,))
    hidden = keras.Sequential(parts)(source)
    model = keras.Model(source, [layers.Dense(1, name=name)(hidden) for name in "ab"])
    model.compile(keras.optimizers.SGD(0.05), ["mse", "mae"])
    y = [x.sum(1), x[:, 0]]
    history = model.fit(x, y, batch_size=10, epochs=3, validation_split=0.2, verbose=0).history
    save(*model.get_weights(), *history.values())
"""


@pytest.mark.parametrize("workers", [3, *(pytest.param(n, marks=pytest.mark.soak) for n in (2, 4))])
def test_layers_that_mix_rows_train_as_in_plain_keras(tmp_path, workers):
    run = Script(tmp_path, MIXING, workers=workers, checkpoint_every_steps=None)
    run.train()
    run.assert_as_in_plain_keras()
    assert "how to split them: " in run.status()["warnings"][0]


def test_keras_2s_fused_and_recurrent_layers_are_split(tmp_path):
    text = """
        import tf_keras
        from tf_keras import layers
        tf_keras.utils.set_random_seed(0)
        x = np.random.normal(size=(22, 3, 2, 2)).astype("float32")
        parts = [layers.Conv2D(2, 1), layers.BatchNormalization(), layers.Reshape((3, 4))]
        parts += [layers.LayerNormalization(), layers.LSTM(2), layers.Dense(1, "sigmoid")]
        model = tf_keras.Sequential(parts)
        model.compile(tf_keras.optimizers.SGD(0.3), "binary_crossentropy", metrics=["AUC"])
        history = model.fit(x, x[:, 0, 0, 0] > 0, batch_size=11, epochs=2, shuffle=False, verbose=0)
        save(*model.get_weights(), *history.history.values())
    """
    run = Script(tmp_path, text, checkpoint_every_steps=None)
    run.train()
    assert run.status()["warnings"] == []
    run.assert_as_in_plain_keras()


LONG = """
    x = np.random.normal(size=(4000, 4)).astype("float32")
    model = dense()
    model.compile(keras.optimizers.SGD(0.02), "mse", jit_compile=%s)
    model.fit(x, x[:, 0], batch_size=8, verbose=0)
    save(*model.get_weights())
"""


@pytest.mark.parametrize(
    ("options", "compiles"),
    [({}, True), pytest.param({"strategy": "mpi"}, False, marks=pytest.mark.soak)],
)
def test_a_call_has_many_steps(tmp_path, options, compiles):
    run = Script(tmp_path, LONG % compiles, checkpoint_every_steps=None, **options)
    assert "jit_compile" not in run.train()
    run.assert_as_in_plain_keras()
    assert max(event["steps"] for event in run.events("progress")) >= 16


def test_compression_rounds_a_scripts_gradients(tmp_path):
    options = {"compression": "bfloat16", "no_shared_memory": True, "checkpoint_every_steps": None}
    run = Script(tmp_path, LONG % False, **options)
    run.train()
    assert 1e-5 < np.abs(run.result() - run.plain_result()).max() < 2e-2


DIVERGING = """
    x = np.ones((40, 4), "float32")
    x[20] = np.nan
    history = dense().fit(x, x[:, 0], batch_size=4, epochs=9, shuffle=False, callbacks=%s)
    save(history.epoch)
"""


def test_a_nan_ends_the_run_at_its_step(tmp_path):
    run = Script(tmp_path, DIVERGING % [], checkpoint_every_steps=None)
    assert "NaN or infinite at step 6" in run.train(expect=1)


def test_a_program_that_watches_for_a_nan_itself_goes_on(tmp_path):
    run = Script(tmp_path, DIVERGING % "[keras.callbacks.TerminateOnNaN()]")
    run.train()
    assert run.result().tolist() == [0]


@pytest.mark.soak
def test_a_workers_memory_falls_with_their_number(tmp_path):
    """The logits of a batch take 260 MB. Each figure is the rise of the peak during `fit`."""
    text = """
        import json
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
        def own(labels, logits):
            picked = tf.reduce_sum(tf.one_hot(labels, 8000) * tf.nn.log_softmax(logits), -1)
            return -tf.reduce_mean(picked)
        ids = np.random.randint(0, 8000, (64 * 3, 128))
        model = keras.Sequential([keras.layers.Embedding(8000, 8), keras.layers.Dense(8000)])
        model.compile("sgd", lambda labels, logits: own(tf.cast(labels, tf.int32), logits))
        before = peak()
        model.fit(ids, ids, batch_size=64, verbose=0)
        json.dump(peak() - before, open(f"rise-{os.getpid()}", "w"))
    """

    def rises():
        files = list(tmp_path.glob("rise-*"))
        return [(json.loads(file.read_text()), file.unlink())[0] for file in files]

    run = Script(tmp_path, text, workers=4, checkpoint_every_steps=None)
    run.train()
    ours = rises()
    subprocess.run([sys.executable, run.path], cwd=tmp_path, env=run.environment, check=True)
    (alone,) = rises()
    print(f"Each of four workers: {ours} MB. One process: {alone} MB.")
    assert len(ours) == 4
    assert max(ours) < 0.45 * alone


def test_a_later_fit_has_a_new_step_just_when_keras_would_trace_one(tmp_path):
    text = """
        x = np.random.normal(size=(8, 4)).astype("float32")
        factor = [1.0]
        model, results = dense(loss=lambda y, guess: factor[0] * (y - guess) ** 2), []
        for value, resets in ((1.0, False), (3.0, False), (5.0, True)):
            factor[0] = value
            if resets:
                model.train_function = None
            results += model.fit(x, x[:, :1], batch_size=4, verbose=0).history["loss"]
        save(results)
    """
    run = Script(tmp_path, text, checkpoint_every_steps=None)
    run.train()
    run.assert_as_in_plain_keras()
