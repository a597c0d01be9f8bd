"""Seeded models from the grammar, on two or three devices, against Keras's `fit`."""

import dataclasses
import gc

import keras
import pytest
from hypothesis import Phase, given, seed, settings
from tensorflow.python.framework import ops

from tests.support.data import example, write_records
from tests.support.parity import Pair
from tests.training.split import grammar
from tests.training.split.grammar import Program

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
    assert pair.is_split, pair.notices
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
