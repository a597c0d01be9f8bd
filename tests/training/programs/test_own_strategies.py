"""A program that relies on its strategy gets what TensorFlow's real one gives it."""

import os

import numpy as np
import pytest

from tests.safety.scripts import Script

START = """
    import json, tf_keras
    library = %s
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    place = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    x = np.random.default_rng(2).normal(size=(64, 3)).astype("float32")
    y = x @ np.array([[1.0], [2.0], [3.0]], "float32")
"""
OWN_STEP = """
    class Line(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(1, kernel_initializer="zeros")
            self.norm, self.error = NORM, library.metrics.Mean("error")
        def call(self, rows, training=False):
            return self.dense(self.norm(rows, training=training))
        def train_step(self, data):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)
                share = error / strategy.num_replicas_in_sync
            weights = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(share, weights), weights))
            self.error.update_state(error)
            return {"error": self.error.result()}

    with strategy.scope():
        model = Line()
        model(x[:1])
        model.compile(library.optimizers.SGD(0.05))
    history = model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(16), epochs=2, verbose=0)
    save(*model.get_weights(), history.history["error"])
"""
BY_HAND = """
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    data = tf.data.Dataset.from_tensor_slices((x[place::2], y[place::2])).batch(8)
    with strategy.scope():
        model = library.Sequential([library.Input((3,)), library.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
        model.compile(library.optimizers.SGD(0.05), "mse")
    model.fit(data.with_options(options), epochs=2, verbose=0)
    save(*model.get_weights())
"""  # noqa: E501


def trained(folder, text, **options):
    folder.mkdir(exist_ok=True)
    run = Script(folder, text, checkpoint_every_steps=None, **options)
    run.train()
    return run


def by_numpy():
    """Plain gradient descent on batches of 16, which is what two replicas of 8 rows add up to."""
    x = np.random.default_rng(2).normal(size=(64, 3))
    weights = np.zeros(3)
    for rows in np.split(x, 4) * 2:
        weights -= 0.05 * 2 * rows.T @ (rows @ (weights - [1, 2, 3])) / 16
    return weights


def test_a_step_of_its_own_means_what_it_does_under_the_real_strategy(tmp_path):
    text = START % "tf_keras" + OWN_STEP.replace("NORM", "library.layers.BatchNormalization()")
    ours, real = (
        trained(tmp_path / "ours", text),
        trained(tmp_path / "real", text, no_share_fit=True),
    )
    assert (ours.status()["loop"], real.status()["loop"]) == ("fit", "own")
    np.testing.assert_allclose(ours.result(), real.result(), 1e-4, 1e-6)


def test_so_it_does_on_keras_3(tmp_path):
    step = OWN_STEP.replace("NORM", "keras.layers.Identity()").replace(
        'zeros")', 'zeros", use_bias=False)'
    )
    run = trained(tmp_path, START % "keras" + step)
    np.testing.assert_allclose(run.result()[:3], by_numpy(), 1e-4)


def test_data_that_is_sliced_by_task_gets_the_real_strategy_on_keras_2(tmp_path):
    text = START % "tf_keras" + BY_HAND
    ours, real = (
        trained(tmp_path / "ours", text),
        trained(tmp_path / "real", text, no_share_fit=True),
    )
    assert "distributes its own training" in ours.output
    assert ours.status()["restarts"] == 0
    np.testing.assert_array_equal(ours.result(), real.result())


def test_on_keras_3_all_of_its_slices_are_trained_on(tmp_path):
    run = trained(tmp_path, START % "keras" + BY_HAND)
    assert "cannot be repeated" not in run.output
    np.testing.assert_allclose(run.result(), by_numpy(), 1e-4)


@pytest.mark.parametrize(
    ("line", "loop", "total"),
    [
        ("total = team.reduce('SUM', team.run(lambda: tf.ones([])), None)", "own", 2),
        ("total = orchestration.run(); dense().fit(np.ones((4, 4)), np.ones(4))", "fit", 7),
    ],
)
def test_only_what_a_program_does_tells_whether_it_distributes_itself(tmp_path, line, loop, total):
    text = f"""
        team = tf.distribute.MultiWorkerMirroredStrategy()
        orchestration = type("Orchestration", (), {{"run": lambda: 7}})
        {line}
        save(total, os.stat("/proc/self/ns/net").st_ino)
    """
    run = trained(tmp_path, text)
    assert (run.status()["loop"], run.result()[0]) == (loop, total)
    is_hidden = run.result()[1] != os.stat("/proc/self/ns/net").st_ino
    assert (is_hidden or "ports are open" in run.output) == (loop == "own")
