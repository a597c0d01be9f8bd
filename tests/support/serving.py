"""Small SavedModels that are not ours, and a preview server inside the test's process."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tfx_convoy.serving import promotion, requests
from tfx_convoy.serving.model_config import read_config
from tfx_convoy.serving.options import Promotion
from tfx_convoy.serving.preview import models
from tfx_convoy.serving.preview.grpc_api import grpc_server
from tfx_convoy.serving.preview.rest_api import rest_server
from tfx_convoy.serving.registry import WARMUP
from tfx_convoy.storage import Store

X = {"x": tf.io.FixedLenFeature([4], tf.float32)}
EXAMPLES = tf.TensorSpec([None], tf.string, "examples")


def save_model(folder, compute=None, scale=1.0, spec=X, root=None):
    """By default both signatures give `scale` times the sum of x."""
    root = root or tf.Module()
    root.scale = tf.Variable(scale)

    @tf.function(input_signature=[EXAMPLES], autograph=False)
    def serve(examples):
        features = tf.io.parse_example(examples, spec)
        total = tf.reduce_sum(features["x"], 1, keepdims=True) * root.scale
        outputs = compute(total, features) if compute else total
        return outputs if isinstance(outputs, dict) else {"outputs": outputs}

    @tf.function(autograph=False)
    def named(x, city):
        return {"total": tf.reduce_sum(x, 1) * root.scale, "city": city, "city_bytes": city}

    specs = tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([None], tf.string, "city")
    signatures = {"serving_default": serve, "named": named.get_concrete_function(*specs)}
    tf.saved_model.save(root, str(folder), signatures)
    return folder


def warmup_expecting(folder, answer):
    """One request whose x adds up to 4."""
    inputs = {"examples": np.array([example(x=np.ones(4))], object)}
    log = requests.prediction_log("serving_default", inputs, {"outputs": np.float32([[answer]])})
    requests.write_logs(str(folder / "warmup"), [log])
    return {WARMUP: (folder / "warmup").read_bytes()}


def push(model, base, said=None, extras=None, **options):
    say = (said if said is not None else []).append
    settings = Promotion(**{"config_poll_seconds": 0} | options)
    return promotion.push(str(model), str(base), settings, say, extras=extras).version


def dummy_model(folder, content=b"weights"):
    """Enough for a push that no server watches."""
    store = Store(str(folder))
    store.write("variables/variables.data", content)
    store.write("saved_model.pb", b"")
    return folder


@contextlib.contextmanager
def preview(config_file, poll_seconds=0.05):
    said, stop = [], threading.Event()
    loaded = models.Models(lambda: read_config(str(config_file)), said.append)
    grpc, rest = grpc_server(loaded, 1 << 20), rest_server(loaded, "127.0.0.1", 0, 1 << 20)
    port = grpc.add_insecure_port("127.0.0.1:0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(models, "_POLL_SECONDS", poll_seconds)
        loaded.poll()
        grpc.start()
        threading.Thread(target=rest.serve_forever, daemon=True).start()
        threading.Thread(target=loaded.keep_polling, args=[stop], daemon=True).start()
        addresses = {"grpc": f"127.0.0.1:{port}", "rest": f"http://127.0.0.1:{rest.server_port}"}
        try:
            yield SimpleNamespace(models=loaded, said=said, addresses=addresses)
        finally:
            stop.set()
            grpc.stop(0)
            rest.shutdown()
            rest.server_close()
