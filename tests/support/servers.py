import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import psutil
import pytest

from tests.support.runs import wait_for
from tests.support.store_proxy import StoreProxy

LOCKED = Path(os.environ.get("LOCKED_ENVIRONMENT", sys.prefix))
"""The one that `make setup` builds. `make compat` runs the tests in others."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def fetched(name):
    """The folder into which `make servers` has unpacked a server."""
    folder = Path(sys.prefix, "servers", name)
    if (problem := folder.with_suffix(".problem")).exists():
        unavailable(f"{name} could not be fetched: {problem.read_text()}")
    if not folder.exists():
        unavailable(f"{name} is missing; run make servers")
    return folder


def require_isolation():
    """For servers that listen on every address, or have no authentication."""
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        unavailable("the kernel gave the tests no network with only loopback")


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def daemon(command, log, **options):
    with (
        open(log, "ab") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


@contextlib.contextmanager
def repeating(action):
    """Call it in a thread of its own, several times a second."""
    done = threading.Event()

    def loop():
        while not done.wait(0.15):
            action()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class FlakyProxy:
    """Passes connections on to a port, but hangs up on the next `failures` of them."""

    def __init__(self, port):
        self.failures = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=[port], daemon=True).start()

    def _accept(self, port):
        while True:
            client, _ = self._listener.accept()
            if self.failures:
                self.failures -= 1
                client.close()
            else:
                threading.Thread(target=self._pump, args=[client, port], daemon=True).start()

    def _pump(self, client, port):
        with contextlib.suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", port))
            while source := select.select([client, server], [], [])[0][0]:
                if not (data := source.recv(1 << 16)):
                    return
                (server if source is client else client).sendall(data)


@contextlib.contextmanager
def object_store(scheme, folder):
    """Yields the URL of an empty bucket. Clients reach it through `proxy_of(url)`."""
    port = free_port()
    if scheme == "s3":
        command = [LOCKED / "bin/moto_server", "-H", "127.0.0.1", "-p", port]
        settings = {"key": "test", "secret": "test"}
    else:
        command = [LOCKED / "bin/gcp-storage-emulator", "start", "--host", "127.0.0.1"]
        command += ["--port", port, "--in-memory", "--default-bucket", "runs"]
        settings = {"token": "anon"}
    with (
        pytest.MonkeyPatch.context() as patch,
        daemon(command, folder / "server.log", cwd=folder),
        StoreProxy(port) as proxy,
    ):
        settings["endpoint_url"] = f"http://127.0.0.1:{proxy.server_port}"
        patch.setenv(f"FSSPEC_{scheme.upper()}", json.dumps(settings))
        patch.setitem(fsspec.config.conf, scheme, settings)
        patch.setitem(_proxies, scheme, proxy)
        wait_for(lambda: accepts(port))
        if scheme == "s3":
            fsspec.filesystem("s3").mkdir("runs")
        yield f"{scheme}://runs"


_proxies = {}


def proxy_of(url):
    return _proxies[url.partition(":")[0]]


@pytest.fixture(scope="module", params=["s3", "gs"])
def bucket(request, tmp_path_factory):
    with object_store(request.param, tmp_path_factory.mktemp(request.param)) as url:
        yield url


@pytest.fixture
def proxy(bucket):
    """In front of the bucket, with no requests noted yet."""
    found = proxy_of(bucket)
    found.reset()
    yield found
    found.reset()


@contextlib.contextmanager
def mlflow_server(folder):
    port = free_port()
    command = [
        LOCKED / "bin/python",
        "-m",
        "mlflow",
        "server",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    command += [
        "--backend-store-uri",
        f"sqlite:///{folder}/db",
        "--artifacts-destination",
        folder / "files",
    ]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, cwd=folder, env=os.environ | settings)
    try:
        wait_for(lambda: accepts(port) or process.poll() is not None)
        assert process.poll() is None
        yield f"http://127.0.0.1:{port}"
    finally:
        kill_tree(process.pid)
        process.wait()
