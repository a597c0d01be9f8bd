"""Keras is told that there is a GPU, and then traces the very ops that it would on one."""

import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow.ops import nn

from tests.support.data import example
from tests.support.modules import build, make_job
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.serving.session import SessionModel
from tfx_convoy.training import graphs
from tfx_convoy.training.export.programs import servable_exports
from tfx_convoy.training.export.saved_model import export

MODULE = """
def model_fn(context):
    layers = keras.layers
    return compiled(keras.Sequential([
        keras.Input((4,), name="x"),
        layers.Reshape((2, 2)),
        layers.DepthwiseConv1D(1, data_format="channels_first"),
        layers.Bidirectional(layers.GRU(2, return_sequences=True)),
        layers.LSTM(2),
        layers.Dense(1, "sigmoid"),
    ]))
"""
ROWS = np.arange(8, dtype="float32").reshape(2, 4)


@pytest.fixture
def on_a_gpu(tmp_path, data, monkeypatch):
    """The job, its model, and the answers that the model gives on a CPU."""
    job = make_job(tmp_path, data, MODULE)
    user_model = build(job)
    expected = user_model.model(ROWS).numpy()
    gpu = tf.config.LogicalDevice("/device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: [gpu])
    nn._cpu_only.cache_clear()
    assert "CudnnRNNV3" in graphs.op_types(graphs.trace(user_model.model, tf.TensorSpec([2, 4])))
    yield job, user_model, expected
    nn._cpu_only.cache_clear()


def test_our_export_runs_on_a_cpu(on_a_gpu, tmp_path):
    job, user_model, expected = on_a_gpu
    export(user_model, RunDirectory(job.run_dir), job, 0, {}, print)
    with SessionModel(tmp_path / "run/model") as served:
        answers = served.predict([example(x=row) for row in ROWS])["outputs"]
        functions = served.meta_graph.graph_def.library.function
    nodes = [node for each in functions for node in each.node_def if "Depthwise" in node.op]
    assert {node.attr["data_format"].s for node in nodes} <= {b"", b"NHWC"}
    np.testing.assert_allclose(answers, expected, rtol=1e-5)


def test_a_programs_own_export_does_too_and_its_training_keeps_cudnn(on_a_gpu, tmp_path):
    _, user_model, expected = on_a_gpu
    model, spec = user_model.model, tf.TensorSpec([None, 4], name="x")
    with servable_exports():
        serve = tf.function(lambda x: {"y": model(x)}).get_concrete_function(spec)
        tf.saved_model.save(model, str(tmp_path / "own"), signatures=serve)
        step = graphs.trace(lambda x: model(x, training=True), spec)
        with pytest.raises(tf.errors.OpError, match="CudnnRNN"):
            model.predict(ROWS, verbose=0)
    assert "CudnnRNNV3" in graphs.op_types(step)
    with SessionModel(tmp_path / "own") as served:
        answers = served.run({"x": ROWS}, "serving_default")["y"]
    np.testing.assert_allclose(answers, expected, rtol=1e-5)
