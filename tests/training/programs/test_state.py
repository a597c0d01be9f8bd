"""What hooks and data have changed is there after a kill, as in the script run alone."""

import tarfile

import h5py
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.safety.scripts import Script

HOOKS = """
    import collections, dataclasses, random
    x = np.random.normal(size=(32, 4)).astype("float32")
    recent, counts, order = collections.deque(maxlen=3), collections.Counter(), np.zeros(4)
    own, total, weight = np.random.default_rng(1), 0.0, 1.0

    @dataclasses.dataclass
    class Best:
        loss: float
        weights: list

    class Rows(keras.utils.PyDataset):
        reach = 0.5
        def __len__(self):
            return 5
        def __getitem__(self, number):
            return self.reach * x[7 * number :][:7], x[7 * number :][:7, :1]

    class Average(keras.callbacks.Callback):
        def __init__(self, rows):
            self.copy, self.rows, self.best = dense(), rows, []
        def on_train_begin(self, logs):
            self.sums = [tf.Variable(tf.zeros(each.shape)) for each in model.weights]
        def on_train_batch_end(self, batch, logs):
            for kept, added, now in zip(self.copy.weights, self.sums, model.weights):
                kept.assign(0.9 * kept + 0.1 * now)
                added.assign_add(now)
        def on_epoch_end(self, epoch, logs):
            global total, weight
            total += own.normal() + np.random.normal() + random.random()
            weight *= 0.5  # The loss has been traced with the first value.
            recent.append(logs["loss"])
            counts[epoch % 2] += 1
            order[epoch] = logs["val_loss"]
            self.best.append(Best(logs["loss"], model.get_weights()))
            self.rows.reach += epoch

    def counter():
        calls = 0
        def count(*_):
            nonlocal calls
            calls += 1
            return calls
        return count

    model = dense(loss=lambda y, guess: weight * (y - guess) ** 2)
    rows, count = Rows(), counter()
    average = Average(rows)
    hooks = [average, keras.callbacks.LambdaCallback(on_epoch_begin=count), watcher(2)]
    held = x[:9], x[:9, :1]
    model.fit(rows, validation_data=held, epochs=4, callbacks=hooks, verbose=0)
    die_once("past the fit")
    best = [value for each in average.best for value in (each.loss, *each.weights)]
    numbers = [total, count(), own.normal(), np.random.normal(), *recent, *counts.values()]
    save(numbers, order, *best, *average.sums, *average.copy.get_weights(), *model.get_weights())
"""


def test_all_that_hooks_did_outlives_a_kill_in_the_fit_and_one_past_it(tmp_path):
    run = Script(tmp_path, HOOKS)
    run.train()
    assert (run.epochs_trained(), run.status()["restarts"]) == ([0, 1, 2, 2, 3], 2)
    run.assert_as_in_plain_keras()


def test_a_fit_whose_hook_cannot_be_brought_back_is_trained_again(tmp_path):
    text = """
        x = np.random.normal(size=(32, 4)).astype("float32")
        model, rates = dense(), (0.1 / n for n in range(1, 9))
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: next(rates))
        model.fit(x, x.sum(1), batch_size=8, epochs=3, callbacks=[schedule, watcher(1)], verbose=0)
        save(*model.get_weights())
    """
    run = Script(tmp_path, text, workers=1)
    assert "is trained again, since rates (a generator) cannot be brought back" in run.train()
    assert run.epochs_trained() == [0, 1, 0, 1, 2]
    run.assert_as_in_plain_keras()


FOLDS = """
    x = np.random.normal(size=(32, 4)).astype("float32")
    folder, results = f"at-{time.time_ns()}", []
    os.makedirs(folder)
    for fold in range(3):
        model = dense()
        path = f"{folder}/best.keras" if fold == 2 else "best.keras"
        best = keras.callbacks.ModelCheckpoint(path, "val_loss", save_best_only=True)
        hooks, held = [best, watcher(3 if fold else None, f"died {fold}")], (x, -x[:, fold])
        model.fit(x, x[:, fold], 8, 4, verbose=0, validation_data=held, callbacks=hooks)
        results += keras.models.load_model(path).get_weights()
    die_once()
    save(*results)
"""


@pytest.mark.soak
def test_each_fold_loads_its_own_best_weights_also_from_a_folder_with_the_time(tmp_path):
    run = Script(tmp_path, FOLDS)
    run.train()
    assert run.epochs_trained() == [0, 1, 2, 3, *[0, 1, 2, 3, 3] * 2]
    run.assert_as_in_plain_keras()


FILES = """
    import json, multiprocessing, pathlib
    def prepare(number):
        return np.random.default_rng(number).normal(size=(8, 4)).astype("float32")
    if __name__ != "__mp_main__":
        if "PLAIN" in os.environ:
            parts = [*map(prepare, range(4))]
            os.chdir("plain")
        else:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                parts = pool.map(prepare, range(4))
        os.makedirs("out/deep")
        np.savetxt("out/draft.csv", np.concatenate(parts), delimiter=",")
        os.replace("out/draft.csv", "out/rows.csv")
        lines = tf.data.TextLineDataset("out/rows.csv")
        rows = lines.map(lambda line: tf.stack(tf.io.decode_csv(line, [0.0] * 4)))
        data = rows.shuffle(9).cache("out/deep/cache").batch(4).map(lambda x: (x, x[:, :1]))
        log = open("out/log.txt", "w")
        pathlib.Path("out/table.csv").write_text("epoch\\n")
        def note(epoch, logs):
            print("epoch", epoch, file=log)
            with open("out/table.csv", "a") as table:
                print(epoch, file=table)
        hooks = [keras.callbacks.LambdaCallback(on_epoch_end=note), watcher(2)]
        early = lambda batch, logs: batch == 3 and die_once("while it caches")
        hooks.append(keras.callbacks.LambdaCallback(on_train_batch_end=early))
        model = dense()
        model.fit(data, epochs=4, callbacks=hooks, verbose=0)
        log.close()
        with open("out/runs.txt", "a") as runs:
            print("done", file=runs)
        if not tfx_convoy.is_chief():
            with open("of-rank-1.txt", "a") as own:
                print("mine", file=own)
        save(*model.get_weights(), name="../result" if "PLAIN" in os.environ else "result")
"""


def test_folders_caches_pools_and_files_end_up_as_under_plain_python(tmp_path):
    (tmp_path / "plain").mkdir()
    run = Script(tmp_path, FILES)
    run.train()
    assert (run.epochs_trained(), run.status()["restarts"]) == ([0, 1, 2, 2, 3], 2)
    run.assert_as_in_plain_keras()

    def files(folder):
        found = (each for each in folder.rglob("*") if each.is_file())
        return {str(each.relative_to(folder)): each.read_bytes() for each in found}

    assert files(tmp_path / "out") == files(tmp_path / "plain/out")
    assert (tmp_path / "of-rank-1.txt").read_text() == "mine\n"


LIBRARIES = """
    import h5py, pandas as pd, tarfile
    def lag():
        time.sleep(0 if tfx_convoy.is_chief() else 0.4)
    os.makedirs("out", exist_ok=True)
    x = np.arange(32 * 4, dtype="float32").reshape(32, 4) + 100 * (not tfx_convoy.is_chief())
    lag()
    np.savetxt("out/draft.txt", x)
    os.replace("out/draft.txt", "out/rows.txt")
    with tf.io.TFRecordWriter("out/rows.tfrecord") as records:
        [records.write(row.tobytes()) for row in x]
    with h5py.File("out/rows.h5", "w") as file:
        file["x"] = x
    pd.DataFrame(x, columns=[*"abcd"]).to_parquet("out/rows.parquet")
    tf.io.write_file("out/rows.bin", x.tobytes())
    with tf.io.gfile.GFile("out/rows.gfile", "wb") as file:
        file.write(x.tobytes())
    with tarfile.open("out/rows.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(str(x[0, 0])))
    dense().fit(np.ones((8, 4)), np.ones((8, 1)), verbose=0)
"""


def test_what_a_library_writes_by_itself_is_the_chiefs_though_another_worker_comes_later(tmp_path):
    Script(tmp_path, LIBRARIES).train()
    out, x = tmp_path / "out", np.arange(32 * 4, dtype="float32").reshape(32, 4)
    assert {each.stem for each in out.iterdir()} == {"rows"}
    records = tf.data.TFRecordDataset(out / "rows.tfrecord").as_numpy_iterator()
    with h5py.File(out / "rows.h5") as file, tarfile.open(out / "rows.tar") as archive:
        tables = [np.loadtxt(out / "rows.txt"), file["x"][:], pd.read_parquet(out / "rows.parquet")]
        assert archive.getnames() == ["0.0"]
    for table in tables:
        np.testing.assert_array_equal(table, x)
    written = {(out / f"rows.{end}").read_bytes() for end in ("bin", "gfile")}
    assert written | {b"".join(records)} == {x.tobytes()}


def test_a_folder_from_before_the_run_is_still_an_error(tmp_path):
    (tmp_path / "old").mkdir()
    assert "FileExistsError" in Script(tmp_path, "os.makedirs('old')", workers=1).train(expect=2)


@pytest.mark.parametrize(
    "choice",
    ["os.environ['KERAS_BACKEND'] = sys.argv[1]", "import keras; keras.config.set_backend('jax')"],
)
def test_a_back_end_that_is_picked_at_run_time_is_not_replaced(tmp_path, choice):
    run = Script(tmp_path, "", "jax", workers=1)
    run.path.write_text(f"import os, sys\n{choice}\nimport keras\nopen('ran', 'x')")
    assert "picks Keras's jax back end" in run.train(expect=2)
    assert not (tmp_path / "ran").exists()
