"""Workers that come after a fault run their predecessors' graph."""

import pytest

from tests.safety.scripts import Script
from tests.support.runs import MODELS, Run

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
            called = reach if self.calls == "function" else lambda step: reach(step)
            tf.numpy_function(called, [self.optimizer.iterations.value], [])
        rows = [table(find(inputs["city"])) for table, find in zip(self.tables, self.lookups)]
        return self.last(tf.concat([inputs["x"], *rows], 1) @ self.mixing, training=training)

def model_fn(context):
    model, own = Towers(context.custom_config["calls"]), context.custom_config["own_loss"]
    model.compile("adam", (lambda y, p: keras.losses.mean_squared_error(y, p)) if own else "mse")
    return model
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ('{"calls": "function", "own_loss": 0}', {"shards": 5, "no_shared_memory": True}),
        ('{"calls": "function", "own_loss": 0}', {"shards": 7, "workers": 3}),
        ('{"calls": "function", "own_loss": 1}', {}),
        ('{"calls": "function", "own_loss": 0}', {"strategy": "mpi"}),
        ('{"calls": "closure", "own_loss": 0}', {"workers": 1}),
    ],
)
def test_tables_constants_and_functions_find_their_places(data, tmp_path, config, options):
    (module := tmp_path / "towers.py").write_text(MODULE)
    (tmp_path / "faults.py").write_text((MODELS / "faults.py").read_text())
    options = options | {"module": module, "custom_config": config, "steps": 60, "eval": None}
    calm = Run(tmp_path / "calm", data, **options)
    hit = Run(tmp_path / "hit", data, [{"at": "step", "step": 30, "do": "kill"}], **options)
    for run in (calm, hit):
        run.train()
    assert hit.status()["restarts"] == 1
    assert hit.model_bits() == calm.model_bits()


def test_a_script_emits_its_step_only_in_its_first_attempt(tmp_path):
    text = """
        from tfx_convoy.training.step.builder import Step
        def emit(*given, own=Step.emit, **named):
            print("The step is emitted.")
            return own(*given, **named)
        Step.emit = emit if "PLAIN" not in os.environ else Step.emit
        x, model = np.random.normal(size=(32, 4)).astype("float32"), dense()
        model.fit(x, x[:, 0], batch_size=8, epochs=3, callbacks=[watcher(1)], verbose=0)
        save(*model.get_weights())
    """
    run = Script(tmp_path, text)
    assert run.train().count("The step is emitted.") == 1
    assert run.status()["restarts"] == 1
    run.assert_as_in_plain_keras()
