"""Builds the model on the mesh, and names what JAX cannot run."""

import contextlib
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import keras
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed, demand_dense_numbers
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import Survey, inner_optimizers, overrides
from tfx_convoy.training.model.user_model import Builder, ModelContext
from tfx_convoy.training.step.xla import layout
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.step.xla.step import ONLY_TENSORFLOW

_REMEDY = "write the layer with keras.ops, or move that work to inputs_fn or Transform"


class MeshBuilder(Builder):
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def model(self, module: ModuleType, context: ModelContext, notice: Any) -> Any:
        mesh = self._mesh.devices
        patterns = module.layout_fn(context) if hasattr(module, "layout_fn") else {}
        self._layouts = layout.CheckedLayouts(mesh, patterns)
        keras.distribution.set_distribution(
            self._layouts if patterns else keras.distribution.DataParallel(mesh)
        )
        with naming_tensorflow():
            return module.model_fn(context)

    def survey(
        self, job: JobSpec, model: keras.Model, features: Any, sample: list[bytes]
    ) -> Survey:
        for method in ("train_step", "test_step", "compute_metrics"):
            if overrides(model, method):
                raise InputError(f"the model has its own {method}, {ONLY_TENSORFLOW}")
        is_stateful = any(getattr(x, "stateful", False) for x in keras_internals.layers_of(model))
        rows = job.training.global_batch_size if is_stateful else 2
        records = [sample[row % len(sample)] for row in range(rows)]
        demand_dense_numbers(Feed(features, range(len(records))).batch_spec)
        for layer in keras_internals.layers_of(model):
            if not layer.supports_jit:
                raise InputError(f"the layer {layer.name} runs only on TensorFlow; {_REMEDY}")
        batch = jax.tree.map(lambda t: t.numpy(), features.parse_for_training(tf.constant(records)))
        with naming_tensorflow():
            keras_internals.build_from_shapes(model, batch)
        self._layouts.check_all_used(model)
        keras_internals.wrap_compiled_losses(model, lambda loss, *_: _checking_classes(loss))
        if not model.trainable_weights:
            raise InputError("the model has no trainable weights; unfreeze at least one layer")
        parsing = graphs.trace(features.parse_for_training, tf.TensorSpec([rows], tf.string))
        return Survey(traces=[parsing], optimizers=inner_optimizers(model.optimizer))


def _checking_classes(loss: keras.Loss) -> Any:
    """JAX gives a row whose class is out of range no loss, where TensorFlow refuses it."""
    if getattr(loss, "fn", None) is not keras.losses.sparse_categorical_crossentropy:
        return loss
    settings = loss.get_config()

    def checked(labels: Any, outputs: Any, weights: Any = None) -> Any:
        is_stray = (labels < 0) | (labels >= outputs.shape[settings.get("axis", -1)])
        if settings.get("ignore_class") is not None:
            is_stray &= labels != settings["ignore_class"]
        return jax.numpy.where(is_stray.any(), jax.numpy.nan, loss(labels, outputs, weights))

    return checked


@contextlib.contextmanager
def naming_tensorflow() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ConvoyError):
            files = [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
            if "TracerArrayConversion" in f"{cause!r}" and any("/tensorflow/" in f for f in files):
                raise InputError(
                    f"a layer calls TensorFlow, which JAX cannot run; {_REMEDY}"
                ) from error
            cause = cause.__context__
        if cause:  # one of ours, which Keras has wrapped
            raise cause from None
        raise
