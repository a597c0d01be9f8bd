"""Runs a cluster node, whose exit status tells the platform what to do next."""

import contextlib
import math
import threading
import time

from tfx_convoy.agent.chief import lead
from tfx_convoy.agent.follower import Follower
from tfx_convoy.agent.network.peers import Peers
from tfx_convoy.agent.node import Node, opened_node
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.errors import (
    OutageError,
    RelaunchError,
    StoppedError,
    StorageError,
    SupersededError,
)
from tfx_convoy.run import launch as files
from tfx_convoy.run import rundir
from tfx_convoy.run.launch import Launch, launch_numbers
from tfx_convoy.run.node_identity import NodeIdentity
from tfx_convoy.storage import outlasting
from tfx_convoy.storage.permissions import PRIVATE
from tfx_convoy.system import linux
from tfx_convoy.system.releases import require_supported_releases


def is_over(launch: Launch) -> bool:
    return files.END in launch.files() or launch.number < max(launch_numbers(launch.job.run_dir))


def take_part(launch: Launch, identity: NodeIdentity) -> None:
    """Return once the launch is over. Only the chief raises the run's failure."""
    require_supported_releases()
    linux.adopt_orphans()
    stop = StopRequest.on_signals(f"node {identity.number} got SIGTERM")
    with opened_node(launch.job, identity.number) as node:
        if identity.number == 0 and not launch.job.distribution.min_workers:
            _lead(launch, node, identity.hosts, stop)
            return
        node.standby_log = f"{rundir.LOGS}/launch-{launch.number}-node-{node.number}-standby.log"
        with contextlib.closing(Follower(launch, node, stop)) as follower:
            _follow(launch, node, follower, identity.hosts, stop)


def _follow(
    launch: Launch, node: Node, follower: Follower, hosts: list[str], stop: StopRequest
) -> None:
    """With `min_workers`, whoever misses the chief for the grace time tries to be the next."""
    job = launch.job
    grace = job.node_grace_seconds if job.distribution.min_workers else math.inf
    patience = grace if node.number else 0
    while True:
        try:
            if follower.run(patience):
                return
        except StoppedError as error:
            raise RelaunchError(f"{error}; the run goes on when it is replaced") from None
        with contextlib.suppress(SupersededError):
            _lead(launch, node, [*hosts, *follower.own_addresses], stop, takes_over=patience > 0)
            return
        patience = max(grace, 1)


def _lead(
    launch: Launch, node: Node, hosts: list[str], stop: StopRequest, *, takes_over: bool = False
) -> None:
    job, peers = launch.job, Peers(launch.job, node.number)
    was_asked, has_ended = threading.Event(), threading.Event()

    def watch_for_stop_file() -> None:
        while not has_ended.is_set():
            with contextlib.suppress(StorageError):
                if files.STOP in launch.files():
                    was_asked.set()
                    stop.make("asked to stop")
                    return
            time.sleep(0.2 if launch.folder.is_on_disk else 2)

    def invite() -> None:
        if job.agents > 1:
            point = peers.open(hosts, takes_over=takes_over).to_bytes()
            outlasting(lambda: launch.folder.with_mode(PRIVATE).write(files.MEETING_POINT, point))

    threading.Thread(target=watch_for_stop_file, daemon=True).start()
    status = lead(job, stop, lambda _: None, node, peers, launch.name, invite)
    has_ended.set()
    failure = status.failure
    if failure and failure.error == OutageError.__name__:
        raise failure.as_error()
    # The last word is then for this node's replacement, which may be running already.
    is_replaced = failure and failure.error == SupersededError.__name__
    if failure and is_replaced and job.distribution.min_workers:
        peers.close()
        raise failure.as_error()
    must_go = (status.state == "stopped" or status.needs_new_ranks) and not was_asked.is_set()
    if failure and (is_replaced or must_go):
        raise RelaunchError(f"{failure.message}; the run goes on when this node is started again")
    outlasting(lambda: launch.folder.write(files.END, status.to_bytes()))
    peers.dismiss()
    if failure and status.state == "failed":
        raise failure.as_error()
