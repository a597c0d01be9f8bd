"""The functions that an exported model offers."""

import inspect
import traceback
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.errors import InputError
from tfx_convoy.run import training_record as names
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.export.named_inputs import NamedInputs
from tfx_convoy.training.model.features import output_names
from tfx_convoy.training.model.pruning import Pruned
from tfx_convoy.training.model.survey import overrides
from tfx_convoy.training.model.user_model import UserModel

_EXAMPLES = [tf.TensorSpec([None], tf.string, name="examples")]


class Signatures:
    def __init__(self, user_model: UserModel, accepted: Collection[str] = ()) -> None:
        """A request may name the `accepted` features even if the model does not use them."""
        self._user_model = user_model
        self.has_own_default = False
        """Whether the default signature is ours, which is known after `endpoints`."""
        self.transform: Any = None
        features, on_offer = user_model.features, user_model.context.feature_spec
        self._predict: Callable[[dict[str, Any]], dict[str, Any]] = self._call_model
        self.request_spec = features.input_spec
        if features.gives_all:
            self._predict = pruned = Pruned(self._call_model, features.input_spec)
            self.request_spec = pruned.spec
        if output := user_model.transform_output:
            self.transform, on_offer = output.graph, output.raw_feature_spec()
            # Requests need not carry the label, or any other raw feature that the model never sees.
            self.request_spec = self.transform.raw_spec_for(self.request_spec)
        unused = (on_offer.keys() & accepted) - self.request_spec.keys()
        self.named = NamedInputs(self.request_spec, {key: on_offer[key] for key in sorted(unused)})

    def endpoints(self, notice: Callable[[str], None]) -> dict[str, tuple[Any, list[Any]]]:
        """Each signature's function, with its input specs."""
        built = self._user_model
        given = _given_by(built) if hasattr(built.module, "signatures_fn") else {}
        if reason := self._why_no_prediction():
            if not given:
                given = _of_inner_layers(built)
                notice(f"{reason}, so it has a signature for each of: {', '.join(given)}.")
            return given
        self.has_own_default = names.DEFAULT_SIGNATURE not in given
        return self._predictions(notice, given) | given

    def _why_no_prediction(self) -> str | None:
        """A model with its own `train_step` need not be callable on its data."""
        model = self._user_model.model
        if not overrides(model, "train_step"):
            return None
        if not overrides(model, "call"):
            return "The model has no call"
        try:
            graphs.trace(self.from_training_records, *_EXAMPLES)
        except Exception as error:
            traceback.print_exc()
            return f"The model cannot be called on its features ({type(error).__name__})"
        return None

    def _predictions(
        self, notice: Callable[[str], None], given: Collection[str]
    ) -> dict[str, tuple[Any, list[Any]]]:
        spec = self.request_spec

        def serve(examples: Any) -> dict[str, Any]:
            return self._from_raw(feature_lists.parse(examples, spec))

        def serve_features(*tensors: Any) -> dict[str, Any]:
            parsed = self.named.parse(tensors)
            return self._from_raw({key: parsed[key] for key in spec})

        def serve_transformed(examples: Any) -> dict[str, Any]:
            return self.from_training_records(examples)

        def transform_features(examples: Any) -> Any:
            raw_spec = self.transform.raw_spec_for(self.transform.outputs)
            return self.transform(feature_lists.parse(examples, raw_spec))

        found: dict[str, tuple[Any, list[Any]]] = {names.DEFAULT_SIGNATURE: (serve, _EXAMPLES)}
        if other := self.named.misfits:
            notice(f"There is no {names.NAMED_SIGNATURE} signature: {other[0]} is no plain tensor.")
        elif names.NAMED_SIGNATURE not in given:
            found[names.NAMED_SIGNATURE] = serve_features, self.named.tensor_specs()
        if self.transform:
            found[names.TRANSFORM_SIGNATURE] = transform_features, _EXAMPLES
            found[names.TRANSFORMED_SIGNATURE] = serve_transformed, _EXAMPLES
        return found

    def from_training_records(self, examples: Any) -> dict[str, Any]:
        return self._predict(feature_lists.parse(examples, self._user_model.features.input_spec))

    def _from_raw(self, features: FeatureSpec) -> dict[str, Any]:
        return self._predict(self.transform(features) if self.transform else features)

    def _call_model(self, features: FeatureSpec) -> dict[str, Any]:
        model, inputs = self._user_model.model, self._user_model.features.inputs(features)
        return _named(model, keras_internals.call_model(model, inputs, training=False))


def _given_by(built: UserModel) -> dict[str, tuple[Any, list[Any]]]:
    functions = built.module.signatures_fn(built.model, built.context)
    if not isinstance(functions, dict):
        raise InputError(f"signatures_fn returned {type(functions).__name__}; return a dict")
    found = {}
    for name, function in functions.items():
        if isinstance(function, tf.types.experimental.ConcreteFunction):
            specs = function.structured_input_signature[0]
        elif (specs := getattr(function, "input_signature", None)) is None:
            raise InputError(
                f"signatures_fn gives {name} no input specs; "
                "decorate it with @tf.function(input_signature=[...])"
            )
        found[name] = _giving_tensors(function), _with_names(specs, function)
    return found


def _giving_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    def serve(*inputs: Any) -> dict[str, Any]:
        outputs = function(*inputs)
        return _servable(outputs) if _is_flat_dict(outputs) else _named(None, outputs)

    return serve


def _is_flat_dict(outputs: Any) -> bool:
    return isinstance(outputs, dict) and not any(map(keras.tree.is_nested, outputs.values()))


def _with_names(specs: Any, function: Any) -> list[Any]:
    """A tensor without a name takes its key's, or its argument's."""
    arguments = list(inspect.signature(function).parameters) if function else []

    def named(path: tuple[Any, ...], spec: Any) -> Any:
        place, *keys = path
        stem = [arguments[place] if place < len(arguments) else f"inputs{place or ''}"]
        name = "_".join(map(str, keys if keys and isinstance(keys[0], str) else stem + keys))
        return spec if spec.name and function else tf.TensorSpec(spec.shape, spec.dtype, name)

    pairs = keras.tree.flatten_with_path(list(specs))
    return list(keras.tree.pack_sequence_as(list(specs), [named(*pair) for pair in pairs]))


def _of_inner_layers(built: UserModel) -> dict[str, tuple[Any, list[Any]]]:
    """Such as an encoder and a decoder, each on tensors like those that the step gives it."""
    attributes = {id(value): name for name, value in vars(built.model).items()}
    found = {}
    for number, specs in built.survey.outermost_calls.items():
        layer = built.survey.layers[number]
        if layer.weights and specs and layer is not built.model:
            any_rows = keras.tree.map_structure(
                lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype), list(specs)
            )
            name = attributes.get(id(layer), layer.name).lstrip("_")
            found[name] = _giving_tensors(layer), _with_names(any_rows, None)
    if not found:
        raise InputError(
            "the model has no call, and its step calls no layer that could be exported; "
            "define call, or signatures_fn in the model module"
        )
    return found


def _named(model: keras.Model | None, outputs: Any) -> dict[str, Any]:
    flat = keras.tree.flatten(outputs)
    if len(flat) == 1:
        return _servable({"outputs": flat[0]})
    if isinstance(outputs, dict):
        pairs = keras.tree.flatten_with_path(outputs)
        return _servable({"/".join(map(str, path)): tensor for path, tensor in pairs})
    has_names = hasattr(model, "output_names") and not isinstance(model, keras.Sequential)
    given = output_names(model) if has_names else [f"output_{i}" for i in range(len(flat))]
    return _servable(dict(zip(given, flat, strict=True)))


def _servable(outputs: dict[str, Any]) -> dict[str, Any]:
    """TF Serving batches and answers by rows, and its REST API has no half-precision numbers."""
    found = {}
    for name, tensor in outputs.items():
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tf.sparse.reorder(tensor))
        elif isinstance(tensor, tf.RaggedTensor):
            found[f"{name}_lengths"], tensor = tensor.row_lengths(), tensor.to_tensor()
        is_half = tensor.dtype in (tf.float16, tf.bfloat16)
        found[name] = tf.cast(tensor, tf.float32) if is_half else tensor
    return found
