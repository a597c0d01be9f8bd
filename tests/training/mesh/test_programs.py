"""Unchanged programs on a mesh of CPU devices. The right values are those of a plain run."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.safety.scripts import Script

DATA = """
    import tf_keras
    draws = np.random.default_rng(0)
    x, ids = draws.normal(size=(44, 4)).astype("float32"), draws.integers(0, 9, (44, 3))
    y = (x.sum(1, keepdims=True) > 0).astype("float32")
    words = np.array(["red", "green", "blue"], object)[ids[:, :1] % 3]

    def train(name, model, *arrays, optimizer="adam", loss="mse", **options):
        model.compile(optimizer, loss, metrics=["mae"])
        rows = tf.data.Dataset.from_tensor_slices(arrays).batch(8)  # The last batch has 4 rows.
        history = model.fit(rows, epochs=2, validation_data=rows, verbose=0, **options).history
        numbers = [each for each in model.get_weights() if np.asarray(each).dtype.kind == "f"]
        save(*numbers, *(history[key] for key in sorted(history)), name=name)
"""
MODELS = {
    "noise, BatchNorm and a layer that mixes rows": """
        layers = keras.layers
        inputs = keras.Input((4,))
        hidden = layers.BatchNormalization()(layers.Dense(6, use_bias=False)(inputs))
        hidden = layers.Lambda(lambda rows: tf.cumsum(rows, 0) / 8)(hidden)
        hidden = layers.GaussianNoise(0.1)(layers.Dropout(0.3)(hidden))
        rate = keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (1 + epoch))
        train(name, keras.Model(inputs, layers.Dense(1)(hidden)), x, y, callbacks=[rate])
    """,
    "text, a table and a loop": """
        layers = keras.layers
        text, numbers = keras.Input((1,), dtype="string"), keras.Input((3,), dtype="int64")
        colour = layers.StringLookup(vocabulary=["red", "blue"], output_mode="one_hot")(text)
        hidden = layers.LSTM(3)(layers.Embedding(9, 2)(numbers))
        outputs = layers.Dense(1)(layers.Concatenate()([keras.ops.cast(colour, "float32"), hidden]))
        train(name, keras.Model([text, numbers], outputs), (words, ids), y)
    """,
    "keras 2 with text and a table": """
        tf_keras.utils.set_random_seed(0)
        layers = tf_keras.layers
        text, numbers = tf_keras.Input((1,), dtype="string"), tf_keras.Input((3,), dtype="int64")
        colour = layers.CategoryEncoding(3)(layers.Hashing(3)(text))
        hidden = layers.Flatten()(layers.Embedding(9, 2, "ones")(numbers))
        outputs = layers.Dense(1, kernel_initializer="ones")(tf.concat([colour, hidden], 1))
        model = tf_keras.Model([text, numbers], outputs)
        train(name, model, (words, ids), y, optimizer=tf_keras.optimizers.Adagrad(0.1))
    """,
    "a size that depends on values": """
        def loss(labels, outputs):
            return tf.reduce_sum(tf.boolean_mask(outputs - labels, outputs > 0) ** 2)
        train(name, dense(), x, y, loss=loss)
    """,
}
SLOW_MODELS = {
    "augmentation that XLA lacks": """
        layers = [keras.layers.RandomRotation(0.2), keras.layers.Conv2D(2, 2)]
        layers += [keras.layers.Flatten()]
        model = keras.Sequential([keras.Input((4, 4, 1)), *layers, keras.layers.Dense(1)])
        train(name, model, np.einsum("ni,nj->nij", x, x)[..., None], y)
    """,
    "attention, clipping and accumulation": """
        numbers = keras.Input((3,), dtype="int64")
        hidden = keras.layers.Embedding(9, 4, mask_zero=True)(numbers)
        hidden = keras.layers.MultiHeadAttention(2, 2, dropout=0.1, use_bias=False)(hidden, hidden)
        outputs = keras.layers.Dense(1)(keras.ops.mean(hidden, 1))
        optimizer = keras.optimizers.SGD(0.1, global_clipnorm=0.5, gradient_accumulation_steps=2)
        train(name, keras.Model(numbers, outputs), ids, y, optimizer=optimizer)
    """,
    "ragged text": """
        text = keras.Input((1,), dtype="string")
        counts = keras.layers.TextVectorization(output_mode="count", vocabulary=["red", "blue"])
        outputs = keras.layers.Dense(1)(keras.ops.cast(counts(text), "float32"))
        train(name, keras.Model(text, outputs), words + " " + words[::-1], y)
    """,
    "lengths that vary": """
        layers = [keras.layers.Dense(2), keras.layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((None, 1)), *layers, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        rows = tf.data.Dataset.range(32).map(lambda n: (tf.ones([1 + n // 8, 1]), n / 32))
        model.fit(rows.padded_batch(8), verbose=0)
        save(*model.get_weights(), name=name)
    """,
}
TPU_PROGRAM = """
    import tf_keras
    library = %s
    if "PLAIN" in os.environ:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
        )
        strategy = tf.distribute.MirroredStrategy([f"CPU:{n}" for n in range(4)])
    else:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        assert len(tf.config.list_logical_devices("TPU")) == 4
        strategy = tf.distribute.TPUStrategy(resolver)
    draws = np.random.default_rng(2)
    ids, y = draws.integers(0, 9, (44, 2)), draws.normal(size=(44, 1)).astype("float32")

    class Own(library.Model):
        def __init__(self):
            super().__init__()
            ramp = lambda shape, dtype=None: tf.reshape(tf.range(18.0) / 9, shape)
            self.table = library.layers.Embedding(9, 2, ramp)
            self.norm = library.layers.BatchNormalization()
            self.dense = library.layers.Dense(1, kernel_initializer="ones")
            self.error = library.metrics.Mean("error")
        def call(self, rows, training=False):
            return self.dense(self.norm(tf.reduce_sum(self.table(rows), 1), training=training))
        def train_step(self, data):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
                share = error / strategy.num_replicas_in_sync
            weights = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(share, weights), weights))
            self.error.update_state(error)
            return {"error": self.error.result()}

    with strategy.scope():
        model = Own()
        model(ids[:1])
        model.compile(library.optimizers.SGD(0.05))
    rows = tf.data.Dataset.from_tensor_slices((ids[:%d], y[:%d])).batch(16)
    history = model.fit(rows, epochs=2, verbose=0)
    save(*model.get_weights(), history.history["error"])
"""
ON_JAX = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import jax, keras, numpy as np, signal, tfx_convoy
keras.utils.set_random_seed(0)
draws = np.random.default_rng(0)
x, y = draws.normal(size=(46, 4)), draws.integers(0, 3, 46)

def die_once(epoch, logs):
    if epoch == 1 and "DIE" in os.environ and tfx_convoy.is_chief() and not os.path.exists("died"):
        open("died", "x").close()
        os.kill(os.getpid(), signal.SIGKILL)

layers = [keras.layers.Dense(5, use_bias=False), keras.layers.BatchNormalization()]
layers += [keras.layers.Lambda(jax.nn.gelu), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
model = keras.Sequential([keras.Input((4,)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.02), loss, metrics=["accuracy"])
callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=die_once)]
callbacks += [keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (1 + epoch))]
history = model.fit(x, y, 8, 3, validation_split=0.2, callbacks=callbacks, verbose=0).history
found = [*model.get_weights(), *map(history.get, sorted(history)), model.evaluate(x, y, verbose=0)]
if tfx_convoy.is_chief():
    np.save("result", np.concatenate([np.ravel(each) for each in found]))
"""
TWO_HOSTS = {"strategy": "keras-distribution", "workers": 2, "devices_per_worker": 2}
ONE_TPU = {"strategy": "tpu", "workers": 1, "devices_per_worker": 4}


@pytest.fixture(autouse=True)
def cpus_for_chips(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def in_a_process_of_its_own(run):
    environment = os.environ | {"PLAIN": "1", "TF_USE_LEGACY_KERAS": "0"}
    subprocess.run([sys.executable, run.path], cwd=run.folder, env=environment, check=True)
    return run.result()


@pytest.mark.parametrize(
    "models", [MODELS, pytest.param(SLOW_MODELS, marks=pytest.mark.soak)], ids=["", "more"]
)
def test_each_model_is_that_of_a_plain_run(tmp_path, models):
    fits = (f"    name = {name!r}\n    if True:{text}\n" for name, text in models.items())
    run = Script(tmp_path, DATA + "".join(fits), checkpoint_every_steps=None, **TWO_HOSTS)
    output = run.train()
    assert ("whole batch is computed on one device" in output) == (models is MODELS)
    ours = {name: run.result(name) for name in models}
    run.plain_result(next(iter(models)))
    for name in models:
        np.testing.assert_allclose(ours[name], run.result(name), 1e-3, 1e-5, err_msg=name)


def test_a_program_for_tpu_strategy_means_what_it_does_under_a_real_strategy(tmp_path):
    run = Script(tmp_path, TPU_PROGRAM % ("tf_keras", 44, 44), **ONE_TPU)
    assert "(tpu, batch=4)" in run.train()
    ours = run.result()
    np.testing.assert_allclose(ours, in_a_process_of_its_own(run), 1e-4, 1e-6)


@pytest.mark.soak
def test_a_replicas_step_whose_sizes_depend_on_values_is_refused(tmp_path):
    text = TPU_PROGRAM.replace(
        "error / strategy", "tf.boolean_mask(error[None], error[None] > 0) / strategy"
    )
    output = Script(tmp_path, text % ("keras", 44, 44), **ONE_TPU).train(expect=2)
    assert "mask the rows with tf.where instead" in output


@pytest.mark.soak
@pytest.mark.parametrize("rows", [44, 42])
def test_on_keras_3_it_means_what_it_does_on_our_own_engine(tmp_path, rows):
    """Keras 3 cannot fit under a real strategy. A last batch of 10 rows runs on the hosts."""
    text, results = TPU_PROGRAM % ("keras", rows, rows), []
    elsewhere = text.replace('if "PLAIN" in os.environ', "if True")
    for name, program, options in (
        ("tpu", text, ONE_TPU),
        ("hosts", elsewhere, TWO_HOSTS),
        ("shards", elsewhere, {"workers": 2, "shards": 4}),
    ):
        (tmp_path / name).mkdir()
        (run := Script(tmp_path / name, program, **options)).train()
        results.append(run.result())
    np.testing.assert_allclose(results[:2], [results[2]] * 2, 1e-4, 1e-6)


def test_a_kill_loses_no_step_and_the_export_has_no_xla_op(tmp_path):
    text = """
        layers = [keras.layers.Dense(3), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
        x = np.random.default_rng(0).normal(size=(32, 4))
        model.fit(x, x[:, 0], 8, 3, callbacks=[watcher(1)], verbose=0)
        save(*model.get_weights())
        model.export("model")
    """
    results = []
    for name in ("calm", "killed"):
        (tmp_path / name).mkdir()
        (tmp_path / name / ("died" if name == "calm" else "other")).touch()
        run = Script(tmp_path / name, text, checkpoint_every_steps=100, **TWO_HOSTS)
        run.train()
        results.append(run.result().tobytes())
    assert [each["resumed_step"] for each in run.status()["restart_log"]] == [8]
    assert results[0] == results[1]
    assert b"Xla" not in (run.folder / "model/saved_model.pb").read_bytes()


def test_a_script_on_jax_is_shared_out_and_resumes(tmp_path, monkeypatch):
    run = Script(tmp_path, "", workers=2)
    run.path.write_text(ON_JAX)
    expected = in_a_process_of_its_own(run)
    monkeypatch.setenv("DIE", "1")
    assert "(keras-distribution, batch=2)" in run.train()
    assert [each["resumed_step"] for each in run.status()["restart_log"]] == [10]
    np.testing.assert_allclose(run.result(), expected, 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model = keras.Sequential([keras.layers.Embedding(3, 1)])\n"
            "model.compile('sgd', 'mse'); model.fit(np.arange(4), np.ones((4, 1)))",
            "An index is out of range",
        ),
        pytest.param(
            "loss = lambda y, p: tf.reshape(tf.py_function(tf.square, [y - p], 'float32'), [4])\n"
            "dense(loss=loss).fit(np.ones((4, 4)), np.ones(4))",
            "a mesh cannot run the op EagerPyFunc",
            marks=pytest.mark.soak,
        ),
        ("tf.distribute.TPUStrategy().run(print)", "only Keras's fit reaches the devices"),
        pytest.param(
            "dense().train_on_batch(np.ones((4, 4)), np.ones(4))",
            "only Keras's fit reaches the devices",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_what_a_mesh_cannot_do_is_named_and_does_not_run_on_the_host(tmp_path, text, message):
    output = Script(tmp_path, text, **ONE_TPU).train(expect=2)
    assert message in output
    assert "script.py" in output
    assert "Traceback" not in output
