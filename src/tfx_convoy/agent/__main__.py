"""Runs a local job's agent, which reads a job spec and prints a line of JSON for each status."""

import os
import sys
import time

from tfx_convoy.agent.chief import lead
from tfx_convoy.agent.network.peers import Peers
from tfx_convoy.agent.node import opened_node
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.agent.watchdog import Clock
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.status import Status
from tfx_convoy.system import linux
from tfx_convoy.system.latest_only import LatestOnly


def _print_status(status: Status) -> None:
    print(status.model_dump_json(), flush=True)


def main(clock: Clock = time.monotonic) -> None:
    linux.die_with_parent(int(sys.argv[1]))
    linux.adopt_orphans()
    stop = StopRequest.on_signals("asked to stop")
    job = JobSpec.from_bytes(sys.stdin.buffer.read(), "the job spec")
    supervisor = LatestOnly(_print_status)
    with opened_node(job, 0) as node:
        status = lead(job, stop, supervisor.offer, node, Peers(job, 0), clock=clock)
    supervisor.offer(status)
    supervisor.close()
    os._exit(0)  # A store's client may have threads that never end.


if __name__ == "__main__":
    main()
