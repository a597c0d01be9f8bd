"""Pins what a mesh needs of the private parts of TensorFlow and JAX."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tfx_convoy.training import function_internals, graphs
from tfx_convoy.training.step.tables import unique_rows
from tfx_convoy.training.step.xla import noise

IMPORTS = """
import jax, keras, numpy as np, tensorflow as tf
jax.config.update("jax_num_cpu_devices", 2)
from tfx_convoy.config.placement import Placement
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.tracing import Tracer
from tfx_convoy.training.step.xla.layout import lay_out
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.step.xla.step import MeshStep
from tfx_convoy.training.step.xla.tracing import for_xla

layers = keras.layers
"""
FOR_OTHER_DEVICES = """
model = keras.Sequential([
    keras.Input((4,), dtype="int64"), layers.Embedding(9, 4), layers.Conv1D(4, 2),
    layers.BatchNormalization(), layers.Dropout(0.5), layers.GRU(2), layers.Dense(3, "softmax"),
])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
spec = tf.TensorSpec([8, 4], tf.int64), tf.TensorSpec([8], tf.int64)
traced = Tracer(model, patches=[lambda: for_xla(model)]).trace(spec, 8)
placement = Placement(devices_per_worker=2, mesh={"batch": 2})
devices = Devices(placement, 0, Alone(), mesh := Mesh(placement, Alone()))
step = MeshStep(traced.of_batch(), [True, True], 8, devices, print)
with jax.enable_x64(True):
    program, arguments = step._prepared([np.zeros((8, 4), np.int64), np.zeros(8, np.int64)])
    state = [mesh.state.arrays(each.values()) for each in (step._written, step._read)]
    jitted = program.run.trace(*state, arguments)
    for platform in ("tpu", "cuda"):
        assert "custom_call" not in jitted.lower(lowering_platforms=(platform,)).as_text()
    compiled = jitted.lower().compile().as_text()
assert "all-reduce" in compiled and "f32[4,3,4]" in compiled, "each device has half of the rows"
"""
WITH_SHARDED_KERNELS = """
model = keras.Sequential([keras.Input((8,)), *(layers.Dense(8, "relu") for _ in range(4))])
model.compile("adam", "mse")
model.optimizer.build(model.trainable_weights)
placement = Placement(devices_per_worker=2, mesh={"batch": 1, "model": 2})
devices = Devices(placement, 0, Alone(), mesh := Mesh(placement, Alone()))
lay_out(model, mesh, {".*/kernel": (None, "model")})
traced = Tracer(model, patches=[lambda: for_xla(model)]).trace((tf.TensorSpec([4, 8]),) * 2, 4)
step = MeshStep(traced.of_batch(), [True, True], 4, devices, print)
with jax.enable_x64(True):
    program, arguments = step._prepared([np.zeros((4, 8), np.float32)] * 2)
    state = [mesh.state.arrays(each.values()) for each in (step._written, step._read)]
    print(program.run.lower(*state, arguments).compile().as_text().count(" all-gather("))
"""


def test_the_step_is_split_and_calls_no_library_of_the_cpu():
    subprocess.run([sys.executable, "-c", IMPORTS + FOR_OTHER_DEVICES], check=True)


def test_biases_and_their_slots_share_one_all_gather():
    """Each of the four layers may gather its input."""
    count = subprocess.check_output([sys.executable, "-c", IMPORTS + WITH_SHARDED_KERNELS])
    assert 1 <= int(count) <= 4 + 1


def test_xla_is_known_to_lack_text_and_tables():
    kinds = "MatMul", "While", "LookupTableFindV2", "AsString"
    assert [*map(function_internals.has_xla_kernel, kinds)] == [True, True, False, False]


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
@pytest.mark.parametrize("draw", [tf.random.stateless_uniform, tf.random.stateless_normal])
def test_noise_is_that_of_the_cpus_kernels(draw, dtype):
    graph = graphs.trace(lambda: draw([3, 5, 7], [4, 2], dtype=dtype)).graph
    (op,) = (each for each in graph.get_operations() if noise.drawer_for(each))
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=[4, 2])
    algorithm = tf.get_static_value(op.inputs[3])
    run = tf.function(
        lambda: noise.drawer_for(op)([3, 5, 7], key, counter, algorithm), jit_compile=True
    )
    ours, plain = (tf.cast(x, tf.float32) for x in (run(), draw([3, 5, 7], [4, 2], dtype=dtype)))
    np.testing.assert_allclose(ours, plain, atol=1e-5 if dtype == tf.float32 else 2e-2)


def test_unique_rows_keep_their_length_for_xla():
    given = np.array([7, 2, 7, 0, 2, 7])
    unique, places = tf.function(unique_rows, jit_compile=True)(given)
    np.testing.assert_array_equal(unique.numpy()[places], given)
    assert unique.numpy().tolist() == [0, 2, 7, *[np.iinfo(np.int64).max] * 3]
