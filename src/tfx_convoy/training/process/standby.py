"""Imports TensorFlow once, then forks a worker whenever the agent asks.

The import is most of a cold start. This process never runs a TensorFlow op, so it holds none of the
threads that would make forking unsafe, and each worker can still build its own strategy.

A pool of spare workers would pay for the import again after each fault, on the cores that training
needs. Having them build the model too would take twice the memory.
"""

import argparse
import faulthandler
import functools
import importlib
import os
import signal
import socket
import traceback
from collections.abc import Callable
from typing import NoReturn

from tfx_convoy.documents import Record
from tfx_convoy.run import events
from tfx_convoy.system import imports, linux

_PRELOADED = (
    "tensorflow",
    "keras",
    "cryptography.x509",
    "fsspec.implementations.local",
    "tensorboard.summary.v2",
    "tfx_convoy.training.process.main",
)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("agent_pid", type=int)
    parser.add_argument("control", type=int)
    parser.add_argument("worker", help="The module whose work() a worker runs.")
    parser.add_argument("--private-network", action="store_true")
    parser.add_argument("--mesh", action="store_true")
    arguments = parser.parse_args()

    refusal = ""
    if arguments.private_network:
        try:
            linux.enter_private_network()
        except OSError as error:
            refusal = error.strerror or str(error)
    linux.die_with_parent(arguments.agent_pid)
    # A new worker holds these back until its own handler is in place.
    signal.pthread_sigmask(signal.SIG_BLOCK, linux.STOP_SIGNALS)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    faulthandler.register(linux.DUMP_AND_DIE, chain=True)

    with imports.uncollected():
        preload(for_programs=".module." not in arguments.worker)
        if arguments.mesh:
            importlib.import_module("jax")
        work = importlib.import_module(arguments.worker).work
        events.event_parser()
        Record.build_all()  # or each worker would, in each restart

    control = socket.socket(fileno=arguments.control)
    control.send(f"ready{refusal}".encode())
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 16, 2)
        if not request:
            os._exit(0)
        pid = _fork_for_agent(
            control, functools.partial(_become_worker, work, arguments.agent_pid, *descriptors)
        )
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(pid)


def preload(*, for_programs: bool = True) -> None:
    """Where they are installed, TensorFlow, Keras and TensorBoard import all of these unasked."""
    unwanted = ["IPython", "boto3", "botocore"]
    if os.environ["KERAS_BACKEND"] != "jax":
        unwanted.append("jax")
    if not for_programs:  # Only keras.wrappers needs it.
        unwanted.append("sklearn")
    with imports.without(*unwanted):
        for name in _PRELOADED:
            importlib.import_module(name)


def _fork_for_agent(control: socket.socket, become_worker: Callable[[], NoReturn]) -> bytes:
    """Fork twice: the agent adopts the orphan, and so sees its exit status directly."""
    reader, writer = os.pipe()
    if middle := os.fork():
        os.close(writer)
        os.waitpid(middle, 0)
        with open(reader, "rb", buffering=0) as pipe:
            return pipe.read(16)
    if not (worker := os.fork()):
        control.close()
        os.close(reader)
        os.close(writer)
        become_worker()
    os.write(writer, str(worker).encode())
    os._exit(0)


def _become_worker(work: Callable[..., None], agent_pid: int, channel: int, log: int) -> NoReturn:
    from tfx_convoy.training.process.main import run_worker

    code = 1
    try:
        os.setpgid(0, 0)  # so that processes which the user's code starts end with the worker
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        os.close(log)
        os.set_inheritable(channel, False)
        code = run_worker(socket.socket(fileno=channel), agent_pid, work)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


if __name__ == "__main__":
    main()
