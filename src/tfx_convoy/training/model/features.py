"""From records to a model's inputs, labels and sample weights."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.config.options import Recipe
from tfx_convoy.data.sources import feature_lists, tf_example
from tfx_convoy.data.sources.base import FeatureSpec, ValueType
from tfx_convoy.errors import InputError, listed
from tfx_convoy.training.model.pruning import Pruned

_PROBE_ROWS = 7


def layout_keys(spec: FeatureSpec) -> set[str]:
    """The indices and lengths that sparse and ragged features are made with."""
    keys = set()
    for item in spec.values():
        keys.update(tf.nest.flatten(getattr(item, "index_key", [])))
        keys.update(part.key for part in getattr(item, "partitions", ()) if hasattr(part, "key"))
    return keys


def keys_read_by(spec: FeatureSpec) -> dict[str, ValueType]:
    """By their names in the records, which may not be the spec's."""
    values = {feature_lists.key_of(name, item): item.dtype.name for name, item in spec.items()}
    return {**dict.fromkeys(layout_keys(spec), "int64"), **values}


def check_targets(spec: FeatureSpec, recipe: Recipe, in_data: set[str]) -> None:
    for key in recipe.target_keys:
        role = "label" if key in recipe.label_keys else "sample weight"
        if key not in spec and key not in in_data:
            raise _not_in_data(role, key, in_data)
        if key not in spec:
            raise InputError(
                f"the {role} {key} is not in the feature spec, which has {listed(spec)}; "
                "add it to feature_spec_fn or the schema"
            )
        dense = isinstance(spec[key], tf.io.FixedLenFeature | tf.io.FixedLenSequenceFeature)
        if not dense or spec[key].dtype == tf.string:
            raise InputError(
                f"the {role} {key} is {spec[key]}, but Keras needs a number in every record; "
                "make it a FixedLenFeature of int64 or float32, in Transform if need be"
            )


def _not_in_data(role: str, key: str, in_data: Iterable[str]) -> InputError:
    return InputError(
        f"the {role} {key} is not in the data, which has {listed(in_data)}; check the name"
    )


class Features:
    """`inputs` serves training, evaluation and the exported signature alike."""

    def __init__(
        self,
        spec: FeatureSpec,
        recipe: Recipe,
        model: keras.Model,
        inputs_fn: Callable[[dict[str, Any]], Any] | None,
    ) -> None:
        self._recipe = recipe
        available = {key: spec[key] for key in spec if key not in recipe.target_keys}
        self._inputs_fn = inputs_fn and Pruned(inputs_fn, available)
        self._input_keys = None if inputs_fn else _match_inputs(model, available, recipe)
        self.gives_all = not inputs_fn and self._input_keys is None
        """Whether the model gets every feature, and only a trace of it can tell which it uses."""
        if self._input_keys is not None:
            available = {key: spec[key] for key in keras.tree.flatten(self._input_keys)}
        self.input_spec = self._inputs_fn.spec if self._inputs_fn else available
        self.spec = self.input_spec | {key: spec[key] for key in recipe.target_keys}
        self.wanted = keys_read_by(self.spec)
        self._with_rows: list[int] = []
        self._label_keys = _match_labels(model, recipe)
        self._weight_keys = _match_weights(model, recipe)

    def inputs(self, features: dict[str, Any]) -> Any:
        if self._input_keys is not None:
            return keras.tree.map_structure(features.__getitem__, self._input_keys)
        chosen = {key: features[key] for key in self.input_spec}
        return self._inputs_fn(chosen) if self._inputs_fn else chosen

    @property
    def only_picks(self) -> bool:
        return not (self._inputs_fn or self._recipe.class_weight)

    def read(self, serialized: Any) -> dict[str, Any]:
        """Not every kind of parsing tells its tensors their number of rows."""
        features = feature_lists.parse(serialized, self.spec)
        for tensor in features.values():
            if isinstance(tensor, tf.Tensor) and tensor.shape.rank:
                tensor.set_shape([serialized.shape[0], *tensor.shape[1:]])
        return features

    def parse(self, serialized: Any) -> tuple[Any, Any, Any]:
        return self.with_rows_told(self._batch(self.read(serialized)), serialized.shape[0])

    def parse_for_training(self, serialized: Any) -> tuple[Any, Any, Any]:
        return self.with_rows_told(self.for_training(self.read(serialized)), serialized.shape[0])

    def find_rows(self, record: bytes) -> None:
        """Which outputs of `inputs_fn` have a row for each record, even if its lists are empty.

        A trace cannot tell for what comes from a sparse or a ragged feature.
        """
        with contextlib.suppress(Exception):  # the model then gets its batches whole
            features = self.read(tf.constant([record] * _PROBE_ROWS))
            emptied = {key: _without_values(tensor) for key, tensor in features.items()}
            self._with_rows = [
                place
                for place, tensor in enumerate(tf.nest.flatten(self.inputs(emptied)))
                if isinstance(tensor, tf.Tensor) and tensor.shape[:1] == [_PROBE_ROWS]
            ]

    def with_rows_told(self, batch: tuple[Any, Any, Any], rows: int | None) -> tuple[Any, Any, Any]:
        flat = tf.nest.flatten(batch[0])
        unaware = [n for n in self._with_rows if flat[n].shape.rank and flat[n].shape[0] is None]
        for place in unaware:
            flat[place] = tf.ensure_shape(flat[place], [rows, *flat[place].shape[1:]])
        return (tf.nest.pack_sequence_as(batch[0], flat), *batch[1:]) if unaware else batch

    def _batch(self, features: dict[str, Any]) -> tuple[Any, Any, Any]:
        def weight(key: str | None) -> Any:
            return None if key is None else tf.cast(features[key], keras.config.floatx())

        labels = keras.tree.map_structure(features.get, self._label_keys)
        weights = keras.tree.map_structure(weight, self._weight_keys)
        # tf.data takes a list for one tensor; Keras's own fit makes the same change.
        inputs, labels, weights = keras.tree.lists_to_tuples(
            (self.inputs(features), labels, weights)
        )
        return inputs, labels, weights

    def for_training(self, features: dict[str, Any]) -> tuple[Any, Any, Any]:
        """As in Keras's own fit, class weights count in training and not in evaluation."""
        inputs, labels, weights = self._batch(features)
        if class_weight := self._recipe.class_weight:
            by_class = _class_weights(class_weight, labels)
            weights = by_class if weights is None else tf.reshape(weights, [-1]) * by_class
        return inputs, labels, weights

    def absent_from(self, in_data: set[str]) -> set[str]:
        """Features that would parse to their defaults; refuses a label among them."""
        absent = self.wanted.keys() - in_data
        for key in keras.tree.flatten(self._label_keys):
            if key in absent:
                raise _not_in_data("label", key, in_data)
        return absent

    def check_columns(self, columns: set[str]) -> None:
        for key, item in self.spec.items():
            if _is_required(item) and key not in columns:
                raise _not_in_data("feature", key, columns)

    @property
    def demands(self) -> list[Any]:
        """All that `check_records` goes by."""
        return sorted((key, feature_lists.is_list(i), repr(i)) for key, i in self.spec.items())

    def check_records(self, records: list[bytes], url: str, records_before: int) -> None:
        """Parse now, while the file and the record's place in it are still known."""
        try:
            feature_lists.parse(tensor := tf.constant(records), self.spec)
            if key := self._overlooked(records, tensor):
                raise InputError(
                    f"{url} has {key} as a feature list of a tf.SequenceExample, and the first "
                    "training records do not; write all records alike, or have feature_spec_fn "
                    "return the context's spec and the feature lists' spec"
                )
        # TensorFlow's message quotes the bad record, which may not be text.
        except (tf.errors.InvalidArgumentError, UnicodeDecodeError) as error:
            if len(records) > 1:
                half = len(records) // 2
                self.check_records(records[:half], url, records_before)
                self.check_records(records[half:], url, records_before + half)
            raise self._unfit(records[0], f"record {records_before + 1} of {url}", error) from None

    def _overlooked(self, records: list[bytes], tensor: tf.Tensor) -> str | None:
        """A feature that every record must have cannot be missed."""
        optional = {key: item for key, item in self.spec.items() if not _is_required(item)}
        if not optional or not tf_example.may_have_lists(records):
            return None
        return feature_lists.overlooked(tensor, optional)

    def _unfit(self, record: bytes, place: str, error: Any) -> InputError:
        present = tf_example.keys_in(record)
        if present is None:
            return InputError(f"{place} is not a tf.Example; write the file again, or leave it out")
        for key, item in self.spec.items():
            if _is_required(item) and key not in present:
                return InputError(
                    f"{place} has no {key}, only {listed(present)}; "
                    "check the name, or give the feature a default value"
                )
        cause = str(error).rpartition("}} ")[2].partition(" [Op:")[0].partition(";\n")[0].strip()
        return InputError(f"{place} does not fit the feature spec: {cause}")


def _without_values(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.SparseTensor(tensor.indices[:0], tensor.values[:0], tensor.dense_shape)
    return tensor[:, :0] if isinstance(tensor, tf.RaggedTensor) else tensor


def _is_required(item: Any) -> bool:
    return isinstance(item, tf.io.FixedLenFeature) and item.default_value is None


def _class_weights(class_weight: dict[int, float], labels: Any) -> Any:
    if keras.tree.is_nested(labels) or labels.shape.rank > 2:
        raise InputError(
            "class weights need one output with one class for each row; use a sample weight instead"
        )
    one_hot = labels.shape.rank == 2 and labels.shape[1] != 1
    classes = tf.argmax(labels, 1) if one_hot else tf.cast(tf.round(labels), tf.int64)
    matches = tf.reshape(classes, [-1, 1]) == tf.constant(list(class_weight), tf.int64)
    values = tf.constant(list(class_weight.values()), keras.config.floatx())
    named = tf.reduce_sum(tf.cast(matches, values.dtype) * values, 1)
    return tf.where(tf.reduce_any(matches, 1), named, 1)


def _match_inputs(model: keras.Model, available: FeatureSpec, recipe: Recipe) -> Any:
    """The model's input structure with a feature name for each input; None if it has none."""
    try:
        structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        structure = None
    if structure is None:
        only_feature = isinstance(model, keras.Sequential) and len(available) == 1
        return next(iter(available)) if only_feature else None
    if isinstance(structure, dict) and not any(map(keras.tree.is_nested, structure.values())):
        keys: Any = {
            key: tensor.name if key not in available and tensor.name in available else key
            for key, tensor in structure.items()
        }
    else:
        keys = keras.tree.map_structure(lambda tensor: tensor.name, structure)
    names = keras.tree.flatten(keys)
    unnamed = len(names) == 1 and names[0].startswith(("keras_tensor", "input_layer"))
    if unnamed and len(available) == 1:
        return keras.tree.pack_sequence_as(keys, list(available))
    for name in names:
        if name in recipe.target_keys:
            raise InputError(
                f"the model input {name} is the label or the sample weight, which the model "
                "must not see; remove that input"
            )
        if name not in available:
            raise InputError(
                f"the model input {name} is not in the data, which has {listed(available)}; "
                "name each keras.Input after its feature, or define inputs_fn"
            )
    return keys


def output_names(model: keras.Model) -> list[str]:
    """Keras names an output after its layer, so one that comes again gets a number."""
    names = list(model.output) if isinstance(model.output, dict) else model.output_names
    counts = [names[:place].count(name) for place, name in enumerate(names)]
    return [f"{name}_{count}" if count else name for name, count in zip(names, counts, strict=True)]


def _by_output(model: keras.Model, keys: dict[str, str]) -> dict[str, str]:
    """A layer's name stands for all of its outputs that have no key of their own."""
    if isinstance(model.output, dict):
        return keys
    pairs = zip(output_names(model), model.output_names, strict=True)
    return {name: keys[layer] for name, layer in pairs if layer in keys} | keys


def _like_outputs(model: keras.Model, values: dict[str, Any]) -> Any:
    if not keras.tree.is_nested(output := model.output):
        return next(iter(values.values()))
    return values if isinstance(output, dict) else type(output)(values.values())


def _only_one(keys: Any, role: str) -> Any:
    if len(flat := keras.tree.flatten(keys)) > 1:
        raise InputError(f"the model has one output, but the {role} key is {keys}; give one")
    return flat[0]


def _match_labels(model: keras.Model, recipe: Recipe) -> Any:
    """The model's output structure with a feature name for each output."""
    key = recipe.label_key
    has_own_step = type(model).train_step is not keras.Model.train_step
    if key is None or (has_own_step and model.loss is None):
        return key
    if isinstance(model, keras.Sequential):
        return _only_one(key, "label")
    if not hasattr(model, "output_names"):  # a subclass, whose outputs are known only by a call
        return key
    names = output_names(model)
    trained = [name for name in names if _has_loss(model, name, names)]
    labels = _by_output(model, {(trained or names)[0]: key} if isinstance(key, str) else key)
    if not set(trained) <= set(labels) <= set(names):
        raise InputError(
            f"the model's outputs are {listed(names)}, but the label key is {key}; "
            "give one OUTPUT=FEATURE for each output that has a loss"
        )
    # Keras wants a label for every output, and ignores those of outputs without a loss.
    return _like_outputs(model, {n: labels.get(n, next(iter(labels.values()))) for n in names})


def _match_weights(model: keras.Model, recipe: Recipe) -> Any:
    """One feature for all outputs, or their structure with a feature name or None for each."""
    keys = recipe.sample_weight_key
    if not isinstance(keys, dict):
        return keys
    if isinstance(model, keras.Sequential):
        return _only_one(keys, "sample weight")
    if not hasattr(model, "output_names"):
        labelled = recipe.label_key if isinstance(recipe.label_key, dict) else {}
        return dict.fromkeys(labelled) | keys
    names, weights = output_names(model), _by_output(model, keys)
    if not set(weights) <= set(names):
        raise InputError(
            f"the model's outputs are {listed(names)}, but the sample weight key is {keys}; "
            "give one feature for all, or OUTPUT=FEATURE for each output that has a weight"
        )
    return _like_outputs(model, {name: weights.get(name) for name in names})


def _has_loss(model: keras.Model, name: str, names: list[str]) -> bool:
    loss = model.loss
    if isinstance(loss, dict):
        return loss.get(name) is not None
    if isinstance(loss, list | tuple) and len(loss) == len(names):
        return loss[names.index(name)] is not None
    return loss is not None
