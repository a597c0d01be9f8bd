"""TF Serving's protocol. These run against tensorflow_model_server where it is on the PATH.

So they send requests without our client, and check status codes but not the wording of errors.
"""

import base64
import contextlib
import gzip
import http.client
import json
import shutil
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tests.support.data import example
from tests.support.runs import CLI, cli, wait_for
from tests.support.servers import accepts, free_port
from tests.support.serving import push, save_model, warmup_expecting
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.registry import Registry

ONES = example(x=np.ones(4))
AS_JSON = {"b64": base64.b64encode(ONES).decode()}
ROW = {"x": [1, 2, 3, 4.5], "city": "oslo"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    base, port, rest_port = folder / "sums", free_port(), free_port()
    stable = push(save_model(folder / "1"), base, extras=warmup_expecting(folder, 4))
    canary = push(save_model(folder / "2", scale=2.0), base, label="canary")
    kind = "native" if shutil.which("tensorflow_model_server") else "preview"
    command = [*CLI, "serve", base, "--server", kind, f"--port={port}", f"--rest-port={rest_port}"]
    with (
        subprocess.Popen(command) as process,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):

        def rest(path, body=None):
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            try:
                with urllib.request.urlopen(f"http://127.0.0.1:{rest_port}{path}", data) as answer:
                    return answer.status, json.load(answer)
            except urllib.error.HTTPError as error:
                return error.code, json.load(error)

        try:
            wait_for(lambda: accepts(rest_port))
            for version in (stable, canary):
                wait_for(lambda v=version: rest(f"/v1/models/sums/versions/{v}/metadata")[0] == 200)
            yield SimpleNamespace(
                base=base,
                address=f"127.0.0.1:{port}",
                stable=stable,
                canary=canary,
                rest=rest,
                rest_port=rest_port,
                predictions=prediction_service_pb2_grpc.PredictionServiceStub(channel),
                models=model_service_pb2_grpc.ModelServiceStub(channel),
            )
        finally:
            process.terminate()


def predict(server, inputs=None, output_filter=(), **spec):
    tensors = {
        name: tf.make_tensor_proto(x) for name, x in (inputs or {"examples": [ONES]}).items()
    }
    request = predict_pb2.PredictRequest(
        model_spec={"name": "sums"} | spec, inputs=tensors, output_filter=output_filter
    )
    return server.predictions.Predict(request, timeout=30, wait_for_ready=True)


def stand_in(server):
    (number,) = Registry(str(server.base)).history.stand_ins
    return number


def test_grpc_picks_the_highest_version_or_the_one_named(server):
    for spec, version, total in (
        ({}, stand_in(server), 4),
        ({"version_label": "canary"}, server.canary, 8),
        ({"version_label": "stable"}, server.stable, 4),
        ({"version": {"value": server.stable}}, server.stable, 4),
    ):
        response = predict(server, **spec)
        assert response.model_spec.version.value == version
        assert response.model_spec.signature_name == "serving_default"
        assert tf.make_ndarray(response.outputs["outputs"]).tolist() == [[total]]


def test_grpc_output_filter(server):
    inputs = {"x": np.ones((1, 4), np.float32), "city": ["oslo"]}
    assert list(predict(server, inputs, ["total"], signature_name="named").outputs) == ["total"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"name": "absent"}, "NOT_FOUND"),
        ({"version": {"value": 1}}, "NOT_FOUND"),
        ({"version_label": "absent"}, "INVALID_ARGUMENT"),
        ({"signature_name": "absent"}, "FAILED_PRECONDITION"),
        ({"inputs": {"other": [ONES]}}, "INVALID_ARGUMENT"),
        ({"inputs": {"examples": [1.5]}}, "INVALID_ARGUMENT"),
        ({"inputs": {"examples": [example(y=1)]}}, "INVALID_ARGUMENT"),
        ({"output_filter": ["absent"]}, "INVALID_ARGUMENT"),
        ({"output_filter": ["outputs", "outputs"]}, "INVALID_ARGUMENT"),
        ({"name": ""}, "INVALID_ARGUMENT"),
    ],
)
def test_grpc_errors(server, arguments, code):
    with pytest.raises(grpc.RpcError) as caught:
        predict(server, **arguments)
    assert caught.value.code().name == code


def test_grpc_status_and_metadata(server):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "sums"})
    statuses = server.models.GetModelStatus(request, timeout=30).model_version_status
    assert {each.version for each in statuses if each.state == each.AVAILABLE} == {
        server.stable,
        server.canary,
        stand_in(server),
    }
    request = get_model_metadata_pb2.GetModelMetadataRequest(
        model_spec={"name": "sums"}, metadata_field=["signature_def"]
    )
    found = get_model_metadata_pb2.SignatureDefMap()
    server.predictions.GetModelMetadata(request, timeout=30).metadata["signature_def"].Unpack(found)
    assert set(found.signature_def["named"].inputs) == {"x", "city"}


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"instances": [AS_JSON, AS_JSON]}, {"predictions": [[4], [4]]}),
        ({"instances": [{"examples": AS_JSON}]}, {"predictions": [[4]]}),
        ({"inputs": [AS_JSON]}, {"outputs": [[4]]}),
        (
            {"signature_name": "named", "instances": [ROW]},
            {"predictions": [{"total": 10.5, "city": "oslo", "city_bytes": {"b64": "b3Nsbw=="}}]},
        ),
        (
            {"signature_name": "named", "inputs": {"x": [ROW["x"]], "city": ["oslo"]}},
            {"outputs": {"total": [10.5], "city": ["oslo"], "city_bytes": [{"b64": "b3Nsbw=="}]}},
        ),
    ],
)
def test_rest_forms(server, body, answer):
    assert server.rest("/v1/models/sums/labels/stable:predict", body) == (200, answer)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("absent:predict", {"instances": [AS_JSON]}, 404),
        ("sums/versions/1:predict", {"instances": [AS_JSON]}, 404),
        ("sums/labels/absent:predict", {"instances": [AS_JSON]}, 400),
        ("absent", None, 404),
        ("sums/versions/1", None, 404),
        ("sums:predict", None, 400),
        ("sums:explain", {}, 400),
        ("sums:predict", b"{not json", 400),
        ("sums:predict", [], 400),
        ("sums:predict", {}, 400),
        ("sums:predict", {"instances": []}, 400),
        ("sums:predict", {"instances": [AS_JSON], "inputs": [AS_JSON]}, 400),
        ("sums:predict", {"instances": [{"b64": "!"}]}, 400),
        ("sums:predict", {"instances": [1]}, 400),
        ("sums:predict", {"instances": [AS_JSON], "signature_name": "absent"}, 400),
        *(
            ("sums:predict", {"signature_name": "named", "instances": rows}, 400)
            for rows in (
                [{"x": ROW["x"]}],
                [ROW | {"more": 1}],
                [ROW | {"x": ["1", "2", "3", "4"]}],
                [ROW | {"city": None}],
                [ROW, ROW | {"x": [1]}],
                [ROW["x"]],
            )
        ),
    ],
)
def test_rest_errors(server, path, body, status):
    code, answer = server.rest(f"/v1/models/{path}", body)
    assert code == status
    assert answer["error"]


def test_rest_status_and_metadata(server):
    _, answer = server.rest(f"/v1/models/sums/versions/{server.stable}")
    status = {"error_code": "OK", "error_message": ""}
    expected = {"version": str(server.stable), "state": "AVAILABLE", "status": status}
    assert answer == {"model_version_status": [expected]}
    _, answer = server.rest("/v1/models/sums/labels/stable/metadata")
    assert answer["model_spec"]["version"] == str(server.stable)
    x = answer["metadata"]["signature_def"]["signature_def"]["named"]["inputs"]["x"]
    assert (x["dtype"], [dim["size"] for dim in x["tensor_shape"]["dim"]]) == (
        "DT_FLOAT",
        ["-1", "4"],
    )


def test_a_pushed_canary_is_picked_up_and_the_one_before_is_unloaded(server, tmp_path):
    before = server.canary
    address = Server(address=server.address)
    model = save_model(tmp_path / "3", scale=2.0)
    server.canary = push(model, server.base, label="canary", server=address, config_poll_seconds=1)
    assert predict(server, version_label="canary").model_spec.version.value == server.canary
    wait_for(lambda: "END" in str(server.rest(f"/v1/models/sums/versions/{before}")), 30)


def test_grpc_lists_an_outputs_values_and_runs_an_input_of_another_width(server):
    inputs = {"x": np.ones((2, 5), np.float32), "city": ["oslo", "rome"]}
    output = predict(server, inputs, signature_name="named").outputs["total"]
    assert (list(output.float_val), output.tensor_content) == ([5, 5], b"")


def post(server, body, headers=()):
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port, timeout=60)
    with contextlib.closing(connection):
        connection.request("POST", "/v1/models/sums:predict", body, dict(headers))
        answer = connection.getresponse()
        return answer.status, answer.read()


def test_rest_takes_gzip_chunks_and_base64_without_padding(server):
    body = json.dumps({"instances": [AS_JSON]}).encode()
    assert post(server, gzip.compress(body), {"Content-Encoding": "gzip"}) == post(server, body)
    assert post(server, iter([body[:9], body[9:]])) == post(server, body)
    row = ROW | {"city": {"b64": "/w"}}
    status, text = post(server, json.dumps({"signature_name": "named", "instances": [row]}))
    assert (status, b'"\xff"' in text) == (200, True)
    assert server.rest("/")[0] == 404


def test_fifty_clients_at_once_all_get_their_answers(server):
    body = json.dumps({"instances": [AS_JSON]})
    with ThreadPoolExecutor(50) as pool:
        assert set(pool.map(lambda _: post(server, body)[0], range(500))) == {200}


@pytest.mark.parametrize("kind", ["native", "docker", "preview"])
def test_a_second_server_on_a_port_in_use_fails(server, kind):
    ports = f"--port={server.address.partition(':')[2]}", f"--rest-port={free_port()}"
    assert "cannot listen on" in cli("serve", server.base, "--server", kind, *ports, expect=2)
