"""A stored model is never passed off as that of other data, code or settings."""

import json

import numpy as np
import pytest

from tests.safety.scripts import Script, write_rows
from tests.support.runs import Run

THREE_KINDS_OF_DATA = """
    x = np.load("rows.npy")
    models = [dense() for _ in range(3)]
    def generate():
        while True:
            for rows in np.split(np.load("rows.npy"), 4):
                yield rows, rows.sum(1)
    options = dict(epochs=2, verbose=0, callbacks=[watcher()])
    models[0].fit(x, x.sum(1), batch_size=8, **options)
    models[1].fit(tf.data.Dataset.from_tensor_slices((x, x.sum(1))).batch(8), **options)
    models[2].fit(generate(), steps_per_epoch=4, **options)
    save(*(weight for model in models for weight in model.get_weights()))
"""


def test_a_finished_launch_runs_again_and_trains_only_if_its_data_has_changed(tmp_path):
    write_rows(tmp_path, seed=1)
    run = Script(tmp_path, THREE_KINDS_OF_DATA)
    run.train()
    first = run.result()
    assert len(run.epochs_trained()) == 6

    (tmp_path / "result.npy").unlink()
    assert "had already finished at step 24" in run.train()
    assert (run.epochs_trained(), run.result().tolist()) == ([], first.tolist())

    rows = np.load(tmp_path / "rows.npy")
    rows[-1, -1] += 1
    np.save(tmp_path / "rows", rows)
    assert "Fit 1 has other settings or data" in run.train()
    assert (len(run.epochs_trained()), run.status()["restarts"]) == (6, 0)
    assert len(list(run.dir.glob("set-aside/fits/*/checkpoints/*/manifest.json"))) == 3
    run.assert_as_in_plain_keras()


# The table comes last, since a difference in the traced step sets the later fits aside as well.
CHOICES = {"rate": 0.1, "patience": 0, "batch": 4, "held": 2, "start": 0.5, "weight": 3.0}
CHOICES |= {"words": ["b", "a"]}


@pytest.mark.soak
def test_each_thing_that_shapes_a_fit_has_it_trained_again(tmp_path):
    """Each fit is given one of the choices, and its default for the rest."""
    text = """
        import json
        chosen, results = json.load(open("chosen.json")), []
        x = np.random.normal(size=(16, 4)).astype("float32")
        for name in %r:
            def get(key, default):
                return chosen.get(key, default) if key == name else default
            keras.utils.set_random_seed(0)
            words = tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(get("words", ["a", "b"]), [1.0, 2.0]), 0.0
            )
            model = dense()
            if name == "words":
                model.compile("sgd", lambda y, guess: (y * words[tf.constant("a")] - guess) ** 2)
            model.layers[1].bias.assign([get("start", 0.0)])
            rate = get("rate", 0.01)
            callbacks = [
                keras.callbacks.LearningRateScheduler(lambda epoch: rate),
                keras.callbacks.EarlyStopping(min_delta=9, patience=get("patience", 5)),
                watcher(),
            ]
            history = model.fit(
                x, x[:, :1], sample_weight=np.linspace(1, get("weight", 1.0), 16),
                batch_size=get("batch", 8), validation_data=(x, x[:, :1] * get("held", 1)),
                epochs=3, callbacks=callbacks, verbose=0,
            )
            results += [*model.get_weights(), history.history["val_loss"]]
        save(*results)
    """
    run = Script(tmp_path, text % [*CHOICES], workers=1)
    (tmp_path / "chosen.json").write_text("{}")
    run.train()
    (tmp_path / "chosen.json").write_text(json.dumps(CHOICES))
    run.train()
    run.assert_as_in_plain_keras()


def test_after_a_failed_save_a_rerun_with_another_loss_saves_the_new_model(tmp_path, monkeypatch):
    text = """
        x = np.random.normal(size=(32, 4)).astype("float32")
        model = dense(loss=os.environ["LOSS"])
        model.fit(x, x.sum(1), batch_size=8, epochs=2, verbose=0)
        save(*model.get_weights(), name="out/result")
    """
    run = Script(tmp_path, text, workers=1)
    monkeypatch.setenv("LOSS", "mse")
    assert "FileNotFoundError" in run.train(expect=2)
    (tmp_path / "out").mkdir()
    monkeypatch.setenv("LOSS", "mae")
    assert "it differs in: traced step" in run.train()
    run.assert_as_in_plain_keras("out/result")


def test_a_sweep_that_skips_its_finished_trials_goes_on_with_the_right_one(tmp_path):
    text = """
        x = np.random.normal(size=(32, 4)).astype("float32")
        for activation in ("relu", "tanh"):
            if "PLAIN" in os.environ or not os.path.exists(f"{activation}.npy"):
                keras.utils.set_random_seed(0)
                model = dense(activation)
                callbacks = [watcher(2 if activation == "tanh" else None)]
                model.fit(x, x.sum(1), batch_size=8, epochs=4, callbacks=callbacks, verbose=0)
                save(*model.get_weights(), name=activation)
    """
    run = Script(tmp_path, text)
    run.train()
    assert (run.epochs_trained(), run.status()["restarts"]) == ([0, 1, 2, 3, 0, 1, 2, 2, 3], 1)
    run.assert_as_in_plain_keras("tanh")


REPLACED_BEFORE_A_RESTART = """
    def generate():
        while True:
            for rows in np.split(np.load("rows.npy"), 4):
                yield rows + NOISE * np.random.default_rng().normal(size=rows.shape), rows.sum(1)
    def replace(epoch, logs):
        if epoch == 2 and REPLACES and is_first("replaced"):
            os.replace("other.npy", "rows.npy")
    model = dense()
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=replace), watcher(2)]
    model.fit(generate(), steps_per_epoch=4, epochs=4, callbacks=callbacks, verbose=0)
    save(*model.get_weights())
"""


@pytest.mark.parametrize(("noise", "workers"), [(0, 2), (1e-6, 1)])
def test_data_that_is_replaced_before_a_restart_is_not_taken_for_noise(tmp_path, noise, workers):
    write_rows(tmp_path, seed=1)
    write_rows(tmp_path, seed=2, name="other")
    text = f"\n    NOISE, REPLACES = {noise}, True{REPLACED_BEFORE_A_RESTART}"
    run = Script(tmp_path, text, workers=workers)
    assert "it differs in: data" in run.train()
    assert "cannot be repeated" not in run.output
    assert list(run.dir.glob("set-aside/checkpoints/*/manifest.json"))
    assert run.status()["restart_log"][0]["lost_steps"] == 12
    run.assert_as_in_plain_keras()


def test_noise_on_one_worker_is_found_by_a_second_reading_and_loses_no_progress(tmp_path):
    write_rows(tmp_path, seed=1)
    run = Script(
        tmp_path, f"\n    NOISE, REPLACES = 0.1, False{REPLACED_BEFORE_A_RESTART}", workers=1
    )
    assert "cannot be repeated" in run.train()
    assert (run.epochs_trained(), run.status()["restarts"]) == ([0, 1, 2, 2, 3], 1)


def test_a_model_with_loaded_weights_that_its_first_batch_builds_loses_no_progress(tmp_path):
    """Nor do a time in a callback, a path with a time in it, or a draw that has no seed."""
    text = """
        tf.random.set_seed(None)
        x = np.random.normal(size=(32, 4)).astype("float32")
        backbone = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "relu")])
        backbone.set_weights([tf.random.normal((4, 3)), np.zeros(3)])
        class Tuned(keras.Model):
            def __init__(self):
                super().__init__()
                self.backbone, self.head = backbone, keras.layers.Dense(1)
            def call(self, rows):
                return self.head(self.backbone(rows))
        class Deadline(keras.callbacks.Callback):
            def __init__(self):
                self.began, self.file = time.time(), f"log-{time.time_ns()}"
            def on_epoch_end(self, epoch, logs):
                self.model.stop_training = time.time() > self.began + 999
        model = Tuned()
        model.compile("adam", "mse")
        rows = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).shuffle(32).batch(8)
        callbacks = [Deadline(), keras.callbacks.TensorBoard(str(time.time())), watcher(2)]
        model.fit(rows, validation_data=rows, epochs=4, callbacks=callbacks, verbose=0)
    """
    run = Script(tmp_path, text)
    run.train()
    assert run.epochs_trained() == [0, 1, 2, 2, 3]


def test_what_the_hooks_of_finished_fits_did_is_there_after_a_restart_and_a_rerun(tmp_path):
    text = """
        x = np.random.normal(size=(32, 4)).astype("float32")
        model, losses, results = dense(), [], []
        hook = lambda _, logs: losses.append(logs["loss"])
        note = keras.callbacks.LambdaCallback(on_epoch_end=hook)
        model.fit(x, x.sum(1), batch_size=8, epochs=2, callbacks=[note], verbose=0)
        class Recorder(keras.callbacks.Callback):
            def __init__(self, losses):
                self.losses = losses
            def on_epoch_end(self, epoch, logs):
                self.losses.append(logs["loss"])
        model.fit(x, x.sum(1), batch_size=8, callbacks=[Recorder(losses)], verbose=0)
        for fold in range(2):
            model = dense()
            best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_weights_only=True)
            callbacks = [best, Recorder([]), watcher(2 if fold else None)]
            model.fit(x, x[:, fold], batch_size=8, epochs=3, callbacks=callbacks, verbose=0)
            model.load_weights("best.weights.h5")
            results += model.get_weights()
        save(losses, *results)
    """
    run = Script(tmp_path, text)
    run.train()
    first = run.result()
    assert run.epochs_trained() == [0, 1, 2, 0, 1, 2, 2]
    run.train()
    assert (run.epochs_trained(), run.result().tolist()) == ([], first.tolist())
    run.assert_as_in_plain_keras()


def test_a_fit_that_can_never_resume_is_not_restarted_for_ever(tmp_path):
    text = """
        x = np.random.default_rng().normal(size=(32, 4))
        kill = lambda epoch, _: epoch == 2 and os.kill(os.getpid(), signal.SIGKILL)
        hook = keras.callbacks.LambdaCallback(on_epoch_end=kill)
        dense().fit(x, x.sum(1), batch_size=8, epochs=4, callbacks=[hook], verbose=0)
    """
    assert "gave up after 1 restarts" in Script(tmp_path, text, workers=1, max_restarts=1).train(1)


WITH_A_VOCABULARY = """
import json
import keras, tensorflow as tf
def feature_spec_fn():
    label = tf.io.FixedLenFeature([], tf.int64)
    return {"label": label, "x": tf.io.FixedLenFeature([4], tf.float32)}
def model_fn(context):
    folder = context.custom_config["folder"]
    x = keras.Input((4,), name="x")
    ids = keras.layers.IntegerLookup(vocabulary=f"{folder}/words.txt")(keras.ops.cast(x, "int64"))
    with open(f"{folder}/scale.json") as file:
        rows = keras.layers.Embedding(4, 2)(ids) * json.load(file)
    model = keras.Model(x, keras.layers.Dense(1)(keras.layers.Flatten()(rows)))
    model.compile("adam", "mse")
    return model
"""


def test_a_module_whose_files_make_another_model_is_refused_until_they_are_back(data, tmp_path):
    (tmp_path / "model.py").write_text(WITH_A_VOCABULARY)
    files = {"words.txt": ("0\n1\n-1\n", "1\n0\n-1\n"), "scale.json": ("2.0", "3.0")}
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    config = json.dumps({"folder": str(tmp_path)})
    run = Run(
        tmp_path, data, module=tmp_path / "model.py", custom_config=config, workers=1, steps=4
    )
    run.train()
    for (name, (text, other)), part in zip(
        files.items(), ["vocabularies", "constants"], strict=True
    ):
        (tmp_path / name).write_text(other)
        assert f"a model with other {part}" in run.train(expect=2)
        assert f"since {tmp_path / name} has changed" in run.output
        (tmp_path / name).write_text(text)
    assert "Resuming from step 4" in run.train(steps=6)


def test_quick_steps_between_slow_hooks_are_kept_by_the_clock(tmp_path):
    """The large callback makes a keep costly, and so plans the next one many steps ahead."""
    text = """
        x = np.random.normal(size=(64, 4)).astype("float32")
        slow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(1.5))
        slow.ballast = np.zeros(500_000)
        dense().fit(x, x.sum(1), batch_size=8, epochs=3, callbacks=[watcher(2), slow], verbose=0)
    """
    run = Script(tmp_path, text, workers=1, checkpoint_every_steps=None)
    run.train()
    assert run.epochs_trained() == [0, 1, 2, 2]
