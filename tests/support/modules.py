"""Builds a model module in this process, which is far quicker than starting a worker."""

import contextlib
import itertools
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import Recipe
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.collectives.collective import Collective
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.export.saved_model import export, try_export
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.frontends.module.builder import survey
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.user_model import build_user_model
from tfx_convoy.training.step.devices import Devices

MODULE = """
import keras
import tensorflow as tf

SPEC = {
    "x": tf.io.FixedLenFeature([4], tf.float32),
    "label": tf.io.FixedLenFeature([], tf.int64),
}

def feature_spec_fn():
    return SPEC

def network(name="x"):
    x = keras.Input((4,), name=name)
    return keras.Model(x, keras.layers.Dense(1, activation="sigmoid")(x))

def compiled(model, optimizer="adam", **options):
    model.compile(optimizer, "binary_crossentropy", **options)
    return model

def model_fn(context):
    return compiled(network())
"""
SPACE = """
    def hyperparameters_fn(hp):
        hp.Choice("rate", RATES)
    def model_fn(context):
        rate = context.hyperparameters["values"]["rate"]
        if rate == 7:
            raise ValueError("no <b>sevens</b>")
        model = network()
        model.compile(keras.optimizers.SGD(rate), "mse" if rate < 9 else lambda y, p: p * 1e39)
        return model
    RATES = %s
"""


def write_module(folder, changes=""):
    """`changes` is code that runs after the plain module's, and so overrides it."""
    path = folder / "module_under_test.py"
    path.write_text(MODULE + textwrap.dedent(changes))
    return path


def make_job(folder, data, changes="", train=None, **recipe):
    return JobSpec(
        run_dir=str(folder / "run"),
        module=read_module_file(write_module(folder, changes)),
        train_files=find_data_files("train", [str(train or data.folder / "train-*")]),
        recipe=Recipe(**{"label_key": "label", "global_batch_size": 8} | recipe),
        steps=10,
    )


@contextlib.contextmanager
def imports_undone():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("path", "meta_path"):
            patch.setattr(sys, name, list(getattr(sys, name)))
        yield


def build(job, notices=None):
    with imports_undone(), blaming_module(job.module, "cannot train"):
        return build_user_model(job, 8, 1, (notices if notices is not None else []).append, survey)


_groups = itertools.count(2000)


def cpu_devices(count):
    """Of this process, which has four in tests/training."""
    placement = Placement(strategy="mirrored", devices_per_worker=count)
    return Devices(placement, 0, Collective(next(_groups), 0, count))


class Stepper:
    """One worker that trains on the same batch over and over."""

    def __init__(self, job, records, notices, devices=None):
        recipe = job.recipe.model_copy(update={"global_batch_size": len(records)})
        self._job = job = job.model_copy(update={"recipe": recipe})
        self.devices = devices or Devices(Placement(), 0, Alone())
        self._notice = notices.append
        reporter = SimpleNamespace(enter=lambda _: None, notice=notices.append)
        self._backend = Backend(job, self.devices, reporter)
        with imports_undone():
            self.user_model = self._backend.build_model()
        state = self._backend.build_state(self.user_model)
        self.program = self._backend.build_runner(self.user_model, state, None)
        state.refresh_copies()
        self.feed(records)

    def feed(self, records):
        self.iterators = []
        for feed in self.program.feeds:
            own = feed.columns_of(np.array(records[feed.slots.start : feed.slots.stop], object))
            handover = [column[None] for column in (np.array(feed.slots), *own)]
            self.iterators.append(feed.iterate(itertools.repeat(handover)))

    def run(self, first, last, stop=False):
        return self.program.run(self.iterators, first, last, stop=stop)

    def evaluate(self, records):
        split = SimpleNamespace(
            records=len(records),
            record_bytes=1,
            read=np.array(records, object).__getitem__,
            in_file_order=np.array,
        )
        return self.program.evaluation.run(split, 0)

    def try_export(self):
        try_export(self.user_model, self._job, self._notice)

    def export(self):
        export(self.user_model, RunDirectory(self._job.run_dir), self._job, 0, {}, self._notice)
