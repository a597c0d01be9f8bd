"""Builds a model module in this process, which is far quicker than starting a worker."""

import contextlib
import itertools
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import Recipe
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec, find_data_files
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.backends.tensorflow.program import Replica
from tfx_convoy.training.export.saved_model import export
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.user_model import build_user_model
from tfx_convoy.training.step.devices import Strategy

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
        return build_user_model(job, 8, 1, (notices if notices is not None else []).append)


class Stepper:
    """One worker that trains on the same batch over and over."""

    def __init__(self, job, records, notices, strategy=None):
        recipe = job.recipe.model_copy(update={"global_batch_size": len(records)})
        job = job.model_copy(update={"recipe": recipe})
        self._assignment = SimpleNamespace(job=job, private_network=False, scratch_folder=None)
        link = SimpleNamespace(enter=lambda _: None, notice=notices.append)
        with imports_undone():
            self.replica = Replica(self._assignment, strategy or Strategy(Placement()), link)
        self.task = self.replica.user_model
        self.iterators = []
        for feed, rows in zip(self.replica.feeds, self.replica.slots, strict=True):
            own = feed.columns_of(np.array(records[rows.start : rows.stop], object))
            handover = [column[None] for column in (np.array(rows), *own)]
            self.iterators.append(feed.iterate(itertools.repeat(handover)))

    def run(self, first, last, stop=False):
        return self.replica.step(self.iterators, first, last, stop=stop)

    def export(self):
        run = RunDirectory(self._assignment.job.run_dir)
        export(self.task, run, self._assignment, 0, {}, self.replica.agent.notice)
