"""Predict, status and metadata, on TF Serving's own gRPC stubs."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.preview.models import Models, RequestError
from tfx_convoy.serving.requests import Array

_THREADS = 4
_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int32": "int_val",
    "int64": "int64_val",
}


@contextlib.contextmanager
def _answering(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        context.abort(error.code, str(error)[:2000])


def _as_fields(array: Array) -> TensorProto:
    """TF Serving lists an output's values, where TensorFlow would pack them as bytes."""
    proto = tf.make_tensor_proto(array)
    if proto.tensor_content:
        proto.ClearField("tensor_content")
        if field := _FIELDS.get(array.dtype.name):
            getattr(proto, field).extend(array.ravel().tolist())
        else:
            for each in map(tf.make_tensor_proto, array.ravel()):
                each.ClearField("tensor_shape")
                proto.MergeFrom(each)
    return proto


class _Service(
    prediction_service_pb2_grpc.PredictionServiceServicer,  # type: ignore[misc]
    model_service_pb2_grpc.ModelServiceServicer,  # type: ignore[misc]
):
    def __init__(self, models: Models, max_request_bytes: int) -> None:
        self._models = models
        self._max_request_bytes = max_request_bytes

    def Predict(  # noqa: N802
        self, request: predict_pb2.PredictRequest, context: grpc.ServicerContext
    ) -> predict_pb2.PredictResponse:
        with _answering(context):
            servable = self._models.find(request.model_spec)
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            signature = servable.signature(name)
            if unknown := set(request.output_filter) - set(signature.outputs):
                raise RequestError(f"{name} has no output {min(unknown)}")
            if len(set(request.output_filter)) < len(request.output_filter):
                raise RequestError("output_filter names an output twice")
            inputs = {
                key: self._array(key, proto, signature) for key, proto in request.inputs.items()
            }
            outputs = servable.run(inputs, name)
            chosen = {key: outputs[key] for key in request.output_filter or outputs}
            servable.spec.signature_name = name
            return predict_pb2.PredictResponse(
                model_spec=servable.spec,
                outputs={key: _as_fields(each) for key, each in chosen.items()},
            )

    def GetModelMetadata(  # noqa: N802
        self, request: get_model_metadata_pb2.GetModelMetadataRequest, context: grpc.ServicerContext
    ) -> get_model_metadata_pb2.GetModelMetadataResponse:
        with _answering(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError("metadata_field must be signature_def")
            servable = self._models.find(request.model_spec)
            response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=servable.spec)
            response.metadata["signature_def"].Pack(servable.signatures())
            return response

    def GetModelStatus(  # noqa: N802
        self, request: get_model_status_pb2.GetModelStatusRequest, context: grpc.ServicerContext
    ) -> get_model_status_pb2.GetModelStatusResponse:
        with _answering(context):
            return self._models.status(request.model_spec)

    def _array(self, key: str, proto: TensorProto, signature: SignatureDef) -> Array:
        if key in signature.inputs and proto.dtype != signature.inputs[key].dtype:
            wanted = tf.as_dtype(signature.inputs[key].dtype).name
            raise RequestError(f"the input {key} must be {wanted}")
        # One value may stand for a tensor of any size.
        if (
            math.prod(dimension.size for dimension in proto.tensor_shape.dim)
            > self._max_request_bytes
        ):
            raise RequestError(f"the input {key} is too large", grpc.StatusCode.RESOURCE_EXHAUSTED)
        try:
            return np.asarray(tf.make_ndarray(proto))
        except (TypeError, ValueError) as error:
            raise RequestError(f"the input {key} is malformed: {error}") from None


def grpc_server(models: Models, max_request_bytes: int) -> grpc.Server:
    """It has no port yet, and is not started."""
    options = [("grpc.max_receive_message_length", max_request_bytes), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(_THREADS), options=options)
    service = _Service(models, max_request_bytes)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(service, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(service, server)
    return server
