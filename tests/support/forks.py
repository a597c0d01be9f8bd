"""Starts our programs as forks of a server that has TensorFlow imported, which saves 10 s a time.

Outside pytest, and with `fresh=True`, they start as a user's would.
"""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tfx_convoy.agent.standby import worker_defaults

_FOLDER = "FORK_SERVERS"
_Popen, _PYTHON = subprocess.Popen, sys.executable  # before any test replaces them


class Kind(NamedTuple):
    environment: dict[str, str]
    imports: list[str]


_WORKER = "tfx_convoy.training.frontends.module.worker"
_KERAS_3 = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}
KINDS = {
    "tensorflow": Kind(_KERAS_3, [_WORKER]),
    "jax": Kind(_KERAS_3, [_WORKER, "tfx_convoy.training.step.xla.step"]),
    "tfx": Kind(
        {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "1"},
        ["tfx_convoy.pipelines.runner", "tfx_convoy.pipelines.remote.compiler"],
    ),
}
_FORKED = ("tfx_convoy.agent", "tfx_convoy.serving.inspection", "tfx_convoy.cli")
_FORKED += ("tfx_convoy.pipelines.remote.task", "tfx_convoy.training.process.standby")


def share_servers():
    """Among this process and those that it starts. They end when it does."""
    folder = tempfile.TemporaryDirectory(prefix="forks-")
    os.environ[_FOLDER] = f"{folder.name}:{os.getpid()}"
    return folder


def module_call(command):
    """The module and its arguments, if this command is one that may be forked."""
    words = [] if isinstance(command, str) else [str(word) for word in command if word != "-P"]
    is_ours = words[:2] == [_PYTHON, "-m"] and words[2] in _FORKED
    return words[2:] if is_ours else None


def _kind_for(words):
    is_run_fn = words[1:2] == ["train"] and not {"--label-key", "--no-legacy-keras"} & set(words)
    needs_tfx = is_run_fn or words[0].endswith(".task") or words[1] in ("run", "compile")
    is_on_mesh = {"keras-distribution", "tpu"} & set(words)
    return "tfx" if needs_tfx else "jax" if is_on_mesh else "tensorflow"


def _connect(kind):
    folder, owner = os.environ[_FOLDER].split(":")
    with open(f"{folder}/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address := f"{folder}/{kind}"):
            _start_server(kind, address, owner)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def _start_server(kind, address, owner):
    defaults = worker_defaults(2)
    if kind == "jax":
        del defaults["XLA_FLAGS"]
    # Not what the test that happens to be first has set.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FSSPEC_", "XLA_"))}
    environment = defaults | inherited | KINDS[kind].environment | {"PYTHONHASHSEED": "0"}
    with socket.socket(socket.AF_UNIX) as listener, open(f"{address}.log", "w") as log:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())]
        _Popen(
            ["setsid", "--fork", *command, owner, kind],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd=Path(__file__).parents[2],
            env=environment,
        ).wait()


class Popen(_Popen):
    """The standard library has no public way to take over the start and the wait."""

    _server = None

    def __init__(self, command, *rest, fresh=False, **options):
        words = None if fresh or _FOLDER not in os.environ else module_call(command)
        self._words = None if words and words[0].endswith(".standby") else words
        super().__init__(command, *rest, **options)

    def _execute_child(self, *given):
        if not self._words:
            return super()._execute_child(*given)
        folder, environment, pipes = given[5], given[6], given[10:16]
        streams = [own if pipes[at] < 0 else pipes[at] for own, at in enumerate((0, 3, 5))]
        request = {
            "arguments": self._words,
            "folder": os.path.abspath(folder or "."),
            "environment": {_FOLDER: os.environ[_FOLDER], **(environment or os.environ)},
            "client": str(os.getpid()),
        }
        self._server = _connect(_kind_for(self._words))
        socket.send_fds(self._server, [b"!"], streams)
        self._server.sendall(json.dumps(request).encode() + b"\n")
        self.pid = int(self._server.recv(10, socket.MSG_WAITALL))
        self._child_created = True
        return self._close_pipe_fds(*pipes)

    def _try_wait(self, flags):
        if not self._server:
            return super()._try_wait(flags)
        if not select.select([self._server], [], [], 0 if flags else None)[0]:
            return 0, 0
        with self._server:
            return self.pid, int(self._server.recv(10, socket.MSG_WAITALL))

    def _internal_poll(self, *rest, **options):
        if not self._server:
            return super()._internal_poll(*rest, **options)
        return super()._internal_poll(_waitpid=lambda _, flags: self._try_wait(flags))
