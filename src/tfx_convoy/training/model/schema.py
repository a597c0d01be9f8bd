"""How records parse, by a TFX schema or by the columns of the files.

The rules for a TFX schema are tf.Transform's, which a node may not have.
"""

import math
import re
from typing import Any

import keras
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from tfx_convoy.config.options import Recipe
from tfx_convoy.data.sources.base import ColumnSchema, FeatureSpec
from tfx_convoy.data.sources.feature_lists import as_list
from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store

_TYPES = {schema_pb2.BYTES: tf.string, schema_pb2.INT: tf.int64, schema_pb2.FLOAT: tf.float32}
_SEQUENCE = "##SEQUENCE##"  # under which TFX keeps the feature lists
_UNUSED_STAGES = ("DEPRECATED", "DISABLED", "PLANNED", "ALPHA", "DEBUG_ONLY", "VALIDATION_DERIVED")


def read_schema(url: str) -> Any:
    try:
        text = Store(url).read("").decode("utf-8-sig")
        # Transform's annotations are of types that only it knows.
        return text_format.Parse(_without_annotations(text), schema_pb2.Schema())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(
            f"{url} is not a schema in text form, as SchemaGen writes: {error}"
        ) from None


def _without_annotations(text: str) -> str:
    return re.sub(r"(?ms)^( *)annotation \{$.*?^\1\}$", "", text)


def feature_spec(schema: Any) -> FeatureSpec:
    columns = {feature.name: feature for feature in schema.feature}
    lists = columns.pop(_SEQUENCE).struct_domain.feature if _SEQUENCE in columns else []
    try:
        spec, taken = {}, set()
        for sparse in filter(_is_used, schema.sparse_feature):
            indices, values = [i.name for i in sparse.index_feature], sparse.value_feature.name
            domains = [columns[name].int_domain for name in indices]
            size = [domain.max + 1 if domain.HasField("max") else -1 for domain in domains]
            dtype = _TYPES[columns[values].type]
            spec[sparse.name] = tf.io.SparseFeature(indices, values, dtype, size, sparse.is_sorted)
            taken |= {*indices, values}
        for column in filter(_is_used, columns.values()):
            if column.name not in taken:
                spec[column.name] = _plain(column, schema.represent_variable_length_as_ragged)
        for column in filter(_is_used, lists):
            columns[path := f"{_SEQUENCE}.{column.name}"] = column
            ragged = tf.io.RaggedFeature(_TYPES[column.type], column.name, [], tf.int64)
            spec[path if column.name in spec else column.name] = as_list(column.name, ragged)
        stated = {}
        for name, form in schema.tensor_representation_group[""].tensor_representation.items():
            stated[name], sources = _represented(form, columns)
            spec = {key: item for key, item in spec.items() if key not in sources}
        return spec | stated
    except KeyError as error:
        raise InputError(
            f"the schema has a nested or untyped feature, or names a missing one ({error}); "
            "define feature_spec_fn() in the model module"
        ) from None


def _is_used(feature: Any) -> bool:
    stage = schema_pb2.LifecycleStage.Name(feature.lifecycle_stage)
    return not feature.deprecated and stage not in _UNUSED_STAGES


def _sizes(shape: Any) -> list[int]:
    return [dimension.size for dimension in shape.dim]


def _plain(column: Any, as_ragged: bool) -> Any:
    dtype = _TYPES[column.type]
    if column.HasField("shape"):
        return tf.io.FixedLenFeature(_sizes(column.shape), dtype)
    if as_ragged:
        return tf.io.RaggedFeature(dtype, column.name, [], tf.int64)
    return tf.io.VarLenFeature(dtype)


def _represented(form: Any, columns: dict[str, Any]) -> tuple[Any, list[str]]:
    """The spec for one TensorRepresentation, and the columns that it is made from."""
    kind = form.WhichOneof("kind")
    form = getattr(form, kind)
    if kind == "sparse_tensor":
        indices, values = list(form.index_column_names), form.value_column_name
        dtype, size = _TYPES[columns[values].type], _sizes(form.dense_shape)
        spec = tf.io.SparseFeature(indices, values, dtype, size, form.already_sorted)
        return spec, [*indices, values]
    if kind == "ragged_tensor":
        values, ragged = ".".join(form.feature_path.step), tf.io.RaggedFeature
        parts = [
            ragged.RowLengths(p.row_length)
            if p.row_length
            else ragged.UniformRowLength(p.uniform_row_length)
            for p in form.partition
        ]
        is_short = form.row_partition_dtype == schema_pb2.TensorRepresentation.INT32
        key, dtype = columns[values].name, _TYPES[columns[values].type]
        spec = ragged(dtype, key, parts, tf.int32 if is_short else tf.int64)
        sources = [values, key, *(part.row_length for part in form.partition)]
        return as_list(key, spec) if key != values else spec, sources
    dtype = _TYPES[columns[form.column_name].type]
    if kind == "varlen_sparse_tensor":
        return tf.io.VarLenFeature(dtype), [form.column_name]
    shape, default = _sizes(form.shape), None
    if field := form.default_value.WhichOneof("kind"):
        value, count = getattr(form.default_value, field), math.prod(shape)
        default = value if count == 1 else [value] * count
    return tf.io.FixedLenFeature(shape, dtype, default), [form.column_name]


def spec_of_columns(columns: dict[str, ColumnSchema], recipe: Recipe) -> FeatureSpec:
    """No number stands in for a gap unasked, since a model would take it for a real one."""
    spec = {}
    for name, column in columns.items():
        dtype = tf.as_dtype(column.value_type)
        if column.shape is None:
            spec[name] = tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
        elif not column.has_gaps or name in recipe.target_keys:  # packing names the first gap
            spec[name] = tf.io.FixedLenFeature(column.shape, dtype)
        elif dtype == tf.string:
            spec[name] = tf.io.FixedLenFeature([], dtype, "")
        else:
            spec[name] = tf.io.VarLenFeature(dtype)
    return spec


def check_dense_inputs(model: keras.Model, spec: FeatureSpec) -> None:
    """For a spec that the user has not written, and so may not expect."""
    for tensor in getattr(model, "inputs", None) or ():
        item = spec.get(tensor.name)
        if isinstance(item, tf.io.VarLenFeature) and not tensor.sparse:
            problem = "has nulls", f"FixedLenFeature([], tf.{item.dtype.name}, default_value=0)"
        elif isinstance(item, tf.io.RaggedFeature) and not tensor.ragged:
            padded = f"FixedLenSequenceFeature([], tf.{item.dtype.name}, allow_missing=True)"
            problem = "has lists that differ in length", padded
        else:
            continue
        raise InputError(
            f"the column {tensor.name} {problem[0]}, and the model's input is dense; fill it in "
            f"inputs_fn, or have feature_spec_fn give it as tf.io.{problem[1]}"
        )
