"""Builds a module's model, by tracing its step on a global batch."""

import functools
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.model.survey import Survey, Surveyor, overrides
from tfx_convoy.training.step import batch_norm
from tfx_convoy.training.step.tracing import Tracer


def batch_spec(parse: Any, rows: int) -> tuple[Any, Any]:
    """Return the trace of parsing so many records, and the spec of what a step then gets."""
    parsing = graphs.trace(
        lambda records: keras.utils.pack_x_y_sample_weight(*parse(records)),
        tf.TensorSpec([rows], tf.string),
    )
    describe = lambda leaf: None if leaf is None else tf.type_spec_from_value(leaf)  # noqa: E731
    return parsing, tf.nest.map_structure(describe, parsing.structured_outputs)


def tracer_for(job: JobSpec, model: keras.Model) -> Tracer:
    within = functools.partial(batch_norm.within_shards, job.training.global_batch_size)
    has_shards = (job.distribution.shards or 0) > 1 and not overrides(model, "train_step")
    return Tracer(model, is_module=True, patches=[within] if has_shards else [])


def survey(job: JobSpec, model: keras.Model, matched: Features) -> Survey:
    """This also builds the layers, the loss, the metrics and the optimizer."""
    rows, surveyor = job.training.global_batch_size, Surveyor(model)
    parsing, spec = batch_spec(matched.parse_for_training, rows)
    if not overrides(model, "train_step"):
        _build_for_keras_step(model, spec, has_labels=bool(job.training.label_keys))
    step = tracer_for(job, model).trace(spec, rows, surveyor)
    traces = [parsing, step.function]
    if job.eval_files and not (overrides(model, "test_step") or overrides(model, "call")):
        raise InputError(
            "there is eval data, but the model has neither test_step nor call; "
            "define test_step, or leave out --eval"
        )
    if job.eval_files and (overrides(model, "train_step") or overrides(model, "test_step")):
        tracer = Tracer(model, "test_step", is_module=True)
        traces.append(tracer.trace(batch_spec(matched.parse, rows)[1], rows, surveyor).function)
    found = surveyor.survey_of(*traces)
    found.step, own = step, [state.value for state in keras_internals.seed_states(model)]
    found.generators = list({id(each): each for each in own + found.generators}.values())
    if overrides(model, "train_step") or overrides(model, "compute_metrics"):
        logs = zip(step.log_names, step.function.outputs[2:], strict=True)
        found.log_shapes = {k: list(v.shape) for k, v in logs if v.shape.is_fully_defined()}
    return found


def _build_for_keras_step(model: keras.Model, spec: Any, *, has_labels: bool) -> None:
    """A trace that makes variables is done twice, so this short one comes before the step's."""
    if not has_labels and model.loss is not None and not overrides(model, "compute_loss"):
        raise InputError(
            "the model is compiled with a loss, which needs a label; give label_key (--label-key)"
        )

    def forward(*tensors: Any) -> None:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(graphs.shaped_like(spec, tensors))
        outputs = keras_internals.call_model(model, x, training=True)
        keras_internals.compute_loss(model, x, y, outputs, weights, training=True)
        model.compute_metrics(x, y, outputs, weights)

    is_whole = all(layer.built for layer in keras_internals.layers_of(model))
    if is_whole and model.trainable_weights and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    if not (is_whole and keras_internals.has_no_metrics_to_build(model)):
        graphs.trace(forward, *graphs.tensors_in(spec))
    if not model.trainable_weights:
        raise InputError("the model has no trainable weights; unfreeze at least one layer")
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
