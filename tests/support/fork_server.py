"""Imports TensorFlow once for all tests, and forks `python -m MODULE` for whoever asks.

The command that it forks is the real one, and so are its agent, standby and workers, their family
tree and their signals. They only start by a fork where they would have imported it all again.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback

from tests.support import forks
from tests.support.clock import FaultClock
from tfx_convoy.system import imports

_SETTINGS = ("KERAS_BACKEND", "TF_USE_LEGACY_KERAS")  # what an import has read for good


def serve(listener, owner, kind):
    imported_with = [os.environ[name] for name in _SETTINGS]
    with imports.uncollected():
        from tfx_convoy.training.process import standby

        standby.preload()
        for name in (
            "tfx_convoy.cli.main",
            "tfx_convoy.agent.__main__",
            *forks.KINDS[kind].imports,
        ):
            importlib.import_module(name)
    sys.path.remove(os.getcwd())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, owner], [], [])[0]:
        with listener.accept()[0] as client:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _attend(client, imported_with)


def _attend(client, imported_with):
    """Start the command, and tell the client its pid and then its exit status."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    request = json.loads(client.makefile().readline())
    module, *arguments = request["arguments"]
    if module != "tfx_convoy.cli":  # those that end with their parent are told its pid
        arguments = [str(os.getpid()) if a == request["client"] else a for a in arguments]
    if not (pid := os.fork()):
        os.setsid()
        os.chdir(request["folder"])
        for target, stream in enumerate(streams):
            os.dup2(stream, target)
        # A process that has run an op has threads that a fork would lose.
        if module == "tfx_convoy.agent" or arguments[0] in ("train", "launch", "join", "verify"):
            subprocess.Popen = _forking(imported_with)
        elif "FAULT_PLAN" not in request["environment"]:  # whose faults need the true parent
            subprocess.Popen = forks.Popen
        _become(module, arguments, request["environment"], ())
    for stream in streams:
        os.close(stream)
    client.sendall(b"%10d" % pid)
    if client in select.select([client, os.pidfd_open(pid)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    status = os.waitpid(pid, 0)[1]
    try:
        client.sendall(b"%10d" % status)
    finally:
        os._exit(0)


def _forking(imported_with):
    class Popen(subprocess.Popen):
        def __init__(self, command, *rest, **options):
            words, environment = forks.module_call(command), options.get("env") or dict(os.environ)
            is_standby = words and words[0].endswith(".standby")
            if words and (not is_standby or [*map(environment.get, _SETTINGS)] == imported_with):
                kept = options.get("pass_fds", ())
                options["preexec_fn"] = lambda: _become(words[0], words[1:], environment, kept)
            super().__init__(command, *rest, **options)

    return Popen


def _become(module, arguments, environment, kept_descriptors):
    """In a new fork, do what exec would, run the module, and exit."""
    status = 1
    try:
        _forget_parent(environment, kept_descriptors)
        sys.argv = [module, *arguments]
        if module == "tfx_convoy.agent" and (clock := FaultClock.of_plan()):
            sys.modules["tfx_convoy.agent.__main__"].main(clock)
        sys.modules.pop(module if module.count(".") > 1 else f"{module}.__main__", None)
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _forget_parent(environment, kept_descriptors):
    import fsspec.asyn

    fsspec.asyn.reset_lock()  # or an old fsspec would wait for its parent's thread
    gc.freeze()
    gc.enable()
    # Not closed, or an object of the parent's could later close a new file with its number.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, nothing}:
        if descriptor not in kept_descriptors:
            os.dup2(nothing, descriptor, inheritable=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    environment = dict(environment)
    os.environ.clear()
    os.environ.update(environment)
    fsspec.config.set_conf_env(fsspec.config.conf)
    tempfile.tempdir = None
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", 1 if "PYTHONUNBUFFERED" in environment else -1, closefd=False)  # noqa: SIM115


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), os.pidfd_open(int(sys.argv[2])), sys.argv[3])
