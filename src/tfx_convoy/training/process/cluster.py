"""Tells a worker of its peers, and starts the server that TensorFlow's collective ops need."""

import json
import math
import os
from typing import Any

import tensorflow as tf

from tfx_convoy.run.events import Assignment
from tfx_convoy.training import keras_internals
from tfx_convoy.training.collectives import sockets

_servers: list[Any] = []


def set_tf_config(assignment: Assignment) -> None:
    task = {"type": "worker", "index": assignment.rank}
    cluster = {"worker": assignment.addresses}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    hosts = {address.rpartition(":")[0].strip("[]") for address in assignment.addresses}
    os.environ["no_grpc_proxy"] = ",".join(sorted(hosts))  # noqa: SIM112


def start_cluster(assignment: Assignment) -> None:
    set_tf_config(assignment)
    wait_for_chief(assignment)
    # Only for its server, which collective ops need, and for its checks on the peers' health.
    with keras_internals.peers_timing_out_after(heartbeat_seconds(assignment)):
        _servers.append(tf.distribute.MultiWorkerMirroredStrategy())


def heartbeat_seconds(assignment: Assignment) -> int:
    """Longer than the agent waits for a node, even if half of it lies between two beats."""
    return math.ceil(2 * assignment.job.recovery.node_timeout_seconds) + 5


def wait_for_chief(assignment: Assignment) -> None:
    """TensorFlow and JAX would wait too, but they back off after the first refusal."""
    if assignment.rank:
        sockets.reach(assignment.addresses[0]).close()
