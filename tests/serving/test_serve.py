"""`tfx-convoy serve`, and what the preview server does beyond the protocol."""

import json
import os
import re
import shlex
import subprocess
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
from tensorflow_serving.apis import model_pb2

from tests.support.runs import CLI, cli, wait_for
from tests.support.serving import dummy_model, preview, push, save_model
from tfx_convoy.errors import ConvoyError
from tfx_convoy.serving.model_config import ConfigEntry
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.protocol.client import ModelSpec, connect


@pytest.fixture
def only_programs(tmp_path):
    """An environment whose PATH has just these, each of which prints its arguments."""

    def make(*names, status=0):
        folder = tmp_path / f"bin-{len(names)}-{status}"
        folder.mkdir()
        for name in names:
            (folder / name).write_text(f'#!/bin/sh\nprintf "<%s>" {name} "$@"\nexit {status}\n')
            (folder / name).chmod(0o755)
        return os.environ | {"PATH": str(folder)}

    return make


def test_the_real_server_comes_first_then_docker_then_the_preview(tmp_path, only_programs):
    base = tmp_path / 'my, "odd" models'
    push(dummy_model(tmp_path / "model"), base)
    flags = f"<--model_config_file={base}/models.config><--model_config_file_poll_wait_seconds=1>"

    output = cli(
        "serve", base, "--port", 9000, env=only_programs("tensorflow_model_server", "docker")
    )
    assert f"<tensorflow_model_server><--port=9000><--rest_api_port=8501>{flags}" in output
    assert "<--max_num_load_retries=0>" in output
    output = cli("serve", base, "--port", 9000, env=only_programs("docker"))
    quoted = str(base).replace('"', '""')
    assert f'<--mount><type=bind,"source={quoted}","target={quoted}",readonly>' in output
    assert "<--publish><127.0.0.1:9000:8500>" in output
    assert f"<tensorflow/serving:2.20.0><--port=8500><--rest_api_port=8501>{flags}" in output
    no_engine = only_programs("docker", status=1)
    assert "The preview server would serve" in cli("serve", base, "--dry-run", env=no_engine)
    assert "is not installed" in cli("serve", base, "--server", "native", env=no_engine, expect=2)


def test_versions_that_the_server_sees_under_another_path(tmp_path):
    push(dummy_model(tmp_path / "model"), tmp_path / "base", served_from="/models/taxi")
    command = shlex.split(cli("serve", tmp_path / "base", "--server", "docker", "--dry-run"))
    assert f"type=bind,source={tmp_path}/base,target=/models/taxi,readonly" in command
    output = cli("serve", tmp_path / "base", "--server", "native", "--dry-run", expect=2)
    assert "has the versions at /models/taxi" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent", "--server", "preview"], "not a folder of numbered versions"),
        (["model", "--server", "preview"], "not a folder of numbered versions"),
        ([".", "--server", "native", "--host", "127.0.0.1"], "the native server has no --host"),
    ],
)
def test_mistakes(tmp_path, arguments, message):
    dummy_model(tmp_path / "model")
    assert message in cli("serve", *arguments, cwd=tmp_path, expect=2)


def test_the_preview_on_a_stock_pushers_folder(tmp_path):
    base = tmp_path / "stock"
    save_model(base / "1")
    command = [*CLI, "serve", base, "--server=preview", "--port=0", "--rest-port=0"]
    with subprocess.Popen(
        [*command, "--max-request-mb=1"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert "NOT FOR PRODUCTION" in server.stdout.readline()
            assert server.stdout.readline() == "stock/1: AVAILABLE\n"
            address, url = re.findall(r"at ([^\s,]+)", server.stdout.readline())
            listening = psutil.Process(server.pid).net_connections()
            assert {item.laddr.ip.removeprefix("::ffff:") for item in listening} == {"127.0.0.1"}

            client, large = connect(Server(address=address)), b"x" * (2 << 20)
            with pytest.raises(ConvoyError, match="RESOURCE_EXHAUSTED"):
                client.predict(
                    ModelSpec("stock"), "serving_default", {"examples": np.array([large], object)}
                )
            with pytest.raises(urllib.error.HTTPError) as caught:
                urllib.request.urlopen(f"{url}/v1/models/stock:predict", large)
            assert caught.value.code == 413
            assert "the limit is 1048576" in json.load(caught.value)["error"]

            (base / "2").mkdir()
            assert "stock/2: " in server.stdout.readline()
            assert client.state(ModelSpec("stock", 2))[0] == "END"
            assert client.metadata(ModelSpec("stock")).version == 1
            save_model(tmp_path / "3").rename(base / "3")
            wait_for(lambda: client.state(ModelSpec("stock", 1))[0] == "END")
            assert client.metadata(ModelSpec("stock")).version == 3
        finally:
            server.terminate()
    assert server.returncode == 0


def test_a_config_that_moves_a_label_to_an_unloaded_version_is_refused_whole(tmp_path):
    for version in "12":
        save_model(tmp_path / version)
    config = ConfigEntry(f"{tmp_path}/models.config", "m", str(tmp_path), is_shared=False)
    config.write({"stable": 1})
    with preview(config.url) as running:
        config.write({"stable": 2})
        wait_for(lambda: "config is refused" in running.said[-1])
        spec = model_pb2.ModelSpec(name="m", version_label="stable")
        assert running.models.find(spec).spec.version.value == 1
        assert len(running.models.status(spec).model_version_status) == 1


def test_the_preview_does_not_start_with_a_version_that_cannot_load(tmp_path):
    push(save_model(tmp_path / "good"), tmp_path / "base")
    push(dummy_model(tmp_path / "bad"), tmp_path / "base", label="canary")
    flags = "--server=preview", "--port=0", "--rest-port=0"
    assert "cannot load" in cli("serve", tmp_path / "base", *flags, expect=255)
