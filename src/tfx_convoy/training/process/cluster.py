"""Tells a worker of its peers, and starts the server that TensorFlow's collective ops need."""

import contextlib
import json
import math
import os
import socket
import time
from typing import Any

import tensorflow as tf

from tfx_convoy.run.events import Assignment
from tfx_convoy.training import keras_internals

_servers: list[Any] = []


def set_tf_config(assignment: Assignment) -> None:
    task = {"type": "worker", "index": assignment.rank}
    cluster = {"worker": assignment.addresses}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    hosts = {address.rpartition(":")[0].strip("[]") for address in assignment.addresses}
    os.environ["no_grpc_proxy"] = ",".join(sorted(hosts))  # noqa: SIM112


def start_cluster(assignment: Assignment) -> None:
    set_tf_config(assignment)
    if assignment.rank:
        wait_until_listening(assignment.addresses[0])
    # Only for its server, which collective ops need, and for its checks on the peers' health.
    with keras_internals.peers_timing_out_after(heartbeat_seconds(assignment)):
        _servers.append(tf.distribute.MultiWorkerMirroredStrategy())


def heartbeat_seconds(assignment: Assignment) -> int:
    """Longer than the agent waits for a node, even if half of it lies between two beats."""
    return math.ceil(2 * assignment.job.recovery.node_timeout_seconds) + 5


def wait_until_listening(address: str) -> None:
    """TensorFlow would wait too, but it backs off for a second after the first refusal."""
    host, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port))):
            return
        time.sleep(0.01)
