"""Programs that use the libraries around Keras. The right values are those of a plain run."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import urllib3

from tests.safety.scripts import Script
from tests.support.servers import mlflow_server
from tests.support.serving import preview, push

pytestmark = pytest.mark.ecosystem

FINE_TUNING = """
    import keras_hub
    things = ["film", "meal", "book", "hotel", "concert", "service"]
    verdicts = [["awful", "boring", "terrible", "poor"], ["great", "lovely", "superb", "fine"]]
    rows = [(f"the {x} was {word}", n) for x in things for n in (0, 1) for word in verdicts[n]]
    texts, labels = map(np.array, zip(*rows))
    folder = os.environ["PRETRAINED_MODEL"]
    tokens = keras_hub.models.BertTextClassifierPreprocessor.from_preset(folder, sequence_length=8)
    backbone = keras_hub.models.BertBackbone.from_preset(folder)
    model = keras_hub.models.BertTextClassifier(backbone, 2, tokens)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss)
    data = tf.data.Dataset.from_tensor_slices((texts, labels)).shuffle(48).batch(8)
    model.fit(data, epochs=3, callbacks=[watcher(1)], verbose=0)

    unseen = ["the trip was dreadful", "the trip was wonderful"]
    save(model.predict(unseen, verbose=0))
    model.export("model")
    if tfx_convoy.is_chief():
        np.savez("request", **{name: np.int32(ids) for name, ids in tokens(unseen).items()})
"""
RETRIEVAL = """
    import keras_rs
    draws = np.random.default_rng(0)
    users = draws.integers(0, 20, 96)
    items = (3 * users + draws.integers(0, 2, 96)) % 30

    class Towers(keras.Model):
        def __init__(self):
            super().__init__()
            self.users, self.items = keras.layers.Embedding(20, 8), keras.layers.Embedding(30, 8)
            self.cross = keras_rs.layers.FeatureCross()
            self.accidents = keras_rs.layers.RemoveAccidentalHits()
        def call(self, ids):
            return self.cross(self.users(ids))
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            scores = keras.ops.matmul(y_pred, keras.ops.transpose(self.items(y)))
            hits = keras.ops.eye(keras.ops.shape(scores)[0])
            scores = self.accidents(scores, hits, y)
            return keras.ops.mean(keras.losses.categorical_crossentropy(hits, scores, True))

    model = Towers()
    model.compile(keras.optimizers.SGD(0.5))
    model.fit(users, items, 16, 3, callbacks=[watcher(1)], shuffle=False, verbose=0)
    ranker = keras.Sequential([keras.Input((5, 4)), keras.layers.Dense(1), keras.layers.Flatten()])
    ranker.compile("sgd", keras_rs.losses.PairwiseHingeLoss(), metrics=[keras_rs.metrics.NDCG()])
    lists = draws.normal(size=(32, 5, 4))
    ranker.fit(lists, (lists[..., 0] > 0) * 1.0, 8, 2, shuffle=False, verbose=0)
    save(*model.get_weights(), *ranker.get_weights())
"""
SEARCH = """
    import keras_tuner, tempfile
    x = np.random.default_rng(0).normal(size=(64, 4))

    def build(choices):
        keras.utils.set_random_seed(0)
        return dense(choices.Choice("activation", ["relu", "tanh", "linear"]))

    tuner = keras_tuner.GridSearch(build, "val_loss", directory=tempfile.mkdtemp())
    tuner.search(x, x.sum(1), epochs=3, validation_split=0.25, shuffle=False, verbose=0)
    scores = [trial.score for trial in tuner.oracle.get_best_trials(3)]
    save(scores, *tuner.get_best_models()[0].get_weights())
"""
TRACKED = """
    import mlflow, mlflow.keras
    x = np.random.default_rng(0).normal(size=(64, 4))
    if tfx_convoy.is_chief():
        mlflow.set_experiment("own")
        mlflow.start_run()
    history = dense().fit(x, x.sum(1), epochs=3, callbacks=[mlflow.keras.MlflowCallback()])
    save(history.history["loss"])
    mlflow.end_run()
"""


def plainly(run):
    environment = os.environ | {"PLAIN": "1"}
    subprocess.run([sys.executable, run.path], cwd=run.folder, env=environment, check=True)
    return run.result()


def test_a_pretrained_model_is_fine_tuned_through_a_kill_and_served(tmp_path):
    trial = subprocess.run([sys.executable, "-c", "import keras_hub"], capture_output=True)
    if trial.returncode and not keras.version().startswith("3.15."):
        pytest.skip(f"keras-hub itself does not import on Keras {keras.version()}")
    run = Script(tmp_path, FINE_TUNING, checkpoint_every_steps=None)
    run.train()
    assert (run.status()["restarts"], run.status()["warnings"]) == (1, [])
    ours = run.result()
    push(tmp_path / "model", tmp_path / "serving", model_name="reviews")
    request = {name: ids.tolist() for name, ids in np.load(tmp_path / "request.npz").items()}
    with preview(tmp_path / "serving/models.config") as server:
        address = f"{server.addresses['rest']}/v1/models/reviews:predict"
        answer = urllib3.request("POST", address, body=json.dumps({"inputs": request})).json()
    assert np.argmax(answer["outputs"], 1).tolist() == [0, 1]
    np.testing.assert_allclose(np.ravel(answer["outputs"]), ours, atol=1e-4)
    np.testing.assert_allclose(ours, plainly(run), atol=0.02)


@pytest.mark.parametrize("text", [RETRIEVAL, SEARCH], ids=["keras-rs", "keras-tuner"])
def test_a_program_gives_what_it_does_alone(tmp_path, text):
    run = Script(tmp_path, text)
    run.train()
    ours = run.result()
    np.testing.assert_allclose(ours, plainly(run), 1e-3, 1e-5)


def test_mlflows_own_callback_logs_each_epoch_once(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    with mlflow_server(tmp_path) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
        (run := Script(tmp_path, TRACKED)).train()
        client = MlflowClient(server)
        (own,) = client.search_runs([client.get_experiment_by_name("own").experiment_id])
        losses = [each.value for each in client.get_metric_history(own.info.run_id, "loss")]
    np.testing.assert_allclose(losses, run.result(), 1e-6)
