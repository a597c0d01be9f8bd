"""One worker's model and traced step."""

from dataclasses import dataclass

from tfx_convoy.core.events import Assignment
from tfx_convoy.training.checkpointer import Checkpointer
from tfx_convoy.training.data.feed import Feed
from tfx_convoy.training.exchange import Layout
from tfx_convoy.training.gradients import LocalGradients
from tfx_convoy.training.link import Link
from tfx_convoy.training.module import blaming_module
from tfx_convoy.training.objective import Objective
from tfx_convoy.training.seeds import Seeds
from tfx_convoy.training.state import RunState
from tfx_convoy.training.step import TrainStep
from tfx_convoy.training.strategy import Strategy
from tfx_convoy.training.summaries import Summaries
from tfx_convoy.training.task import build_task

_PROBLEM = "the model cannot train on this data"
_OFFLINE_NOTE = (
    "Local workers run in a private network; to let the module download, "
    "pass --no-private-network, or Distribution(private_network=False)."
)


@dataclass(frozen=True)
class Chief:
    """What only rank 0 has."""

    checkpointer: Checkpointer
    summaries: Summaries


class Replica:
    """Building one is a collective operation."""

    def __init__(self, assignment: Assignment, strategy: Strategy, link: Link) -> None:
        self.job = job = assignment.job
        self.strategy = strategy
        self.link = link
        self.slots = job.replica_slots[strategy.rank]
        recipe, rows = job.recipe, len(self.slots)

        link.enter("building")
        note = _OFFLINE_NOTE if assignment.private_network else ""
        with blaming_module(job.module, _PROBLEM, note):
            self.task = build_task(job, strategy.rank, link.notice)
            model = self.task.model
            self.state = RunState(model, recipe, strategy.replicas)
            self.objective = Objective(model, strategy, rows, recipe.global_batch_size)
            self.seeds = Seeds(model, recipe.seed, strategy.rank)
            self.feed = Feed(self.task.features.parse_for_training, rows)
            local = LocalGradients(model, self.objective, self.feed.batch_spec, link.notice)
        link.enter("waiting")
        self.layout = Layout(local, strategy)
        link.enter("building")
        with blaming_module(job.module, _PROBLEM):
            self.step = TrainStep(self.state, local, self.layout, self.seeds, strategy, link.notice)

    def wait_for_peers(self) -> None:
        self.link.enter("waiting")
        self.strategy.barrier()
