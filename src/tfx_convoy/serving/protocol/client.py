"""Calls TF Serving, over gRPC or REST."""

import http.client
import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tfx_convoy import storage
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.protocol import rest_json
from tfx_convoy.serving.requests import Arrays
from tfx_convoy.storage import Store

_STATES = get_model_status_pb2.ModelVersionStatus.State
_MISTAKES = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
)
_REMEDY = "check the address, that the port is for this protocol, and the deadline"


class ModelSpec(NamedTuple):
    """With neither a version nor a label, it is the highest version that is loaded."""

    name: str
    version: int | None = None
    label: str | None = None


class Metadata(NamedTuple):
    version: int
    signatures: Mapping[str, SignatureDef]


class Predictor(Protocol):
    def metadata(self, target: ModelSpec) -> Metadata: ...

    def predict(self, target: ModelSpec, signature: str, inputs: Arrays) -> Arrays: ...


class Client(Predictor, Protocol):
    def state(self, target: ModelSpec) -> tuple[str, str]:
        """Return a version's state, such as AVAILABLE, and its error if it has one."""


def connect(server: Server) -> Client:
    return _Rest(server) if server.scheme.startswith("http") else _Grpc(server)


def _state_in(response: get_model_status_pb2.GetModelStatusResponse) -> tuple[str, str]:
    status = response.model_version_status[0]
    return _STATES.Name(status.state), status.status.error_message


class _Grpc:
    def __init__(self, server: Server) -> None:
        self._server = server
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1000)]
        if server.uses_tls:
            files = (server.ca_file, server.key_file, server.cert_file)
            credentials = grpc.ssl_channel_credentials(*(f and Store(f).read("") for f in files))
            channel = grpc.secure_channel(server.host, credentials, options)
        else:
            channel = grpc.insecure_channel(server.host, options)
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._models = model_service_pb2_grpc.ModelServiceStub(channel)

    def state(self, target: ModelSpec) -> tuple[str, str]:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=self._spec(target))
        return _state_in(self._call(self._models.GetModelStatus, request))

    def metadata(self, target: ModelSpec) -> Metadata:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec(target), metadata_field=["signature_def"]
        )
        response = self._call(self._predictions.GetModelMetadata, request)
        found = get_model_metadata_pb2.SignatureDefMap()
        response.metadata["signature_def"].Unpack(found)
        return Metadata(response.model_spec.version.value, found.signature_def)

    def predict(self, target: ModelSpec, signature: str, inputs: Arrays) -> Arrays:
        spec = self._spec(target, signature)
        request = predict_pb2.PredictRequest(model_spec=spec, inputs=requests.to_protos(inputs))
        return requests.to_arrays(self._call(self._predictions.Predict, request).outputs)

    def _spec(self, target: ModelSpec, signature: str = "") -> model_pb2.ModelSpec:
        version = None if target.version is None else {"value": target.version}
        return model_pb2.ModelSpec(
            name=target.name, version=version, version_label=target.label, signature_name=signature
        )

    def _call(self, method: grpc.UnaryUnaryMultiCallable, request: Message) -> Message:
        try:
            return method(request, timeout=self._server.deadline_seconds)
        except grpc.RpcError as error:
            address, details = self._server.address, error.details()
            if error.code() in _MISTAKES:
                raise InputError(f"{address} refused the request: {details}") from None
            raise ConvoyError(f"{address}: {error.code().name}: {details}; {_REMEDY}") from None


class _Rest:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._tls = None
        self._signatures: dict[ModelSpec, Mapping[str, SignatureDef]] = {}
        if server.uses_tls:
            files = " or ".join(filter(None, (server.ca_file, server.cert_file, server.key_file)))
            with storage.reporting("read", files):
                self._tls = ssl.create_default_context(cafile=server.ca_file)
                if server.cert_file:
                    self._tls.load_cert_chain(server.cert_file, server.key_file)

    def state(self, target: ModelSpec) -> tuple[str, str]:
        response = get_model_status_pb2.GetModelStatusResponse()
        return _state_in(json_format.ParseDict(self._call(target, ""), response, True))

    def metadata(self, target: ModelSpec) -> Metadata:
        answer, found = self._call(target, "/metadata"), get_model_metadata_pb2.SignatureDefMap()
        json_format.ParseDict(answer["metadata"]["signature_def"], found, True)
        return Metadata(int(answer["model_spec"]["version"]), found.signature_def)

    def predict(self, target: ModelSpec, signature: str, inputs: Arrays) -> Arrays:
        if target not in self._signatures:  # JSON does not say which type an output has
            self._signatures[target] = self.metadata(target).signatures
        infos = graph.signature_named(self._signatures[target], signature).outputs
        columns = {name: rest_json.to_json(array, as_base64=True) for name, array in inputs.items()}
        body = {"signature_name": signature, "inputs": columns}
        outputs = self._call(target, ":predict", body)["outputs"]
        named = outputs if len(infos) > 1 else dict.fromkeys(infos, outputs)
        return {name: rest_json.from_json(name, named[name], infos[name].dtype) for name in infos}

    def _call(
        self, target: ModelSpec, action: str, body: Mapping[str, object] | None = None
    ) -> Any:
        server, quote = self._server, urllib.parse.quote
        url = f"{server.scheme}://{server.host}/v1/models/{quote(target.name)}"
        url += f"/labels/{quote(target.label)}" if target.label else ""
        url += "" if target.version is None else f"/versions/{target.version}"
        request = urllib.request.Request(
            url + action,
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json"},
        )
        try:
            with urllib.request.urlopen(
                request, timeout=server.deadline_seconds, context=self._tls
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            kind = InputError if error.code < 500 else ConvoyError
            details = " ".join(error.read(2000).decode(errors="replace").split())
            raise kind(f"{server.address} refused the request ({error.code}): {details}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise ConvoyError(f"{server.address}: {cause!r:.200}; {_REMEDY}") from None
