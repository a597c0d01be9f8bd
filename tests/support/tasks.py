"""Builds a model module in this process, which is far quicker than starting a worker."""

import sys
import textwrap

import pytest

from tfx_convoy.core.options import Recipe
from tfx_convoy.core.sources import read_module_file
from tfx_convoy.core.spec import JobSpec, find_data_files
from tfx_convoy.training.module import blaming_module
from tfx_convoy.training.task import build_task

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


def build(job, notices=None):
    with pytest.MonkeyPatch.context() as patch, blaming_module(job.module, "cannot train"):
        for name in ("path", "meta_path"):
            patch.setattr(sys, name, list(getattr(sys, name)))
        return build_task(job, 0, (notices if notices is not None else []).append)
