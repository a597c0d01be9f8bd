"""Each worker makes a share of a program's batches, and a resume reads none of them again."""

import collections

import pytest

from tests.safety.scripts import Script
from tfx_convoy.run.deletion import training_files
from tfx_convoy.run.rundir import RunDirectory

START = """
    library = __import__(%r)
    library.utils.set_random_seed(0)
    x = np.random.normal(size=(256, 4)).astype("float32")

    def made(name):
        "A file that the code names would count as a part of the data."
        file = os.open("MADE".lower(), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, f"{name} {tfx_convoy.is_chief()}\\n".encode())
        os.close(file)

    def pipeline(name):
        def load(number):
            made(name)
            return x[number]
        def decode(number):
            row = tf.ensure_shape(tf.numpy_function(load, [number], tf.float32), [4])
            return row, row[:1]
        return tf.data.Dataset.range(256).map(decode).shuffle(50).batch(8).prefetch(2)

    class Rows(library.utils.Sequence):
        def __init__(self, name, noise=0):
            super().__init__()
            self.name, self.noise, self.order = name, noise, np.arange(256)
        def __len__(self):
            return 32
        def __getitem__(self, number):
            for _ in range(8):
                made(self.name)
            rows = x[self.order[8 * number :][:8]]
            return rows + (np.random.normal(size=(8, 4)) if self.noise else 0), rows[:, :1]
        def on_epoch_end(self):
            np.random.shuffle(self.order)

    def train(data, dies=None, **options):
        model = library.Sequential([library.Input((4,)), library.layers.Dense(1)])
        model.layers[-1].set_weights([np.ones((4, 1)), np.ones(1)])
        model.compile(library.optimizers.SGD(0.01), "mse")
        def end(epoch, logs):
            if epoch == dies:
                die_once(f"died {len(results)}")
        hooks = [library.callbacks.LambdaCallback(on_epoch_end=end)]
        history = model.fit(data, epochs=4, verbose=0, callbacks=hooks, **options).history
        results.extend([*model.get_weights(), *history.values()])
        return model

    results = []
"""
LIBRARIES = ["keras", pytest.param("tf_keras", marks=pytest.mark.soak)]


def rows_made(folder):
    """By the data's name, return the chief's count and the other worker's."""
    counts = collections.Counter(
        tuple(x.split()) for x in (folder / "made").read_text().splitlines()
    )
    return {name: (counts[name, "True"], counts[name, "False"]) for name, _ in counts}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_kind_of_call_makes_each_row_about_once_in_spite_of_kills(tmp_path, library):
    text = """
    train(pipeline("tf.data"), 2, validation_data=pipeline("validation"))
    model = train(Rows("indexed"), 3)
    train(pipeline("endless").repeat(), 3, steps_per_epoch=32)
    alone, shared = pipeline("alone"), pipeline("evaluate")
    if tfx_convoy.is_chief():
        results.append(model.evaluate(alone, verbose=0))
    results.append(model.evaluate(shared, verbose=0))
    results.append(model.predict(Rows("predict"), verbose=0))
    results.append(model.predict(x, batch_size=7, verbose=0))
    save(*results)
    np.save(f"{tfx_convoy.is_chief()}", np.concatenate([*map(np.ravel, results[-3:])]))
    """
    run = Script(tmp_path, START % library + text)
    assert "slower than it could be" not in run.train()
    counts = rows_made(tmp_path)
    assert counts.pop("alone") == (256, 0)
    assert run.result("True").tolist() == run.result("False").tolist()
    for name, pair in counts.items():  # Each start looks at the first few batches.
        rows = 256 if name in ("evaluate", "predict") else 1024
        assert all(0.4 * rows < each < 0.65 * rows + 24 for each in pair), (name, pair)
    assert run.status()["restarts"] == 3
    run.assert_as_in_plain_keras()


@pytest.mark.parametrize("library", LIBRARIES)
def test_python_with_a_state_runs_in_its_own_order_and_is_named(tmp_path, library):
    text = """
    train(Rows("noisy", noise=1), 2)
    numbers = iter(range(10**6))
    def count(_):
        return x[next(numbers) % 256]
    rows = tf.data.Dataset.range(64).map(lambda n: tf.numpy_function(count, [n], tf.float32))
    rows = rows.map(lambda row: tf.ensure_shape(row, [4])).shuffle(20)
    train(rows.batch(8).map(lambda rows: (rows, rows[:, :1])), 1)
    save(*results)
    """
    run = Script(tmp_path, START % library + text)
    output = run.train()
    assert "making a batch changes np.random" in output
    assert "making a batch changes the program's state" in output
    assert "So a resume reads all that has been trained on again" in output
    assert "is trained again" not in output
    assert max(rows_made(tmp_path)["noisy"]) < 1.3 * 1024
    run.assert_as_in_plain_keras()


def test_augmentation_has_the_same_bits_after_a_kill_on_another_worker_count(tmp_path):
    text = """
    flip = keras.layers.RandomFlip()
    def augment(row):
        noisy = row + tf.random.normal([4])
        return tf.reshape(flip(tf.reshape(noisy, [2, 2, 1])), [4]), row[:1]
    data = tf.data.Dataset.from_tensor_slices(x).map(augment).shuffle(99).repeat().batch(12)
    train(data, int(sys.argv[1]), steps_per_epoch=9)
    save(*results)
    """
    results = []
    for workers, dies in ((1, 9), (2, 2)):
        (folder := tmp_path / str(workers)).mkdir()
        run = Script(folder, START % "keras" + text, dies, workers=workers, shards=2)
        assert "cannot be repeated" not in run.train()
        results.append(run.result().tobytes())
    assert (results[0], run.status()["restarts"]) == (results[1], 1)


def test_an_interleave_keeps_its_order_on_fewer_cores_and_clean_knows_each_note(tmp_path):
    text = """
    os.makedirs(f"out-{time.time_ns()}")
    x = tf.constant(np.random.normal(size=(64, 4)), tf.float32)
    numbers = tf.data.Dataset.range(4).interleave(lambda n: tf.data.Dataset.range(n, 64, 4))
    data = numbers.map(lambda n: (x[n], x[n, :1])).batch(8)
    (model := dense()).fit(data, epochs=3, callbacks=[watcher(1)], verbose=0)
    save(*model.get_weights())
    """
    (run := Script(tmp_path, text)).train()
    run.assert_as_in_plain_keras()
    notes = {str(x.relative_to(run.dir)) for x in run.dir.glob("fits/**/*") if x.is_file()}
    assert notes <= training_files(RunDirectory(str(run.dir)))
