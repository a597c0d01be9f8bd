"""One worker's model, and the traced step that each of its devices runs."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import tensorflow as tf

from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Metrics, RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.profiler import Profiler, Tracer
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.export.saved_model import export
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.user_model import UserModel, build_user_model
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.devices import Strategy
from tfx_convoy.training.step.evaluation import Evaluation
from tfx_convoy.training.step.exchange import Layout
from tfx_convoy.training.step.gradients import LocalGradients
from tfx_convoy.training.step.objective import Objective
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.state import RunState
from tfx_convoy.training.step.train_step import StepsResult, TrainStep

_PROBLEM = "the model cannot train on this data"


@dataclass(frozen=True)
class Chief:
    """What only rank 0 has."""

    summaries: Summaries
    profiler: Profiler


class Evaluator(Protocol):
    def run(self) -> Metrics: ...


class BaseReplica(abc.ABC):
    """What the outer loop needs of a worker's model. Building one is a collective operation."""

    user_model: UserModel
    state: RunState
    step: Callable[..., StepsResult]
    feeds: list[Feed]
    slots: list[range]
    """For each feed, its rows of the global batch."""
    profiler: Tracer

    def __init__(self, assignment: Assignment, strategy: Strategy, agent: AgentClient) -> None:
        self.job = assignment.job
        self.strategy = strategy
        self.agent = agent
        self._assignment = assignment

    @abc.abstractmethod
    def evaluation(self, data: PackedSplit) -> Evaluator: ...

    @abc.abstractmethod
    def export(
        self, run: RunDirectory, saver: Checkpointer | None, step: int, metrics: Metrics
    ) -> None:
        """Every worker calls it."""

    @abc.abstractmethod
    def explain_divergence(self, iterators: list[Any]) -> None:
        """After a NaN, raise a better error if there is one. The iterators give its batch."""

    def seed_for(self, step: int) -> None:  # noqa: B027
        """For what runs outside a step."""

    def wait_for_peers(self) -> None:
        self.agent.enter("waiting")
        self.strategy.barrier()

    def _building(self) -> AbstractContextManager[None]:
        self.agent.enter("building")
        return blaming_module(self.job.module, _PROBLEM, offline=self._assignment.private_network)

    def _audit_log(self) -> AuditLog | None:
        given, steps = self._assignment, self.job.diagnostics.audit_steps
        return AuditLog(given.local_folder, given.term, given.attempt, steps) if steps else None


class Replica(BaseReplica):
    """On the TensorFlow backend, where each device holds the whole model."""

    profiler = tf.profiler.experimental.start, tf.profiler.experimental.stop

    def __init__(self, assignment: Assignment, strategy: Strategy, agent: AgentClient) -> None:
        super().__init__(assignment, strategy, agent)
        job = assignment.job
        recipe = job.training
        slots = strategy.placement.slots(recipe.global_batch_size)
        self.slots = [slots[replica] for replica in strategy.own_replicas]

        with self._building():
            self.user_model = build_user_model(
                job, len(self.slots[0]), strategy.replicas, agent.notice
            )
            model = self.user_model.model
            self.state = RunState(model, recipe, strategy.replicas)
            self.objective = Objective(model, strategy, recipe.global_batch_size)
            self.seeds = Seeds(model, recipe.seed, strategy.replicas)
            self.feeds = [Feed(self.user_model.features, len(rows)) for rows in self.slots]
            self._own = own = self._trace_gradients()
        agent.enter("waiting")
        self.layout = Layout(own, strategy, compressed=job.distribution.compression == "float16")
        with self._building():
            self.step = TrainStep(
                self.state,
                own,
                self.layout,
                self.seeds,
                strategy,
                self.feeds,
                agent.notice,
                may_compile=job.distribution.xla,
                audit=self._audit_log(),
            )

    def _trace_gradients(self) -> list[LocalGradients]:
        """Replicas with as many rows share a trace."""
        traces: dict[int, LocalGradients] = {}
        for rows, feed in zip(map(len, self.slots), self.feeds, strict=True):
            if rows not in traces:
                self.strategy.check_batch(feed.batch_spec)
                traces[rows] = LocalGradients(
                    self.user_model.model,
                    self.objective,
                    self.strategy,
                    feed.batch_spec,
                    rows,
                    self.agent.notice,
                )
        return [traces[len(rows)] for rows in self.slots]

    def explain_divergence(self, iterators: list[Any]) -> None:
        """XLA turns a label that is out of range into a NaN. The plain ops name it."""
        for local, iterator in zip(self._own, iterators, strict=True):
            if local.suits_xla:
                local.compute(Feed.split(next(iterator))[1])

    def seed_for(self, step: int) -> None:
        self.seeds.set_for(step, self.strategy.own_replicas[0])

    def evaluation(self, data: PackedSplit) -> Evaluation:
        return Evaluation(
            self.job, self.user_model, self.objective, self.strategy, self.agent, data
        )

    def export(
        self, run: RunDirectory, saver: Checkpointer | None, step: int, metrics: Metrics
    ) -> None:
        if self.strategy.is_chief:
            self.agent.enter("exporting")
            self.seed_for(step)
            export(self.user_model, run, self._assignment, step, metrics, self.agent.notice)
