"""The features of a spec that are a SequenceExample's feature lists.

They are marked by their class, so that any part of a spec still says how it parses. All else is the
context, which on the wire is a tf.Example.
"""

from collections.abc import Iterable
from typing import TypeAlias

import tensorflow as tf

from tfx_convoy.data.sources.base import FeatureConfig, FeatureSpec
from tfx_convoy.errors import InputError

AnyTensor: TypeAlias = tf.Tensor | tf.SparseTensor | tf.RaggedTensor
Parsed = dict[str, AnyTensor]

_MARKED = {
    kind: type(kind.__name__, (kind,), {})
    for kind in (tf.io.FixedLenSequenceFeature, tf.io.VarLenFeature, tf.io.RaggedFeature)
}


def is_list(item: FeatureConfig) -> bool:
    return type(item) in _MARKED.values()


def as_list(name: str, item: FeatureConfig) -> FeatureConfig:
    for kind, marked in _MARKED.items():
        if isinstance(item, kind):
            return marked(*item)
    raise InputError(
        f"{name} is a feature list of a tf.SequenceExample, which a {type(item).__name__} cannot "
        "read; make it a FixedLenSequenceFeature, a VarLenFeature or a RaggedFeature"
    )


def key_of(name: str, item: FeatureConfig) -> str:
    """Return the name that its values have in a record."""
    return getattr(item, "value_key", None) or name


def marking(spec: FeatureSpec, keys: Iterable[str]) -> FeatureSpec:
    """Return the spec, with those of its features as lists that have these names in the records."""
    keys = set(keys)
    return {n: as_list(n, item) if key_of(n, item) in keys else item for n, item in spec.items()}


def parse(records: tf.Tensor, spec: FeatureSpec) -> Parsed:
    lists = {name: item for name, item in spec.items() if is_list(item)}
    if not lists:
        return dict(tf.io.parse_example(records, spec))
    context = {name: item for name, item in spec.items() if name not in lists}
    found, sequences, _ = tf.io.parse_sequence_example(records, context or None, lists)
    # TensorFlow would take a tf.Example that has these names for one with empty lists.
    taken = {key_of(name, item) for name, item in context.items()}
    strays = {key: item for key, item in _any_values(lists).items() if key not in taken}
    checks = [
        tf.debugging.assert_equal(
            tf.size(values.values),
            0,
            f"{key} must be a feature list of a tf.SequenceExample, and is a plain feature;",
        )
        for key, values in (tf.io.parse_example(records, strays) if strays else {}).items()
    ]
    with tf.control_dependencies([each for each in checks if each is not None]):
        return dict(tf.nest.map_structure(tf.identity, found | sequences, expand_composites=True))


def overlooked(records: tf.Tensor, spec: FeatureSpec) -> str | None:
    """Return a feature that the spec takes for a plain one, though some record has it as a list."""
    listed = {key_of(name, item) for name, item in spec.items() if is_list(item)}
    plain = {key: item for key, item in _any_values(spec).items() if key not in listed}
    lists = tf.io.parse_sequence_example(records, None, plain)[1] if plain else {}
    return next((key for key, values in lists.items() if tf.size(values.values)), None)


def _any_values(spec: FeatureSpec) -> FeatureSpec:
    return {key_of(name, item): tf.io.VarLenFeature(item.dtype) for name, item in spec.items()}
