"""What a worker keeps from one `fit` of a program to the next."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, NoReturn

from pydantic import TypeAdapter

from tfx_convoy.documents import Document
from tfx_convoy.errors import InputError, StorageError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, FitEnd, Metrics, RunDirectory
from tfx_convoy.training.checkpoint.memory import Memory
from tfx_convoy.training.checkpoint.restore import with_memory
from tfx_convoy.training.collectives.reducer import Counting, Reducer, broadcast_bytes
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.monitor import Monitor
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.frontends.program.files.folders import Folders
from tfx_convoy.training.frontends.program.files.own import OwnFiles
from tfx_convoy.training.frontends.program.files.saves import Saves
from tfx_convoy.training.frontends.program.resume.saved_files import SavedFiles
from tfx_convoy.training.inputs.tf_data.stages import Recorder
from tfx_convoy.training.process import failures
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.devices import Devices

_MACHINE = f"{rundir.FITS}/machine.json"


class _Machine(Document):
    cores: int


class Session:
    def __init__(
        self,
        assignment: Assignment,
        agent: AgentClient,
        module: ModuleType,
        devices: Devices,
        workers: Reducer,
        cores: int,
    ) -> None:
        """`cores` are those that the worker had before it was pinned to its share."""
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
        self.ends, self.candidates = self._stored_states()
        """The states in which fits have ended, and those of the fit that was cut short."""
        self.saves = Saves(assignment.rank, assignment.scratch_folder)
        self.saved_files = SavedFiles(self.run, self.saves, is_chief=self.is_chief)
        self.files = OwnFiles(assignment, lambda: agent.is_reading)
        self.folders = Folders(assignment, self.run)
        cores = self._first_cores(cores)
        self.datasets = Recorder(self.job.program.seed, cores, self.folders.cache_name)
        self.tracing: Callable[[str], AbstractContextManager[Any]] = nullcontext
        """A step is traced inside this, given a name for the trace."""
        self.kept: list[CheckpointId] = []
        self.metrics: Metrics = {}
        self._is_counting = False

        steps, local = self.job.diagnostics.audit_steps, assignment.local_folder
        self.audit = AuditLog(local, assignment.term, assignment.attempt, steps) if steps else None
        folder = f"{local}/{rundir.TENSORBOARD}"
        profiler = Profiler(
            folder, self.job.diagnostics.profile_steps, agent.notice, devices.tracer
        )
        # In a folder of their own, since the program's TensorBoard callback may write here too.
        summaries = Summaries(f"{folder}/run")
        self.monitor = Monitor(summaries, profiler, agent.send, None) if self.is_chief else None

        agent.placed(devices.placement)
        agent.count_exchanges = lambda: devices.count_exchanges() + self.workers.exchanges
        agent.catch_stop_signals()

    def _stored_states(self) -> tuple[list[FitEnd], list[CheckpointId]]:
        listing, found = TypeAdapter(tuple[list[FitEnd], list[CheckpointId]]), b""
        if self.is_chief:
            aside = RunDirectory(self.run.url(rundir.SET_ASIDE))
            found = listing.dump_json(
                (self.run.fit_ends(), [*aside.checkpoints(), *aside.fit_ends()])
            )
        ends, aside_ids = listing.validate_json(broadcast_bytes(self.workers, found))
        # The status may still list a state that has been set aside, or that an end has outdated.
        newest, gone = max((each.age for each in ends), default=()), {x.age for x in aside_ids}
        stored = [each for each in self.assignment.checkpoints if each.age not in gone]
        current = [each for each in stored if each.age > newest]
        candidates = with_memory(current, self.memory, self.workers)
        return ends, [each for each in candidates if each.age > newest]

    def _first_cores(self, cores: int) -> int:
        """They shape the order of an `interleave`, so the chief's first count holds for the run."""
        if self.is_chief and (stored := self.run.read_document(_MACHINE, _Machine)):
            cores = stored.cores
        elif self.is_chief:
            # Format version 2 has not stored them, and its order came from the worker's share.
            cores = len(os.sched_getaffinity(0)) if self.ends or self.candidates else cores
            self.run.write(_MACHINE, _Machine(cores=cores).to_bytes())
        return int(broadcast_bytes(self.workers, str(cores).encode()))

    def start_over(self) -> NoReturn:
        """Have the agent run the program from its top, since a replay cannot be undone."""
        self.agent.enter("waiting")
        self.workers.barrier()
        self._end_attempt(events.Failure(message="the program starts over", is_planned=True))

    def give_way(self) -> NoReturn:
        """Have the agent run the program from its top with its real strategy, which it needs."""
        if self.devices.mesh:
            self.fail(self.off_the_mesh("distributes its own work, as with strategy.run"))
        message = "the program distributes itself"
        self._end_attempt(events.Failure(message=message, is_planned=True, needs_own_strategy=True))

    def off_the_mesh(self, fact: str) -> InputError:
        """Say that training would use the hosts' CPUs, where the job has asked for a mesh."""
        return InputError(
            f"the program {fact}, and only Keras's fit reaches the devices of strategy "
            f"{self.job.distribution.strategy}; train with fit, which takes a train_step of your "
            "own, or choose another strategy"
        )

    def _end_attempt(self, request: events.Failure) -> NoReturn:
        self.agent.enter("waiting")
        if self.is_chief or request.needs_own_strategy:
            self.agent.send(request)
        while True:
            time.sleep(1)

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
