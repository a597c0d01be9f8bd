"""What a worker keeps from one `fit` of a program to the next."""

import os
import sys
import traceback
from types import ModuleType
from typing import NoReturn

import tensorflow as tf

from tfx_convoy.errors import StorageError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, Metrics, RunDirectory
from tfx_convoy.training.checkpoint.memory import Memory
from tfx_convoy.training.checkpoint.restore import with_memory
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.monitor import Monitor
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.process import failures
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.reduce.reducer import Counting, Reducer
from tfx_convoy.training.step.devices import Devices


class Session:
    def __init__(
        self,
        assignment: Assignment,
        agent: AgentClient,
        module: ModuleType,
        devices: Devices,
        workers: Reducer,
    ) -> None:
        self.assignment, self.job = assignment, assignment.job
        self.agent = agent
        self.module = module
        self.devices = devices
        self.workers = Counting(workers)
        self.is_chief = workers.rank == 0
        self.run = RunDirectory(self.job.run_dir, assignment.term)
        self.fits = self.step = 0
        """Both over the whole program, with those that a resume has passed over."""
        self.memory = Memory(assignment.memory)
        self.candidates = with_memory(assignment.checkpoints, self.memory, self.workers)
        self.kept: list[CheckpointId] = []
        self.metrics: Metrics = {}
        self._is_counting = False

        steps, local = self.job.diagnostics.audit_steps, assignment.local_folder
        self.audit = AuditLog(local, assignment.term, assignment.attempt, steps) if steps else None
        folder = f"{local}/{rundir.TENSORBOARD}"
        tracer = tf.profiler.experimental.start, tf.profiler.experimental.stop
        profiler = Profiler(folder, self.job.diagnostics.profile_steps, agent.notice, tracer)
        # In a folder of their own, since the program's TensorBoard callback may write here too.
        summaries = Summaries(f"{folder}/run")
        self.monitor = Monitor(summaries, profiler, agent.send, None) if self.is_chief else None

        agent.placed(devices.placement)
        agent.count_exchanges = lambda: devices.count_exchanges() + self.workers.exchanges
        agent.catch_stop_signals()

    def begin_counting(self) -> None:
        """Call once the program is back where it was."""
        if self.monitor and not self._is_counting:
            last_step = self.monitor.last_step
            self.agent.send(events.Restored(step=self.step, last_step=last_step, kept=self.kept))
        self._is_counting = True

    def leave(self) -> NoReturn:
        """With no exception, on which the program might save a model that is half trained."""
        self.agent.finish()
        os._exit(0)

    def fail(self, error: Exception) -> NoReturn:
        failure = failures.describe(error, self.assignment, self.devices.placement)
        theirs = [
            each for each in traceback.extract_stack() if each.filename in self.job.module.paths
        ]
        if theirs and failure.error != StorageError.__name__:
            failure.message += f"\nThe call of fit:\n{traceback.format_list(theirs)[-1].rstrip()}"
        self.agent.send(failure)
        traceback.print_exception(error, file=sys.__stderr__)
        os._exit(1)
