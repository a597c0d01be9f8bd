"""Workers that come after a fault run their predecessors' graph."""

import pytest

from tests.support.runs import MODELS, Run

pytestmark = pytest.mark.soak

MODULE = """
import faults, keras, numpy as np, tensorflow as tf

def feature_spec_fn():
    spec = {"x": ([4], tf.float32), "city": ([], tf.string), "label": ([], tf.int64)}
    return {name: tf.io.FixedLenFeature(*each) for name, each in spec.items()}

def reach(step):
    faults.reach("step", step)

class Towers(keras.Model):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        words = (["oslo", "lima"], ["pune", "oslo"])
        self.lookups = [keras.layers.StringLookup(vocabulary=each) for each in words]
        self.tables = [keras.layers.Embedding(3, 4) for _ in words]
        self.mixing = tf.constant(np.random.default_rng(0).normal(size=(12, 40)), tf.float32)
        self.last = keras.Sequential([keras.layers.Dropout(0.2), keras.layers.Dense(1)])

    def call(self, inputs, training=False):
        if training and not tf.executing_eagerly():
            print("The model is traced.")
            called = reach if self.calls == "function" else lambda step: reach(step)
            tf.numpy_function(called, [self.optimizer.iterations.value], [])
        rows = [table(find(inputs["city"])) for table, find in zip(self.tables, self.lookups)]
        return self.last(tf.concat([inputs["x"], *rows], 1) @ self.mixing, training=training)

def model_fn(context):
    model, own = Towers(context.custom_config["calls"]), context.custom_config["own_loss"]
    model.compile("adam", (lambda y, p: keras.losses.mean_squared_error(y, p)) if own else "mse")
    return model
"""


@pytest.mark.parametrize(
    ("config", "options", "is_kept"),
    [
        ('{"calls": "function", "own_loss": 0}', {"shards": 5, "no_shared_memory": True}, True),
        ('{"calls": "function", "own_loss": 0}', {"shards": 7, "workers": 3}, True),
        ('{"calls": "function", "own_loss": 1}', {}, True),
        ('{"calls": "function", "own_loss": 0}', {"strategy": "mpi"}, True),
        ('{"calls": "closure", "own_loss": 0}', {"workers": 1}, False),
    ],
)
def test_tables_constants_and_functions_find_their_places(data, tmp_path, config, options, is_kept):
    (module := tmp_path / "towers.py").write_text(MODULE)
    (tmp_path / "faults.py").write_text((MODELS / "faults.py").read_text())
    options = options | {"module": module, "custom_config": config, "steps": 60, "eval": None}
    calm = Run(tmp_path / "calm", data, **options)
    hit = Run(tmp_path / "hit", data, [{"at": "step", "step": 30, "do": "kill"}], **options)
    traces = []
    for run in (calm, hit):
        run.train()
        traces.append((run.dir / "logs/term-1-rank-0.log").read_text().count("model is traced"))
    assert hit.status()["restarts"] == 1
    assert hit.model_bits() == calm.model_bits()
    # The survey builds the model, and so traces it three times.
    assert traces[1] - traces[0] == (3 if is_kept else 4)
