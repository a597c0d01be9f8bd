"""Trains a model module twice in this process: on several devices, and by Keras's own `fit`."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tests.support.modules import Stepper, cpu_devices, make_job
from tfx_convoy.config.placement import Placement
from tfx_convoy.training.step.devices import Devices

ROWS, STEPS = 11, 4  # neither two devices nor three share the batch evenly


class Pair:
    """Each step has the same rows. Evaluation has two full batches and one of four rows."""

    def __init__(self, folder, data, changes, devices=3, hosts=(), distribution=None, **recipe):
        """With `hosts`, which are reducers, each is a worker on a thread, and none can evaluate."""
        job = make_job(folder, data, changes, **recipe)
        job = job.model_copy(
            update={"eval_files": job.train_files, "distribution": distribution or job.distribution}
        )
        self._train = [example(**row) for row in data.train[:ROWS]]
        self._eval = [example(**row) for row in data.eval[: 2 * ROWS + 4]]
        self._recipe, self.notices = job.recipe, []
        placement = Placement(strategy="multi-worker", workers=len(hosts))
        each = [Devices(placement, host.rank, host) for host in hosts] or [cpu_devices(devices)]
        self.steppers = [Stepper(job, self._train, self.notices, own) for own in each]
        self.stepper = self.steppers[0]
        self.ours = self.stepper.user_model.model

        self._module = runpy.run_path(str(folder / "module_under_test.py"))
        context = SimpleNamespace(global_batch_size=ROWS, replica_batch_size=ROWS)
        self.theirs = self._module["model_fn"](context)

    @property
    def is_split(self):
        return not any("WARNING" in notice for notice in self.notices)

    def run(self, first, last):
        with ThreadPoolExecutor(len(self.steppers)) as pool:
            return list(pool.map(lambda stepper: stepper.run(first, last), self.steppers))

    def assert_equal_training(self, tolerance=1e-5):
        _sum_repeated_rows_first(self.theirs.optimizer)
        batches = self._dataset(self._train)
        self._start_alike(next(iter(batches)))
        history = self.theirs.fit(batches.repeat(STEPS), shuffle=False, verbose=0).history
        assert all(result.finite for result in self.run(0, STEPS))

        for ours, theirs in zip(self.ours.weights, self.theirs.weights, strict=True):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=ours.path)
        last = {name: values[0] for name, values in history.items()}
        assert_close(self.stepper.program.state.logs(), last, tolerance)

    def assert_equal(self, tolerance=1e-5, rows=None):
        self.assert_equal_training(tolerance)
        rows = self._eval[:rows]
        expected = self.theirs.evaluate(self._dataset(rows), return_dict=True, verbose=0)
        assert_close(self.stepper.evaluate(rows), expected, tolerance)

    def _start_alike(self, batch):
        if len(self.theirs.weights) < len(self.ours.weights):  # its layers are not built yet
            self.theirs(keras.utils.unpack_x_y_sample_weight(batch)[0])
        self.theirs.set_weights(self.ours.get_weights())
        # Built inside fit's graph, on TensorFlow, it would not get its copy of the weights.
        if isinstance(self.theirs.optimizer, keras.optimizers.ScheduleFreeAdamW):
            self.theirs.optimizer.build(self.theirs.trainable_weights)

    def _dataset(self, records):
        def parse(batch):
            features = tf.io.parse_example(batch, self._module["SPEC"])
            targets = self._recipe.label_key, self._recipe.sample_weight_key
            y, weights = (keys and tf.nest.map_structure(features.get, keys) for keys in targets)
            x = self._module.get("inputs_fn", lambda features: features["x"])(features)
            return keras.utils.pack_x_y_sample_weight(x, y, weights)

        return tf.data.Dataset.from_tensor_slices(records).batch(ROWS).map(parse)


def _sum_repeated_rows_first(optimizer):
    """As Keras does on JAX and PyTorch. On TensorFlow it squares a table's gradient row by row."""
    apply = optimizer.apply
    optimizer.apply = lambda grads, weights: apply([*map(tf.convert_to_tensor, grads)], weights)


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        ours, theirs = (np.ravel(np.array(each, float)) for each in (actual[name], value))
        assert ours == pytest.approx(theirs, tolerance, tolerance, nan_ok=True), name
