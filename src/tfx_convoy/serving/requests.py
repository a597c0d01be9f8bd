"""Makes Predict requests from tf.Examples, and compares their answers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tfx_convoy.data.sources.tfrecord import read_records
from tfx_convoy.errors import ConvoyError, InputError, graph_error_cause
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE, NO_VALUE, TrainingRecord
from tfx_convoy.serving.graph import shape_of
from tfx_convoy.serving.registry import WARMUP
from tfx_convoy.storage import Store

Array = NDArray[Any]
"""A tensor of a signature may have any dtype."""
Arrays = dict[str, Array]
FeatureValue = bytes | float | int
"""A feature of a tf.Example has a list of these."""


def _steps_in(record: bytes) -> dict[str, list[list[FeatureValue]] | tuple[list[FeatureValue]]]:
    """Return the features that have a value. A plain one is a tuple of one step."""
    try:
        message = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        raise InputError("a record is not a tf.Example; give TFRecords of those") from None

    def values(feature: tf.train.Feature) -> list[FeatureValue]:
        return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []

    plain, lists = message.context.feature, message.feature_lists.feature_list
    return {n: (values(f),) for n, f in plain.items() if f.WhichOneof("kind")} | {
        name: [*map(values, each.feature)] for name, each in lists.items() if each.feature
    }


def values_in(record: bytes) -> dict[str, list[Any]]:
    """Return the features that have a value. Those of a feature list follow one another."""
    return {name: [v for step in steps for v in step] for name, steps in _steps_in(record).items()}


def takes_examples(signature: SignatureDef, features: Sequence[str]) -> bool:
    """Tell whether its one input is for serialized tf.Examples, and not for a text."""
    infos = list(signature.inputs.items())
    if len(infos) != 1 or infos[0][1].dtype != tf.string.as_datatype_enum:
        return False
    return infos[0][0] not in features


def inputs_for(signature: SignatureDef, examples: Sequence[bytes]) -> Arrays:
    """Return the examples, or a feature for each input, whichever the signature takes."""
    # Parsing is slow, and a record that lacks the input's name has no feature of that name.
    names = [name.encode() for name in signature.inputs]
    named = (record for record in examples if names and names[0] in record)
    if takes_examples(signature, [name for record in named for name in values_in(record)]):
        ((name, info),) = signature.inputs.items()
        records = np.array(examples, object)
        return {name: records[:, None] if shape_of(info).rank == 2 else records}
    rows = [values_in(record) for record in examples]
    features = sorted({name for row in rows for name in row})
    inputs = {}
    for name, info in signature.inputs.items():
        # Keras makes up the name of an input that was given none.
        feature = features[0] if len(features) == len(signature.inputs) == 1 else name
        values = [row.get(feature, []) for row in rows]
        if name in signature.defaults and shape_of(info).rank is None:
            inputs[name] = _padded(
                name, info, [_steps_in(one).get(feature, ()) for one in examples]
            )
            continue
        if name in signature.defaults and (default := defaults_of(signature)[name]).size:
            values = [row or default.ravel().tolist() for row in values]
        inputs[name] = _column(name, info, values, features)
    return inputs


def defaults_of(signature: SignatureDef) -> Arrays:
    """Return what TF Serving feeds for an input that a gRPC request leaves out."""
    return to_arrays(signature.defaults)


def _padded(name: str, info: TensorInfo, rows: list[Any]) -> Array:
    """Shape them as (rows, values), or for a feature list as (rows, steps, values)."""
    dtype = tf.as_dtype(info.dtype)
    steps, width = max(map(len, rows)), max((len(step) for row in rows for step in row), default=0)
    shape = len(rows), max(1, steps), max(1, width)
    array = np.full(shape, NO_VALUE[dtype.name], dtype.as_numpy_dtype)
    try:
        for place, row in enumerate(rows):
            for number, step in enumerate(row):
                array[place, number, : len(step)] = step
    except ValueError as error:
        raise InputError(f"the input {name} takes {dtype.name}: {error}") from None
    return array if any(isinstance(row, list) for row in rows) else array[:, 0]


def _column(name: str, info: TensorInfo, values: list[list[Any]], features: list[str]) -> Array:
    dtype, shape = tf.as_dtype(info.dtype), shape_of(info)
    sizes = {len(row) for row in values}
    if shape.rank is None:
        dimensions = [] if sizes == {1} else [max(sizes)]
    else:
        dimensions = shape.as_list()[1:]
    size = math.prod(dimension for dimension in dimensions if dimension is not None)
    if len(sizes) > 1 or (size not in sizes and (None not in dimensions or 0 in sizes)):
        raise InputError(
            f"the input {name} has the shape {shape}, but the rows have "
            f"{' or '.join(map(str, sorted(sizes)))} values of that name; "
            f"their features are {', '.join(features)}"
        )
    try:
        array = np.array(values, dtype.as_numpy_dtype)
        return array.reshape([len(values), *(-1 if each is None else each for each in dimensions)])
    except ValueError as error:
        raise InputError(f"the input {name} takes {dtype.name} {shape}: {error}") from None


def to_protos(arrays: Mapping[str, Any]) -> dict[str, TensorProto]:
    return {name: tf.make_tensor_proto(array) for name, array in arrays.items()}


def to_arrays(protos: Mapping[str, TensorProto]) -> Arrays:
    return {name: tf.make_ndarray(proto) for name, proto in protos.items()}


def prediction_log(signature: str, inputs: Arrays, outputs: Arrays | None) -> PredictionLog:
    """Return a warm-up request.

    TF Serving ignores the answer in it, and Pusher checks a server by it.
    """
    request = predict_pb2.PredictRequest(
        model_spec={"signature_name": signature}, inputs=to_protos(inputs)
    )
    response = predict_pb2.PredictResponse(outputs=to_protos(outputs or {}))
    return prediction_log_pb2.PredictionLog(predict_log={"request": request, "response": response})


def write_logs(path: str, logs: Sequence[PredictionLog]) -> None:
    with tf.io.TFRecordWriter(path) as writer:
        for log in logs:
            writer.write(log.SerializeToString(deterministic=True))


class Warmup(NamedTuple):
    signature: str
    inputs: Arrays
    outputs: Arrays


def warmups_in(model: Store) -> list[Warmup]:
    """Return the Predict requests that TF Serving runs as it loads the model."""
    url = model.url(WARMUP)
    try:
        records = read_records(url) if model.exists(WARMUP) else ()
        logs = [prediction_log_pb2.PredictionLog.FromString(record) for record in records]
    except DecodeError:
        raise InputError(f"{url} holds something other than PredictionLogs") from None
    return [
        Warmup(
            log.request.model_spec.signature_name or DEFAULT_SIGNATURE,
            to_arrays(log.request.inputs),
            to_arrays(log.response.outputs),
        )
        for log in (each.predict_log for each in logs if each.HasField("predict_log"))
    ]


def recorded_outputs(record: TrainingRecord) -> Arrays:
    return {name: np.array(values, float) for name, values in (record.outputs or {}).items()}


def not_finite(outputs: Arrays) -> list[str]:
    numbers = {name: np.asarray(array) for name, array in outputs.items()}
    return [n for n, a in numbers.items() if a.dtype.kind in "fcV" and not np.isfinite(a).all()]


def difference(actual: Arrays, expected: Arrays, tolerance: float) -> str | None:
    """Describe the first way in which the answers differ by more than rounding."""
    for name, wanted in expected.items():
        if name not in actual or np.shape(actual[name]) != np.shape(wanted):
            return f"there is no output {name} of the shape {np.shape(wanted)}"
        got, wanted = np.ravel(actual[name]), np.ravel(wanted)
        if wanted.dtype.kind in "fV":
            got, wanted = got.astype(float), wanted.astype(float)
            scale = np.max(np.abs(wanted), where=np.isfinite(wanted), initial=1e-3)
            wrong = ~np.isclose(got, wanted, 0, tolerance * scale, equal_nan=True)
        else:
            wrong = got != wanted
        for place in np.flatnonzero(wrong)[:1]:
            return f"{name} has {got[place]!s:.10} in place of {wanted[place]!s:.10}"
    return None


def cause_of(error: Exception) -> str:
    if isinstance(error, ConvoyError):
        return str(error)
    if isinstance(error, tf.errors.OpError):
        return graph_error_cause(error.message)[:1000]
    return f"{type(error).__name__}: {' '.join(str(error).split()):.1000}"
