"""Predict, status and metadata, in the forms of TF Serving's REST API."""

import json
import re
import urllib.parse
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo
from tensorflow_serving.apis import model_pb2

from tfx_convoy.errors import InputError
from tfx_convoy.serving.preview.models import Models, RequestError, Servable
from tfx_convoy.serving.protocol import rest_json
from tfx_convoy.serving.requests import Arrays

_PATH = re.compile(
    r"/v1/models/([^/:]+)(?:/versions/(\d{1,18})|/labels/([^/:]+))?(:predict|/metadata)?",
    re.IGNORECASE,
)
_USAGE = (
    "this server has GET /v1/models/NAME[/versions/V|/labels/L][/metadata], "
    "and POST to the same with :predict"
)
_STATUS = {
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
}
_CHUNK = re.compile(b"[0-9a-fA-F]+")
_DRAINED_BYTES = 256 << 20


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024  # Past Python's 5, connections would be reset.


def rest_server(
    models: Models, host: str, port: int, max_request_bytes: int
) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            try:
                status, answer = HTTPStatus.OK, _route(models, self.path, self._body())
            except (RequestError, InputError) as error:
                status = _STATUS.get(getattr(error, "code", None), HTTPStatus.BAD_REQUEST)
                answer = {"error": str(error)}
            content = (
                json.dumps(answer, ensure_ascii=False).encode(errors="surrogateescape") + b"\n"
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET  # noqa: N815

        def _body(self) -> bytes | None:
            if self.command == "GET":
                return None
            is_chunked = self.headers.get("Transfer-Encoding", "").lower() == "chunked"
            body = self._chunks() if is_chunked else self._whole()
            if self.headers.get("Content-Encoding", "").lower() == "gzip":
                try:
                    body = zlib.decompressobj(wbits=31).decompress(body, max_request_bytes + 1)
                except zlib.error as error:
                    raise RequestError(f"the body is not gzipped: {error}") from None
                self._check_size(len(body))
            return body

        def _check_size(self, size: int) -> None:
            if size > max_request_bytes:
                problem = f"the request has {size} bytes, and the limit is {max_request_bytes}"
                raise RequestError(problem, grpc.StatusCode.RESOURCE_EXHAUSTED)

        def _whole(self) -> bytes:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal():
                raise RequestError("the request needs a Content-Length")
            if int(length) > max_request_bytes:
                # A client that is still sending would see a broken pipe, and not the answer.
                for left in range(min(int(length), _DRAINED_BYTES), 0, -(1 << 20)):
                    self.rfile.read(min(left, 1 << 20))
            self._check_size(int(length))
            return self.rfile.read(int(length))

        def _chunks(self) -> bytes:
            body = bytearray()
            while match := _CHUNK.match(self.rfile.readline(100)):
                self._check_size(len(body) + (size := int(match[0], 16)))
                body += self.rfile.read(size + 2)[:size]
                if not size:
                    return bytes(body)
            raise RequestError("the body's chunks are malformed")

        def log_message(self, *_: object) -> None:
            pass

    return _Server((host, port), Handler)


def _route(models: Models, path: str, body: bytes | None) -> object:
    if not path.lower().startswith("/v1/"):
        raise RequestError(f"{path:.200} is not here: {_USAGE}", grpc.StatusCode.NOT_FOUND)
    match = _PATH.fullmatch(path)
    action = ((match and match[4]) or "").lower()
    if not match or (action == ":predict") != (body is not None):
        raise RequestError(f"malformed request {path:.200}: {_USAGE}")
    name, version, label = (part and urllib.parse.unquote(part) for part in match.groups()[:3])
    spec = model_pb2.ModelSpec(
        name=name, version=version and {"value": int(version)}, version_label=label
    )
    if body is not None:
        return _predict(models.find(spec), body)
    if not action:
        return _as_dict(models.status(spec))
    servable = models.find(spec)
    signatures = _as_dict(servable.signatures())
    return {"model_spec": _as_dict(servable.spec), "metadata": {"signature_def": signatures}}


def _as_dict(message: Message) -> object:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _predict(servable: Servable, body: bytes) -> object:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise RequestError("the body must be an object with either 'instances' or 'inputs'")
    name = request.get("signature_name", "")
    if not isinstance(name, str):
        raise RequestError("signature_name must be text")
    infos = servable.signature(name).inputs
    has_instances = "instances" in request
    columns = (
        _columns(request["instances"], infos) if has_instances else _named(request["inputs"], infos)
    )
    if missing := sorted(infos.keys() - columns.keys()):
        raise RequestError(f"the request lacks {', '.join(missing)}{rest_json.HOW_TO_SEND_NONE}")
    if halves := [key for key in infos if infos[key].dtype == tf.float16.as_datatype_enum]:
        raise RequestError(f"REST cannot carry the float16 of {halves[0]}; use gRPC")
    inputs = {key: rest_json.from_json(key, columns[key], infos[key].dtype) for key in infos}
    return _answer(servable.run(inputs, name), has_instances=has_instances)


def _named(value: Any, infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    if rest_json.is_named(value):
        return dict(value)
    if len(infos) != 1:
        raise RequestError(f"the signature takes {', '.join(sorted(infos))}; give each by name")
    return dict.fromkeys(infos, value)


def _columns(instances: Any, infos: Mapping[str, TensorInfo]) -> dict[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise RequestError("'instances' must be a list with something in it")
    rows = [_named(instance, infos) for instance in instances]
    for number, row in enumerate(rows):
        if row.keys() != infos.keys():
            raise RequestError(
                f"instance {number} has {', '.join(sorted(row)):.500}, "
                f"but the signature takes {', '.join(sorted(infos))}{rest_json.HOW_TO_SEND_NONE}"
            )
    return {key: [row[key] for row in rows] for key in infos}


def _answer(outputs: Arrays, *, has_instances: bool) -> object:
    columns = {
        k: rest_json.to_json(a, as_base64=k.endswith("_bytes"), errors="surrogateescape")
        for k, a in outputs.items()
    }
    only = next(iter(columns.values())) if len(columns) == 1 else None
    if not has_instances:
        return {"outputs": columns if only is None else only}
    sizes = {np.shape(array)[:1] for array in outputs.values()}
    if len(sizes) > 1 or () in sizes:
        raise RequestError("the outputs have no common first dimension; ask with 'inputs'")
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return {"predictions": rows if only is None else only}
