"""A worker process from its fork to its exit, whatever work it does."""

import contextlib
import socket
import tempfile
import traceback
from collections.abc import Callable

from tfx_convoy.run import events
from tfx_convoy.system import linux
from tfx_convoy.training.process import failures
from tfx_convoy.training.process.agent_client import Link

Work = Callable[[events.Assignment, Link], None]


def main(connection: socket.socket, agent_pid: int, work: Work) -> int:
    channel = events.Channel(connection, events.event_parser())
    while not (received := channel.receive()):
        if not channel.is_open:
            return 1
    assignment, *commands = received
    assert isinstance(assignment, events.Assignment)
    linux.die_with_parent(agent_pid)
    tempfile.tempdir = assignment.scratch_folder  # which the agent clears, also after a kill
    link = Link(channel, assignment.job.module.paths, commands)
    try:
        work(assignment, link)
    except (Exception, SystemExit) as error:
        link.send(failures.describe(error, assignment, link.placement))
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return 1
    link.finish()
    return 0
