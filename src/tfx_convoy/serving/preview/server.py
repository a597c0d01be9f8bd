"""Runs the preview server until it is told to stop."""

import signal
import threading
from collections.abc import Callable

from tensorflow_serving.config import model_server_config_pb2

from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.serving.launch import Serving
from tfx_convoy.serving.model_config import read_config
from tfx_convoy.serving.preview.grpc_api import grpc_server
from tfx_convoy.serving.preview.models import Models
from tfx_convoy.serving.preview.rest_api import rest_server
from tfx_convoy.system.linux import STOP_SIGNALS


class FailedStartError(ConvoyError):
    exit_code = 255


def serve(serving: Serving, max_request_bytes: int, say: Callable[[str], None]) -> None:
    say("This is a preview server, NOT FOR PRODUCTION: it has no TLS, batching or monitoring.")
    models, host = Models(lambda: _config(serving), say), serving.host
    grpc = grpc_server(models, max_request_bytes)
    try:
        rest = rest_server(models, host, serving.rest_port, max_request_bytes)
        grpc_port = grpc.add_insecure_port(f"{host}:{serving.port}")
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot listen on {host}, ports {serving.port} and {serving.rest_port}: "
            f"{getattr(error, 'strerror', 'it is taken')}; choose --port and --rest-port"
        ) from None
    models.poll()
    if failures := models.failures():  # TF Serving does not start either
        raise FailedStartError(f"a version cannot load, so the server stops: {failures[0]}")
    stop = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    grpc.start()
    threading.Thread(target=rest.serve_forever, daemon=True).start()
    say(f"gRPC at {host}:{grpc_port}, REST at http://{host}:{rest.server_port}")
    models.keep_polling(stop)
    grpc.stop(grace=1).wait()
    rest.shutdown()


def _config(serving: Serving) -> model_server_config_pb2.ModelServerConfig:
    if serving.config_file is None:
        entry = {"name": serving.name, "base_path": serving.folder}
        return model_server_config_pb2.ModelServerConfig(model_config_list={"config": [entry]})
    config = read_config(serving.config_file)
    for each in config.model_config_list.config:
        if each.name == serving.name:  # Its path may be the one inside a container.
            each.base_path = serving.folder
    return config
