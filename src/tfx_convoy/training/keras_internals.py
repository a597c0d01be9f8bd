"""The uses of private Keras and TensorFlow APIs. test_keras_internals.py pins each one."""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.backend.tensorflow.layer import TFLayer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.utils import tracking
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context as eager_context

from tfx_convoy.training.patching import replacing, wrapping


def library_of(thing: Any) -> ModuleType:
    """`keras`, or for an object of Keras 2 `tf_keras`."""
    is_legacy = any(kind.__module__.startswith("tf_keras.") for kind in type(thing).__mro__)
    return sys.modules["tf_keras" if is_legacy else "keras"]


def is_on_jax() -> bool:
    return bool(keras.backend.backend() == "jax")


def tf_variable(variable: Any) -> tf.Variable:
    """On JAX a Keras variable stands for itself, since its value is only an array."""
    return variable.value if isinstance(variable, keras.Variable) and not is_on_jax() else variable


def key_of(variable: Any) -> int:
    """Keras may wrap one TensorFlow variable in several objects, which all have its handle."""
    return id(getattr(variable, "handle", variable))


def call_model(model: keras.Model, inputs: Any, *, training: bool) -> Any:
    return model(inputs, training=training) if model._call_has_training_arg else model(inputs)


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, *, training: bool
) -> Any:
    """`model.compute_loss`, also where an override lacks the `training` argument."""
    return model._compute_loss(x, y, y_pred, weight, training=training)


@contextlib.contextmanager
def noting_loss(model: keras.Model, note: Callable[[Any], None]) -> Iterator[None]:
    """Show `note` the loss that Keras's own `train_step` takes, before any scaling."""

    def noting(compute: Callable[..., Any], owner: keras.Model, *args: Any, **kwargs: Any) -> Any:
        loss = compute(owner, *args, **kwargs)
        if owner is model:
            note(loss)
        return loss

    with wrapping(keras.Model, "_compute_loss", noting):
        yield


def has_no_metrics_to_build(model: keras.Model) -> bool:
    """Several outputs have a metric each, for their losses."""
    return not model._compile_metrics and len(getattr(model, "outputs", None) or ()) == 1


def epoch_logs(model: keras.Model, last_logs: dict[str, Any]) -> dict[str, Any]:
    """What `fit` and `evaluate` make of their last step's logs."""
    if library_of(model) is not keras:
        return dict(model._validate_and_get_metrics_result(last_logs))
    return dict(model._get_metrics_result_or_logs(last_logs))


def compilation_of(model: keras.Model) -> tuple[Any, ...]:
    """Objects of which `compile` or `make_train_function` replaces at least one."""
    loss = "_loss_tracker" if library_of(model) is keras else "compiled_loss"
    names = (loss, "optimizer", "train_function")
    return tuple(getattr(model, name, None) for name in names)


def variables_known_to(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def slots_of(optimizer: keras.Optimizer, variable: Any) -> list[keras.Variable]:
    """What Adagrad or Adam keeps for a variable."""
    names = ("_accumulators", "_momentums", "_velocities", "_velocity_hats")
    index = optimizer._get_variable_index(variable)
    return [getattr(optimizer, name)[index] for name in names if hasattr(optimizer, name)]


@contextlib.contextmanager
def standing_in(pairs: list[tuple[keras.Variable, tf.Variable]]) -> Iterator[None]:
    """In the block each has the other's values and shape, and its optimizer still knows it."""
    with contextlib.ExitStack() as stack:
        for variable, stand_in in pairs:
            stack.enter_context(replacing(stand_in, "_unique_id", variable.value._unique_id))
            stack.enter_context(replacing(variable, "_value", stand_in))
            stack.enter_context(replacing(variable, "_shape", tuple(stand_in.shape)))
        yield


def clipping_slices_by_their_values() -> AbstractContextManager[None]:
    """Keras would make whole tables of them. No row may be there twice."""

    def clip(own: Callable[..., Any], optimizer: keras.Optimizer, gradients: Any) -> list[Any]:
        sliced = [isinstance(each, tf.IndexedSlices) for each in gradients]
        pairs = list(zip(gradients, sliced, strict=True))
        clipped = own(optimizer, [old.values if flag else old for old, flag in pairs])
        return [
            tf.IndexedSlices(new, old.indices, old.dense_shape) if flag else new
            for new, (old, flag) in zip(clipped, pairs, strict=True)
        ]

    return wrapping(BaseOptimizer, "_clip_gradients", clip)


def update_methods(library: ModuleType) -> list[tuple[type, str]]:
    """List the classes and the methods through which every update of that Keras passes."""
    if library is keras:
        return [(keras.Optimizer, "apply"), (keras.optimizers.LossScaleOptimizer, "apply")]
    kinds = library.optimizers.Optimizer, library.optimizers.legacy.Optimizer
    return [(kind, "apply_gradients") for kind in kinds]


def replace_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    with tracking.DotNotTrackScope():  # as compile does, or its variables would become weights
        model.optimizer = optimizer


def copy_weight_decay_exclusions(old: keras.Optimizer, new: keras.Optimizer) -> None:
    """They are not in an optimizer's config."""
    vars(new).update({k: v for k, v in vars(old).items() if k.startswith("_exclude_from_weight")})


def rewinding_names() -> Callable[[], None]:
    """Return a function after which Keras makes up the same names as it will from now."""
    counts = collections.defaultdict(
        int, global_state.get_global_attribute("object_name_uids") or {}
    )
    return lambda: global_state.set_global_attribute("object_name_uids", counts)


def draw_seed() -> Any:
    """From the generator that has no owner, as TensorFlow's stateless ops take it."""
    return tf.cast(seed_generator.draw_seed(None) % (2**31 - 1), tf.int32)


def inlined(function: Any) -> Callable[..., Any]:
    """With AutoGraph, as in a tf.function, but to be traced into the caller's graph."""
    context = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    body = getattr(function, "python_function", function)
    converted: Callable[..., Any] = tf.__internal__.autograph.tf_convert(body, context)
    return converted


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Also those nested inside other layers."""
    return list(model._flatten_layers())


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The state of each of the model's seed generators, and of the one that has no owner."""
    weights = {id(weight) for weight in model.weights}
    states = [variable for variable in model.variables if id(variable) not in weights]
    return [*states, seed_generator.global_seed_generator().state]


def repeatable_archive() -> keras.export.ExportArchive:
    """An archive that writes equal variable files for equal weights.

    Keras lists the variables that the endpoints use in the order of their addresses in memory.
    """
    archive = keras.export.ExportArchive()
    track_resources = archive._filter_and_track_resources

    def track_in_order() -> None:
        track_resources()
        places = {id(variable): place for place, variable in enumerate(archive.variables)}
        archive._tf_trackable._all_variables = sorted(
            archive._tf_trackable._all_variables, key=lambda v: (places.get(id(v), -1), v.name)
        )

    archive._filter_and_track_resources = track_in_order
    return archive


def auto_jit_only_if(is_allowed: bool) -> AbstractContextManager[None]:
    """Keras turns `jit_compile="auto"` into True on any machine that has a GPU."""
    return wrapping(keras.Model, "_resolve_auto_jit_compile", lambda own, m: is_allowed and own(m))


@contextlib.contextmanager
def without_gpu_kernels(applies: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """For inference, have Keras choose the ops that it would on a machine with no GPU."""

    def recur(own: Any, layer: Any, *args: Any, training: bool = False, **kwargs: Any) -> Any:
        is_plain = applies() and not training
        with replacing(layer, "use_cudnn", False if is_plain else layer.use_cudnn):
            return own(layer, *args, training=training, **kwargs)

    home = "keras.src.backend.tensorflow"  # Keras 3.16 has moved the module.
    nn = sys.modules.get(f"{home}.ops.nn") or sys.modules[f"{home}.nn"]
    with (
        wrapping(keras.layers.LSTM, "inner_loop", recur),
        wrapping(keras.layers.GRU, "inner_loop", recur),
        wrapping(nn, "_cpu_only", lambda own: applies() or own()),
    ):
        yield


def peers_timing_out_after(seconds: int) -> AbstractContextManager[None]:
    """For the MultiWorkerMirroredStrategy made in the block. It would allow a peer 10 s."""

    def configure(own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        own(*args, **kwargs, heartbeat_timeout_in_ms=1000 * seconds)

    return wrapping(eager_context.Context, "configure_coordination_service", configure)


def without_default_signatures() -> AbstractContextManager[None]:
    """Saving would trace each model on dense inputs of Keras's guessing, which no one calls."""
    return replacing(TFLayer, "_default_save_signature", None)


def saving_for_sessions() -> AbstractContextManager[None]:
    """Have `tf.saved_model.save` write Keras 3's variables so that TF Serving can load them.

    Keras has the saved graph restore each into a copy, which no signature reads.
    """

    def export(_: Any, variable: Any, object_map: Any, *args: Any, **kwargs: Any) -> Any:
        resources = variable.value._export_to_saved_model_graph(object_map, *args, **kwargs)
        object_map[variable] = object_map[variable.value]
        return resources

    return wrapping(keras.Variable, "_export_to_saved_model_graph", export)


def learning_rates_from(
    change: Callable[[keras.Optimizer, Any], Any],
) -> AbstractContextManager[None]:
    """For what is traced in the block, each optimizer's rate is `change(optimizer, its own)`."""

    def changed(own: Callable[..., Any], optimizer: keras.Optimizer) -> Any:
        return change(optimizer, own(optimizer))

    return wrapping(BaseOptimizer, "_get_current_learning_rate", changed)


def learning_rate_times(factor: Any) -> AbstractContextManager[None]:
    """Callbacks still see the module's own."""

    def scaled(_: keras.Optimizer, own: Any) -> Any:
        rate = keras.ops.convert_to_tensor(own)
        return rate * keras.ops.cast(factor, rate.dtype)

    return learning_rates_from(scaled)


def settle_monitor_direction(callback: keras.callbacks.Callback) -> None:
    """Keras does this on first use, and flips `min_delta`'s sign, also that of a restored one."""
    if hasattr(callback, "_set_monitor_op") and callback.monitor_op is None:
        callback._set_monitor_op()


def profiles(callback: keras.callbacks.TensorBoard) -> bool:
    return bool(callback._should_trace)


def saved_variable_keys(reader: Any) -> list[tuple[str, str]]:
    """For a SavedModel's checkpoint reader, each variable's name and its key."""
    graph = trackable_object_graph_pb2.TrackableObjectGraph.FromString(
        reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
    )
    attributes = (attribute for node in graph.nodes for attribute in node.attributes)
    return [(a.full_name, a.checkpoint_key) for a in attributes if a.name == "VARIABLE_VALUE"]


def variables_of(owner: Any) -> list[tf.Variable]:
    """Keras 2 refuses to list those of a model that is not built."""
    try:
        found = getattr(owner, "variables", [])
    except ValueError:
        return []
    every = found() if callable(found) else found
    return [tf_variable(each) for each in every if isinstance(each, keras.Variable | tf.Variable)]
