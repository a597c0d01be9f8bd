"""A module's `inputs_fn` gets its worker's cores, unless the order of its calls may matter."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.system import threads

STEPS = 40


def batches(inputs_fn, monkeypatch, cores):
    monkeypatch.setattr(threads, "of_a_worker", lambda: cores)
    features = SimpleNamespace(
        spec={"x": tf.io.FixedLenFeature([], tf.float32)},
        only_picks=False,
        for_training=lambda features: (inputs_fn(features["x"]), features["x"]),
    )
    ids = np.arange(2 * STEPS).reshape(STEPS, 2)
    iterator = RecordFeed(features, range(2)).iterate(iter([[ids, ids.astype("float32")]] * 3))
    made = [next(iterator) for _ in range(STEPS)]
    np.testing.assert_array_equal([each[0] for each in made], ids)
    return np.array([each[1] for each in made])


def overlaps(spans):
    """Count the calls that began before the one before them had ended."""
    return int(np.sum(spans[1:, 0] < spans[:-1, 1]))


def slow(x):
    began = tf.timestamp()
    with tf.control_dependencies([began]):
        product = tf.linalg.expm(tf.fill([150, 150], x[0] / 1e4))
    with tf.control_dependencies([product]):
        return tf.stack([began, tf.timestamp(), tf.cast(product[0, 0], tf.float64)])


def test_batches_are_made_side_by_side_and_come_in_order(monkeypatch):
    alone, together = (batches(slow, monkeypatch, cores) for cores in (1, 4))
    assert overlaps(alone) == 0 < overlaps(together)
    np.testing.assert_array_equal(alone[:, 2], together[:, 2])


@pytest.mark.parametrize("state", ["python", "noise", "variable"])
def test_a_function_with_state_is_called_in_order(monkeypatch, state):
    count = tf.Variable(0.0)
    touch = {
        "python": lambda: tf.numpy_function(time.time, [], tf.float64),
        "noise": lambda: tf.random.uniform([]),
        "variable": lambda: count.assign_add(1),
    }[state]

    def inputs_fn(x):
        with tf.control_dependencies([touch()]):
            return slow(x)

    assert overlaps(batches(inputs_fn, monkeypatch, 4)) == 0
