"""Seeded models from the grammar, on two to four replicas, against Keras's `fit`."""

import dataclasses
import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from tensorflow.python.framework import ops

from tests.support.data import example, write_records
from tests.support.modules import cpu_devices
from tests.support.parity import ROWS, Pair, assert_close
from tests.training.partition import grammar
from tests.training.partition.grammar import Program
from tfx_convoy.config.options import Distribution
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.tracing import Tracer

NO_SHRINKING = [Phase.generate]


@pytest.fixture(autouse=True)
def freeing_graphs():
    """TensorFlow keeps each graph that has a custom gradient, which here would add up to 10 GB."""
    gradients = ops._gradient_registry._registry
    before = set(gradients)
    yield
    for name in set(gradients) - before:
        if name.startswith("CustomGradient-"):
            del gradients[name]
    keras.utils.clear_session()
    gc.collect()


def assert_shares_work(step):
    """Whatever else gets the whole batch, the model's last layer does not."""
    products = list(step.plan.of_kind("MatMul", "BatchMatMulV2"))
    assert any(each.is_local for each in products), step.notices()


def check_as_a_program(program, data, short):
    """Two full batches and a short one, which may have fewer rows than there are replicas."""
    rows, module = program.rows(data.train[: 2 * ROWS + short]), {"keras": keras, "tf": tf}
    keys = ["tokens", "y", "weight"][: 2 + program.is_weighted]
    columns = [
        np.array([row[key] for row in rows], "int64" if key == "tokens" else "f") for key in keys
    ]
    batches = tf.data.Dataset.from_tensor_slices(tuple(columns)).batch(ROWS)
    exec(program.source(), module)
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        models.append(module["model_fn"](None))
    (ours, theirs), devices, calls = models, cpu_devices(program.devices), {}
    # Tracing and compiling take long. But ScheduleFreeAdamW starts differently outside a graph.
    theirs.run_eagerly = program.optimizer != "ScheduleFreeAdamW"
    options = Distribution(xla=short == 5)
    expected = theirs.fit(batches, shuffle=False, verbose=0).history
    for batch in batches:
        if (count := len(batch[0])) not in calls:
            specs = tuple(map(tf.TensorSpec.from_tensor, batch))
            step = Step(Tracer(ours).trace(specs, count), count, devices, options)
            lanes = step.for_each_lane(lambda lane, n, *x, step=step: step.emit(lane, n, x).logs)
            calls[count] = devices.trace_each(lanes, *specs)
            devices.refresh()
            if count == ROWS:
                assert_shares_work(step)
        logs = dict(zip(step.traced.log_names, calls[count](*batch), strict=True))
    for mine, other in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(mine, other, 1e-4, 2e-5, err_msg=mine.path)
    assert_close(logs, {name: values[0] for name, values in expected.items()}, 1e-4)


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 41))]
)
def test_drawn_programs(data, number):
    @seed(1000 + number)
    @settings(max_examples=13 if number else 3, phases=NO_SHRINKING)
    @given(grammar.programs(grammar.LAYERS + grammar.NOISY), st.integers(1, ROWS - 1))
    def each(program, short):
        check_as_a_program(program, data, short)

    each()


def check(program, factory, data):
    rows = {"train": program.rows(data.train[:40]), "eval": program.rows(data.eval[:40])}
    folder = factory.mktemp("drawn")
    file = write_records(folder / "rows", [example(**row) for row in rows["train"]])
    pair = Pair(
        folder,
        dataclasses.replace(data, **rows),
        program.source(),
        program.devices,
        train=file,
        label_key="y",
        sample_weight_key="weight" if program.is_weighted else None,
    )
    assert_shares_work(pair.stepper.program.step)
    pair.assert_equal()


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 41))]
)
def test_drawn_models(tmp_path_factory, data, number):
    @seed(number)
    @settings(max_examples=6 if number else 3, phases=NO_SHRINKING)
    @given(grammar.programs())
    def each(program):
        check(program, tmp_path_factory, data)

    each()


@pytest.mark.soak
@pytest.mark.parametrize("loss", grammar.LOSSES)
def test_every_loss(tmp_path_factory, data, loss):
    check(Program(loss), tmp_path_factory, data)


@pytest.mark.soak
@pytest.mark.parametrize("optimizer", grammar.OPTIMIZERS)
def test_every_optimizer(tmp_path_factory, data, optimizer):
    check(Program(optimizer=optimizer), tmp_path_factory, data)


@pytest.mark.soak
@pytest.mark.parametrize("metric", grammar.METRICS)
def test_every_metric(tmp_path_factory, data, metric):
    loss = "Sparse" * grammar.takes_classes(metric) + "CategoricalCrossentropy"
    takes_row_weights = metric not in ("BinaryIoU", "MeanMetricWrapper")
    program = Program(loss, metrics=(metric,), is_weighted=takes_row_weights)
    check(program, tmp_path_factory, data)
