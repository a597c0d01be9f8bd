"""A worker process from its fork to its exit, whatever work it does."""

import atexit
import contextlib
import socket
import tempfile
import traceback
from collections.abc import Callable

from tfx_convoy import replica_context
from tfx_convoy.run import events
from tfx_convoy.system import linux
from tfx_convoy.training.process import failures
from tfx_convoy.training.process.agent_client import AgentClient

Work = Callable[[events.Assignment, AgentClient], None]


def run_worker(connection: socket.socket, agent_pid: int, work: Work) -> int:
    channel = events.Channel(connection, events.event_parser())
    while not (received := channel.receive()):
        if not channel.is_open:
            return 1
    assignment, *commands = received
    assert isinstance(assignment, events.Assignment)
    linux.die_with_parent(agent_pid)
    tempfile.tempdir = assignment.scratch_folder  # which the agent clears, also after a kill
    replica_context.rank = assignment.rank
    agent = AgentClient(channel, assignment.job.module.paths, commands)
    atexit._clear()  # the standby's
    try:
        work(assignment, agent)
        atexit._run_exitfuncs()  # by which a tracker's callback sends its last values
    except (Exception, SystemExit) as error:
        agent.send(failures.describe(error, assignment, agent.placement))
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return 1
    agent.finish()
    return 0
