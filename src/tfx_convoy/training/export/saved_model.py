"""Writes a SavedModel that the session loader, and so TF Serving, can run."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.sources import made_up
from tfx_convoy.data.sources.tf_example import keeping
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import Metrics, Result, RunDirectory
from tfx_convoy.run.training_record import (
    DEFAULT_SIGNATURE,
    NAMED_SIGNATURE,
    TRAINING_RECORD,
    TRANSFORMED_SIGNATURE,
    TrainingRecord,
    asset_digests,
)
from tfx_convoy.storage import Store, lack_of_space
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.export.signatures import Signatures
from tfx_convoy.training.model.features import keys_read_by, layout_keys
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.model.vocabularies import lookup_digests

_RECORDED_EXAMPLES = 8


def export(
    user_model: UserModel,
    run: RunDirectory,
    job: JobSpec,
    step: int,
    metrics: Metrics,
    notice: Callable[[str], None],
) -> None:
    """For the chief alone."""
    with tempfile.TemporaryDirectory() as staging:
        _write(user_model, job, staging, notice)
        run.withdraw_model()
        files = rundir.publish_model(Store(staging), rundir.MODEL, run, rundir.MODEL)
        try:
            user_model.model.save(f"{staging}/{rundir.KERAS_FILE}")
        except Exception as error:  # the SavedModel is whole, and needs no get_config
            if lack_of_space(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            notice(f"No {rundir.KERAS_FILE} was written: {type(error).__name__}: {reason}")
        else:
            run.copy_from(Store(staging), rundir.KERAS_FILE, rundir.KERAS_FILE)
    result = Result(step=step, metrics=metrics, asked_for=rundir.asked_for(job), files=files)
    run.write(rundir.RESULT, result.to_bytes())


def try_export(user_model: UserModel, job: JobSpec, notice: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory() as staging:
        _write(user_model, job, staging, notice)


def _write(
    user_model: UserModel, job: JobSpec, staging: str, notice: Callable[[str], None]
) -> None:
    with (
        blaming_module(job.module, "the model cannot be exported"),
        _without_memory(user_model.model, notice),
        keras_internals.without_default_signatures(),
        keras_internals.without_gpu_kernels(),
    ):
        signatures = Signatures(user_model, _inputs_of_base(job))
        archive = _archive(user_model, signatures, notice)
        archive.write_out(f"{staging}/{rundir.MODEL}", verbose=False)
        saved = Store(f"{staging}/{rundir.MODEL}")
        signatures.named.finish(saved)
        if signatures.has_own_default:
            survey = user_model.survey
            model, optimizers = user_model.model, survey.optimizers
            trained = [*model.trainable_weights, *(v for x in optimizers for v in x.variables)]
            left_out = {id(variable.value) for variable in trained}
            others = [variable for variable in survey.captured if id(variable) not in left_out]
            with graphs.unchanged([*others, *survey.generators]):
                saved.write(TRAINING_RECORD, _record(user_model, signatures, saved).to_bytes())


def _inputs_of_base(job: JobSpec) -> set[str]:
    """Its clients send these, and TF Serving refuses an input that a signature lacks."""
    if not (job.base_model and (base := Store(job.base_model.url)).exists(rundir.SAVED_MODEL)):
        return set()
    model = saved_model_pb2.SavedModel.FromString(base.read(rundir.SAVED_MODEL))
    return set(model.meta_graphs[0].signature_def[NAMED_SIGNATURE].inputs)


@contextlib.contextmanager
def _without_memory(model: keras.Model, notice: Callable[[str], None]) -> Iterator[None]:
    """A server would carry a stateful layer's state from one client's request to another's."""
    layers = [each for each in keras_internals.layers_of(model) if getattr(each, "stateful", False)]
    if layers:
        notice(f"In the SavedModel, {layers[0].name} starts each request from a state of zeros.")
    for layer in layers:
        layer.stateful = False
    try:
        yield
    finally:
        for layer in layers:
            layer.stateful = True


def _archive(
    user_model: UserModel, signatures: Signatures, notice: Callable[[str], None]
) -> keras.export.ExportArchive:
    # tf.saved_model.save on the model itself gives variables that the session loader cannot find.
    archive = keras_internals.repeatable_archive()
    if not user_model.model.built:  # its own train_step never calls it
        user_model.model.built = True
    archive.track(user_model.model)
    for value in vars(user_model.module).values():  # lookup tables that inputs_fn may use
        is_table = isinstance(value, tf.saved_model.experimental.TrackableResource)
        if is_table or (isinstance(value, keras.Layer) and value.built):
            archive.track(value)

    if signatures.transform:
        archive.track(signatures.transform.saved)
    for name, (function, specs) in signatures.endpoints(notice).items():
        archive.add_endpoint(name, function, specs)
    return archive


def _record(user_model: UserModel, signatures: Signatures, saved: Store) -> TrainingRecord:
    """The answers come from the model in memory, so they can show a fault in the export."""
    keys = keys_read_by(user_model.features.input_spec)
    real = [keeping(one, keys.__contains__) for one in user_model.sample[:_RECORDED_EXAMPLES]]

    def ask(examples: list[bytes]) -> dict[str, Any]:
        with tf.device("CPU:0"):
            return signatures.from_training_records(tf.constant(examples))

    examples = made_up.answered(real, layout_keys(user_model.features.input_spec), ask)
    first, second = ask(examples or real), ask(examples or real)
    floats = {name: t.numpy() for name, t in first.items() if t.dtype.is_floating}
    repeatable = examples and all(np.array_equal(a, second[n], True) for n, a in floats.items())
    return TrainingRecord(
        signature=TRANSFORMED_SIGNATURE if signatures.transform else DEFAULT_SIGNATURE,
        examples=examples,
        outputs={name: array.tolist() for name, array in floats.items()} if repeatable else None,
        features=sorted(keys_read_by(signatures.request_spec)),
        layout_features=sorted(layout_keys(signatures.request_spec)),
        assets=asset_digests(saved),
        lookups=lookup_digests(user_model.model),
    )
