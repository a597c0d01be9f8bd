"""Connects the workers, and sums tensors over a group of their devices."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfx_convoy.run.events import Assignment

_servers: list[Any] = []


class Group(NamedTuple):
    key: int
    size: int
    on_gpus: bool = False

    def sum(self, tensor: Any, instance: int, order: Any = None) -> Any:
        """Members pair up by `instance`. Sums that name one `order` variable start in turn."""
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=self.size,
            group_key=self.key,
            instance_key=instance,
            ordering_token=[] if order is None else [order.handle],
            merge_op="Add",
            final_op="Id",
            # A ring adds in an order that the devices' names decide, so each run has the same bits.
            communication_hint="nccl" if self.on_gpus else "ring",
        )


class HostGroup:
    """For a way of summing that TensorFlow does not have. Members pair up by order alone."""

    def __init__(self, add_up: Callable[[Any], Any]) -> None:
        self._add_up = add_up
        # The reader's thread may hold the interpreter when a sum needs it, by default for 5 ms.
        sys.setswitchinterval(2e-4)

    def sum(self, tensor: Any, instance: int, order: Any = None) -> Any:
        if tf.executing_eagerly():
            return self._add_up(np.asarray(tensor))
        return tf.ensure_shape(
            tf.numpy_function(self._add_up, [tensor], tensor.dtype), tensor.shape
        )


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
    _servers.append(tf.distribute.MultiWorkerMirroredStrategy())


def wait_until_listening(address: str) -> None:
    """TensorFlow would wait too, but it backs off for a second after the first refusal."""
    host, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError), socket.create_connection((host.strip("[]"), int(port))):
            return
        time.sleep(0.01)
