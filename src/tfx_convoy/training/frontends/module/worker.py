"""A module's worker takes its devices, joins its peers, and starts the controller."""

from tfx_convoy.run.events import Assignment
from tfx_convoy.training.collectives import mpi
from tfx_convoy.training.collectives.reducer import Counting
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.frontends.module.task import ModuleTask
from tfx_convoy.training.process import hardware
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.joining import join


def work(assignment: Assignment, agent: AgentClient) -> None:
    agent.enter("joining")
    world = mpi.join(assignment) if assignment.job.distribution.strategy == "mpi" else None
    train(assignment, agent, world)
    if world and assignment.has_external_ranks:
        world.leave()
        agent.finish()
        world.exit()


def train(assignment: Assignment, agent: AgentClient, world: mpi.World | None) -> None:
    devices, reducer = join(assignment, agent, world)
    workers = Counting(reducer)
    agent.placed(devices.placement)
    agent.count_exchanges = lambda: devices.count_exchanges() + workers.exchanges
    agent.catch_stop_signals()
    scratch = None if assignment.has_external_ranks else assignment.scratch_folder
    backend = Backend(assignment.job, devices, agent, scratch)
    with hardware.compiling_as_asked(assignment.job, devices.placement):
        ModuleTask(assignment, agent, backend, workers).train()
