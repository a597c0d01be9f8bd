"""The functions that an exported model offers."""

import keyword
import math
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfx_convoy.data.sources.base import FeatureSpec
from tfx_convoy.run import rundir
from tfx_convoy.run import training_record as names
from tfx_convoy.storage import Store
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model.transform import TransformGraph
from tfx_convoy.training.model.user_model import UserModel

_EXAMPLES = [tf.TensorSpec([None], tf.string, name="examples")]
_ARGUMENT_NAME = re.compile(r"(?!self$|feature__)[a-z][a-z0-9_]*")
_PLAIN = tf.io.FixedLenFeature | tf.io.FixedLenSequenceFeature | tf.io.VarLenFeature


class Signatures:
    def __init__(self, user_model: UserModel) -> None:
        self._user_model = user_model
        self.transform: Any = None
        self.request_spec = user_model.features.input_spec
        if output := user_model.transform_output:
            self.transform = TransformGraph(output)
            # Requests need not carry the label, or any other raw feature that the model never sees.
            self.request_spec = self.transform.raw_spec_for(self.request_spec)
        # TensorFlow takes only names that a Python argument could have, and none with a capital.
        self._stand_ins = {
            key: f"feature__{place}"
            for place, key in enumerate(self.request_spec)
            if not _ARGUMENT_NAME.fullmatch(key) or keyword.iskeyword(key)
        }

    def restore_names(self, saved: Store) -> None:
        """Give the written signature its features' own names, which TF Serving accepts."""
        model = saved_model_pb2.SavedModel.FromString(saved.read(rundir.SAVED_MODEL))
        signatures = model.meta_graphs[0].signature_def
        if self._stand_ins and names.NAMED_SIGNATURE in signatures:
            inputs = signatures[names.NAMED_SIGNATURE].inputs
            for key, stand_in in self._stand_ins.items():
                inputs[key].CopyFrom(inputs[stand_in])
                del inputs[stand_in]
            saved.write(rundir.SAVED_MODEL, model.SerializeToString(deterministic=True))

    def endpoints(self, notice: Callable[[str], None]) -> dict[str, tuple[Any, list[Any]]]:
        """Each signature's function, with its input specs."""
        spec = self.request_spec

        def serve(examples: Any) -> dict[str, Any]:
            return self._from_raw(tf.io.parse_example(examples, spec))

        def serve_features(*tensors: Any) -> dict[str, Any]:
            return self._from_raw(
                dict(zip(spec, map(_parsed, spec.values(), tensors), strict=True))
            )

        def serve_transformed(examples: Any) -> dict[str, Any]:
            return self.from_training_records(examples)

        def transform_features(examples: Any) -> Any:
            raw_spec = self.transform.raw_spec_for(self.transform.outputs)
            return self.transform(tf.io.parse_example(examples, raw_spec))

        found: dict[str, tuple[Any, list[Any]]] = {names.DEFAULT_SIGNATURE: (serve, _EXAMPLES)}
        if other := [key for key, item in spec.items() if not isinstance(item, _PLAIN)]:
            notice(f"There is no {names.NAMED_SIGNATURE} signature: {other[0]} is no plain tensor.")
        else:
            found[names.NAMED_SIGNATURE] = serve_features, [self._plain_spec(key) for key in spec]
        if self.transform:
            found[names.TRANSFORM_SIGNATURE] = transform_features, _EXAMPLES
            found[names.TRANSFORMED_SIGNATURE] = serve_transformed, _EXAMPLES
        return found

    def from_training_records(self, examples: Any) -> dict[str, Any]:
        return self._predict(tf.io.parse_example(examples, self._user_model.features.input_spec))

    def _from_raw(self, features: FeatureSpec) -> dict[str, Any]:
        return self._predict(self.transform(features) if self.transform else features)

    def _predict(self, features: FeatureSpec) -> dict[str, Any]:
        model, inputs = self._user_model.model, self._user_model.features.inputs(features)
        return _named(model, keras_internals.call_model(model, inputs, training=False))

    def _plain_spec(self, key: str) -> tf.TensorSpec:
        """A feature with one value is a plain number or text in a request, not a list of one."""
        item, name = self.request_spec[key], self._stand_ins.get(key, key)
        # A schema does not tell a list from a CSV column with gaps, so either form is taken.
        if isinstance(item, tf.io.VarLenFeature):
            return tf.TensorSpec(None, item.dtype, name)
        if isinstance(item, tf.io.FixedLenSequenceFeature):
            return tf.TensorSpec([None, None, *item.shape], item.dtype, name)
        shape = [] if math.prod(item.shape) == 1 else item.shape
        return tf.TensorSpec([None, *shape], item.dtype, name)


def _parsed(item: Any, tensor: Any) -> Any:
    """What parsing gives for these values. In a list of any length, "" and NaN stand for none."""
    if isinstance(item, tf.io.FixedLenFeature):
        return tf.reshape(tensor, [-1, *item.shape])
    if isinstance(item, tf.io.FixedLenSequenceFeature):
        return tensor
    shape = tf.shape(tensor)
    rows = tf.reshape(tensor, [shape[0], tf.reduce_prod(shape[1:])])
    present = tf.not_equal(rows, "") if rows.dtype == tf.string else tf.equal(rows, rows)
    return tf.ragged.boolean_mask(rows, present).to_sparse()


def _named(model: keras.Model, outputs: Any) -> dict[str, Any]:
    # TF Serving's REST API cannot write half-precision numbers.
    halves = (tf.float16, tf.bfloat16)
    outputs = keras.tree.map_structure(
        lambda tensor: tf.cast(tensor, tf.float32) if tensor.dtype in halves else tensor, outputs
    )
    flat = keras.tree.flatten(outputs)
    if len(flat) == 1:
        return {"outputs": flat[0]}
    if isinstance(outputs, dict):
        pairs = keras.tree.flatten_with_path(outputs)
        return {"/".join(map(str, path)): tensor for path, tensor in pairs}
    given = getattr(model, "output_names", None) or [f"output_{i}" for i in range(len(flat))]
    return dict(zip(given, flat, strict=True))
