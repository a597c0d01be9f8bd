"""What callbacks see and change, on two workers and across a kill, against Keras's `fit`."""

import json
import runpy
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example, write_records
from tests.support.modules import write_module
from tests.support.runs import MODELS, Run

ROWS, STEPS, EPOCHS = 9, 3, 4
START = f"""
import json, os, sys
sys.path.append({str(MODELS)!r})
import faults
from keras import layers, ops

LOG, LOSS = os.path.join(os.path.dirname(__file__), "log"), "binary_crossentropy"
OPTIMIZER = lambda: keras.optimizers.SGD(0.3, momentum=0.5)

def model_fn(context):
    start = keras.initializers.GlorotUniform(1)
    body = layers.Dense(3, "tanh", kernel_initializer=start, name="body")
    head = layers.Dense(1, "sigmoid", kernel_initializer=start)
    model = keras.Sequential([keras.Input((4,)), body, head])
    model.compile(OPTIMIZER(), LOSS, metrics=["accuracy", keras.metrics.AUC(name="auc")])
    return model

def callbacks_fn(context):
    return [Own()]
"""
CHANGES = {
    "a variable that the loss reads, set at the start and after each epoch": """
        penalty = keras.Variable(9.0, trainable=False)
        LOSS = lambda y, p: (p[:, 0] - ops.cast(y, "float32")) ** 2 + penalty * p[:, 0] ** 2
        class Own(keras.callbacks.Callback):
            def on_train_begin(self, logs):
                penalty.assign(0.5)
                self.model.optimizer.learning_rate = 0.2
            def on_epoch_end(self, epoch, logs):
                penalty.assign_add(1.0)
                self.model.optimizer.learning_rate = self.model.optimizer.learning_rate * 0.5
    """,
    "a layer is frozen, and the model compiled again": """
        class Own(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                if epoch == 0:
                    self.model.get_layer("body").trainable = False
                    self.model.compile(keras.optimizers.Adam(0.05), "mse")
                    self.model.make_train_function()
                    self.model.make_test_function()
    """,
    "the rate follows the batch, and a batch hook stops the run": """
        class Own(keras.callbacks.Callback):
            seen = 0
            def on_train_batch_begin(self, batch, logs):
                self.model.optimizer.learning_rate = 0.1 * (batch + 1)
            def on_train_batch_end(self, batch, logs):
                self.seen += 1
                self.model.stop_training = self.seen == 11
    """,
}
KILL = [{"at": "save", "step": 9, "do": "kill"}]


def train(folder, data, changes, faults=(), **options):
    """Each batch holds all the rows, so their order cannot matter."""
    module = write_module(folder, START + textwrap.dedent(changes))
    rows = write_records(folder / "rows", [example(**row) for row in data.train[:ROWS]])
    options |= {"steps": STEPS * EPOCHS, "eval_every_steps": STEPS, "global_batch_size": ROWS}
    run = Run(folder, data, faults, module=module, train=rows, eval=rows, **options)
    run.train()
    return run


def fit(folder, data):
    module = runpy.run_path(str(folder / "module_under_test.py"))
    x, y = (np.array([row[key] for row in data.train[:ROWS]]) for key in ("x", "label"))
    batch, model = tf.data.Dataset.from_tensors((np.float32(x), y)), module["model_fn"](None)
    options = {"validation_data": batch, "shuffle": False, "verbose": 0}
    model.fit(batch.repeat(STEPS), epochs=EPOCHS, callbacks=module["callbacks_fn"](None), **options)
    return model


def weights_of(run):
    return keras.saving.load_model(run.dir / "model.keras", compile=False).get_weights()


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_reaches_every_worker_and_outlives_a_kill(tmp_path, data, kind):
    run = train(tmp_path, data, CHANGES[kind], KILL)
    assert run.events("restored")[1]["step"] >= 9
    for ours, theirs in zip(weights_of(run), fit(tmp_path, data).get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.soak
def test_a_trainable_flag_takes_effect_without_a_compile(tmp_path, data):
    changes = """
        class Own(keras.callbacks.Callback):
            def on_epoch_end(self, epoch, logs):
                self.model.get_layer("body").trainable = epoch == 2
                kernels = [layer.kernel.numpy().tolist() for layer in self.model.layers]
                open(f"{LOG}{epoch}", "w").write(json.dumps(kernels))
    """
    train(tmp_path, data, changes, KILL)
    kernels = [json.loads((tmp_path / f"log{epoch}").read_text()) for epoch in range(EPOCHS)]
    body, head = zip(*kernels, strict=True)
    assert body[0] == body[1] == body[2] != body[3]
    assert head[0] != head[1] != head[2] != head[3]


def test_the_hooks_and_their_logs_are_those_of_fit(tmp_path, data):
    changes = """
        def noting(name):
            def hook(self, *arguments, logs=None):
                numbers = [each for each in arguments if isinstance(each, int)]
                logs = next((each for each in arguments if isinstance(each, dict)), logs or {})
                print(json.dumps([name, numbers, logs], default=float), file=open(LOG, "a"))
            return hook
        kinds = ("train", "test", "epoch", "train_batch", "test_batch")
        names = [f"on_{kind}_{end}" for kind in kinds for end in ("begin", "end")]
        Own = type("Own", (keras.callbacks.Callback,), {name: noting(name) for name in names})
    """

    def take_log():
        lines = (tmp_path / "log").read_text().splitlines()
        (tmp_path / "log").unlink()
        return [json.loads(line) for line in lines]

    run = train(tmp_path, data, changes)
    ours = take_log()
    fit(tmp_path, data)
    theirs = take_log()
    assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    for (name, _, logs), (*_, expected) in zip(ours, theirs, strict=True):
        assert logs == pytest.approx(expected, abs=1e-5), name
    assert "Own has a hook for each batch" in run.output
    last = {name: value for name, value in theirs[-1][2].items() if "val_" not in name}
    assert run.status()["training_metrics"] == pytest.approx(last, abs=1e-5)


def test_stock_callbacks_and_mlflows(tmp_path, data):
    changes = """
        os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
        import mlflow.keras
        mlflow.set_tracking_uri(f"file://{LOG}-mlflow")
        def callbacks_fn(context):
            stock = keras.callbacks
            return [
                stock.TensorBoard(f"{LOG}-board", histogram_freq=1),
                stock.BackupAndRestore(f"{LOG}-backup"),
                stock.TerminateOnNaN(),
                stock.EarlyStopping("auc", mode="max", patience=9),
                mlflow.keras.MlflowCallback(),
            ]
    """
    run = train(tmp_path, data, changes)
    assert "BackupAndRestore is not called: the run saves and resumes by itself" in run.output
    assert "hook for each batch" not in run.output
    (file,) = (tmp_path / "log-board/train").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    steps = [e.step for e in events if any(v.tag == "epoch_auc" for v in e.summary.value)]
    assert steps == list(range(EPOCHS))
    (curve,) = (tmp_path / "log-mlflow").rglob("metrics/val_loss")
    values = [float(line.split()[1]) for line in curve.read_text().splitlines()]
    assert len(values) == EPOCHS
    assert values[-1] == pytest.approx(run.status()["metrics"]["loss"])
