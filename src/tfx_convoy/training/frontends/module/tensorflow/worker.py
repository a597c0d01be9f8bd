"""A worker on TensorFlow: it takes its devices, joins its peers, and starts the controller."""

from tfx_convoy.run.events import Assignment
from tfx_convoy.training.collectives import mpi
from tfx_convoy.training.frontends.module import task
from tfx_convoy.training.frontends.module.tensorflow.backend import TensorFlowBackend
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
    devices, workers = join(assignment, agent, world)
    scratch = None if assignment.has_external_ranks else assignment.scratch_folder
    backend = TensorFlowBackend(assignment.job, devices, workers, agent, scratch)
    with hardware.compiling_as_asked(assignment.job, devices.placement):
        task.train(assignment, agent, backend)
