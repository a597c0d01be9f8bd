"""There is no TPU here, so three things stand in for one.

XLA's CPU back end compiles the cores' program. MirroredStrategy, which has TPUStrategy's
interface, runs it on two devices. The real TPUStrategy traces it for cores that are only named.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import example
from tests.support.modules import Stepper, make_job
from tests.support.runs import MODELS, Run
from tfx_convoy.config.options import Distribution
from tfx_convoy.errors import InputError
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.training import graphs
from tfx_convoy.training.backends.tpu import cores as tpu
from tfx_convoy.training.reduce.collective import Collective

# varied.py, with its text looked up on the host.
VARIED = (MODELS / "varied.py").read_text().replace('(), dtype="string"', '(), dtype="int64"')
VARIED = VARIED.replace('layers.StringLookup(vocabulary=["oslo", "lima", "pune"])', "")
VARIED += """
LOOKUP = layers.StringLookup(vocabulary=["oslo", "lima", "pune"])
inputs_fn = lambda features: features | {"city": LOOKUP(features["city"])}
"""
RECIPE = {
    "label_key": {name: name for name in ("label", "amount", "tags")},
    "sample_weight_key": "weight",
    "custom_config": {"activity": 0},
}


class OneXlaCore(tf.distribute.MirroredStrategy):
    def __init__(self):
        super().__init__(["CPU:1"])
        self.programs = []

    def run(self, function, args):
        def compiled(tensors):
            assert all(tensor.shape.is_fully_defined() for tensor in tensors)
            self.programs.append(function)
            return tf.function(function, jit_compile=True, autograph=False)(tensors)

        return super().run(compiled, args)


class TwoCpuCores(tpu.Tpu):
    def __init__(self):
        super().__init__(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))

    def sum(self, tensor, key=None):
        if key is None:
            key = self.sums_traced = self.sums_traced + 1
        return Collective(7, 0, 2).sum_in_graph(tensor, 7000 + key, None)


def stepper(folder, data, devices, changes=VARIED, recipe=RECIPE):
    records = [example(**row) for row in data.train[:16]]
    return Stepper(make_job(folder, data, changes, **recipe), records, [], devices)


def evaluate(trainer, data):
    """101 rows in batches of 16, so the last has 5 and one of two cores gets only padding."""
    return trainer.evaluate([example(**row) for row in data.eval])


def outcome(trainer, data):
    assert trainer.run(0, 12).finite
    trainer.program.pull_state()
    return [variable.numpy() for variable in trainer.program.state.variables], evaluate(
        trainer, data
    )


@pytest.fixture(scope="module")
def on_one_cpu(tmp_path_factory, data):
    return outcome(stepper(tmp_path_factory.mktemp("cpu"), data, None), data)


def assert_same(actual, expected):
    for left, right in zip(actual[0], expected[0], strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-5)
    assert actual[1] == pytest.approx(expected[1], rel=1e-4)


def test_step_and_evaluation_compile_whole_under_xla_with_static_shapes(tmp_path, data, on_one_cpu):
    core = OneXlaCore()
    assert_same(outcome(stepper(tmp_path, data, tpu.Tpu(core)), data), on_one_cpu)
    assert len(core.programs) == 2


def test_two_cores_with_padded_evaluation_give_one_devices_result(tmp_path, data, on_one_cpu):
    assert_same(outcome(stepper(tmp_path, data, TwoCpuCores()), data), on_one_cpu)


def test_a_bfloat16_model_with_dropout_exports_for_the_cpu(tmp_path, data):
    changes = """
        keras.config.set_dtype_policy("mixed_bfloat16")
        layers = [keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1, "sigmoid")]
        model_fn = lambda _: compiled(keras.Sequential(layers), keras.optimizers.Adam(0.1))
    """
    try:
        trainer = stepper(tmp_path, data, tpu.Tpu(OneXlaCore()), changes, {})
    finally:
        keras.config.set_dtype_policy("float32")
    trainer.run(0, 60)
    assert trainer.user_model.model.optimizer.iterations == 60
    trainer.program.pull_state()
    trainer.export()
    with SessionModel(tmp_path / "run/model") as model:
        chances = model.predict([example(**row) for row in data.eval])["outputs"][:, 0]
    assert chances.dtype == np.float32
    assert np.mean((chances > 0.5) == [row["label"] for row in data.eval]) > 0.8


@contextlib.contextmanager
def named_cores(count):
    """Only what needs the hardware is replaced, and by mocks with the real signatures."""
    names = [f"/job:localhost/replica:0/task:0/device:TPU:{core}" for core in range(count)]
    system = SimpleNamespace(devices=[SimpleNamespace(name=name) for name in names], num_hosts=1)
    system.num_cores = system.num_of_cores_per_host = count
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver
    with (
        mock.patch.object(resolver, "get_tpu_system_metadata", autospec=True, return_value=system),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system", autospec=True) as start,
    ):
        yield start


def test_the_real_tpu_strategy_traces_the_step_and_the_evaluation(tmp_path, data):
    with (
        named_cores(4) as initialize,
        mock.patch.object(graphs, "trace", wraps=graphs.trace) as spy,
    ):
        devices = tpu.connect(make_job(tmp_path, data))
        trainer = stepper(tmp_path, data, devices)
        with pytest.raises(
            tf.errors.OpError, match="TPU"
        ):  # traced, but there is nothing to run on
            evaluate(trainer, data)
    (resolver,) = initialize.call_args.args
    assert resolver.master() == ""
    assert str(devices.placement) == "1 worker with 4 TPU devices (tpu)"
    (loop,) = (call.args for call in spy.call_args_list if "trace_steps" in str(call.args[0]))
    assert {"TPUReplicateMetadata", "CrossReplicaSum"} <= graphs.op_types(graphs.trace(*loop))


@pytest.mark.parametrize(
    ("batch_size", "devices", "message"),
    [(6, None, "a multiple of 4"), (8, 2, "uses all 4 cores")],
)
def test_the_cores_need_equal_shares(tmp_path, data, batch_size, devices, message):
    job = make_job(tmp_path, data, global_batch_size=batch_size)
    job = job.model_copy(update={"distribution": Distribution(devices_per_worker=devices)})
    with named_cores(4), pytest.raises(InputError, match=message):
        tpu.connect(job)


@pytest.mark.parametrize(
    "spec", [tf.TensorSpec([8], tf.string), tf.TensorSpec([8, None]), tf.SparseTensorSpec([8, 3])]
)
def test_what_a_core_cannot_take_is_named(spec):
    with pytest.raises(InputError, match=r"inputs/city is .* in inputs_fn or Transform"):
        tpu.Tpu(OneXlaCore()).check_batch(({"city": spec}, tf.TensorSpec([8]), None))


def test_without_a_tpu_the_run_fails_at_once(tmp_path, data):
    run = Run(tmp_path, data, workers=1, strategy="tpu")
    assert "strategy tpu found no TPU on this machine" in run.train(expect=2)
    assert "Traceback" not in run.output
    assert run.status()["restarts"] == 0
