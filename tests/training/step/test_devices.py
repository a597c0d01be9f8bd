"""Variables that are not where the step runs, and the copies that further devices have."""

from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tests.support.modules import Stepper, cpu_devices, make_job
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.loop.hooks import Hooks
from tfx_convoy.training.model.callbacks import Callbacks

WIDE = """
    def model_fn(context):
        x = keras.Input((4,), name="x")
        with tf.device("%s"):
            hidden = keras.layers.Dense(20_000, name="wide")(x)
        model = keras.Model(x, keras.layers.Dense(1)(hidden))
        model.compile(keras.optimizers.Adam(1e-4), "mse")
        return model
"""


@pytest.fixture
def records(data):
    return [example(**row) for row in data.train[:8]]


@pytest.mark.parametrize("count", [1, 2])
def test_a_weight_on_another_device_trains_and_stays_there(tmp_path, data, records, count):
    weights = []
    for device in ("CPU:0", "CPU:3"):
        stepper = Stepper(make_job(tmp_path, data, WIDE % device), records, [], cpu_devices(count))
        stepper.run(0, 3)
        weights.append(stepper.user_model.model.get_layer("wide").kernel)
    np.testing.assert_allclose(weights[0].numpy(), weights[1].numpy(), atol=1e-6)
    _, copies = stepper.devices._mirrors._pairs.get(id(weights[1].value.handle), (None, {}))
    assert [each.device[-5:] for each in copies.values()] == ["CPU:3"] * (count - 1)


def test_a_hook_has_only_what_it_has_changed_copied_to_further_devices(tmp_path, data, records):
    stepper = Stepper(make_job(tmp_path, data), records, [], cpu_devices(4))
    state, model = stepper.program.state, stepper.user_model.model
    bias = model.trainable_weights[-1]
    change = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: bias.assign([7]))
    callbacks, reporter = Callbacks([change], model, keras), SimpleNamespace(enter=len)
    hooks = Hooks(callbacks, state, Alone(), reporter, True, print)
    hooks.prepare({}, resuming=False)
    kind, assigned = type(bias.value), []

    def assign(variable, *args, own=kind.assign, **kwargs):
        assigned.append(variable)
        return own(variable, *args, **kwargs)

    with mock.patch.object(kind, "assign", assign):
        hooks.call("on_train_batch_end", 0, {})
    copies = [each for each in assigned if each.dtype == tf.float32 and each.shape.rank]
    assert [each.numpy().tolist() for each in copies] == [[7]] * 4
