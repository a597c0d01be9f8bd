"""The outer loop, which every worker runs. Start reading here.

The way of one step:

1. `Packing` copies the files' records, once, to where any of them can be read by its number.
2. `DataOrder` says which numbers make up the step's batch. It follows from the seed and the step.
3. A `Feed` reads and parses the rows of one replica.
4. The `StepProgram` takes their gradients, sums those through a `Reducer`, and applies the sums.
   It runs many steps in one call. Callbacks run between calls, by way of `Epochs`.
5. Between calls, the `Keeper` compares the workers' states, and leaves a copy with the agent. Now
   and then the `Checkpointer` makes another, and writes it in the background.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.data.order import DataOrder
from tfx_convoy.errors import InputError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, Metrics, RunDirectory
from tfx_convoy.run.schedule import Schedule, overshoot
from tfx_convoy.training.backend import Backend
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer, diverged
from tfx_convoy.training.checkpoint.keeper import Keeper
from tfx_convoy.training.checkpoint.memory import Memory
from tfx_convoy.training.checkpoint.restore import restore_newest_good, with_memory
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.monitor import Monitor, check_ranges
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.epochs import Epochs
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.same_model import check_same_model
from tfx_convoy.training.model.warm_start import warm_start
from tfx_convoy.training.packing import Packing
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.process.reads import watching_reads
from tfx_convoy.training.step.evaluation import plain
from tfx_convoy.training.step.program import BatchHook, StepsResult

# How steps are grouped into calls depends on timing, and has no effect on the result.
_CALL_SECONDS = 0.2
_LONGEST_CALL_SECONDS = 5.0  # for a large state's sake; a wish to stop may wait so long


def train(assignment: Assignment, agent: AgentClient, backend: Backend) -> None:
    agent.placed(backend.placement)
    agent.count_exchanges = backend.count_exchanges
    agent.catch_stop_signals()
    Controller(assignment, agent, backend).run()


class Controller:
    """All workers make the same calls in the same order, since many of them are exchanges."""

    def __init__(self, assignment: Assignment, agent: AgentClient, backend: Backend) -> None:
        self._assignment = assignment
        self._job = assignment.job
        self._agent = agent
        self._backend = backend
        self._workers = backend.workers
        self._run = RunDirectory(self._job.run_dir, assignment.term)
        self._checkpointer: Checkpointer | None = None  # the chief's, or on a mesh everyone's
        self._keeper: Keeper | None = None  # on a mesh, no two workers hold the same state
        self._monitor: Monitor | None = None  # the chief's
        self._iterators: list[Any] = []
        self._call_length = 0
        self._files_read: set[str] = set()

    def run(self) -> None:
        self._build()
        self._prepare_data()
        step = self._resume()
        try:
            step, has_ended = self._train_from(step)
        except tf.errors.OpError as error:
            raise next((feed.error for feed in self._program.feeds if feed.error), error) from None
        if self._monitor:
            self._monitor.profiler.stop(step)
        if not has_ended:
            self._agent.send(events.Preempted(was_told=True))
            return
        metrics = self._epochs.finish(step)
        self._program.seed_for(step)
        self._backend.export(self._user_model, self._run, self._checkpointer, step, metrics)

    def _train_from(self, step: int) -> tuple[int, bool]:
        """Return the step reached, which is saved, and whether training has ended there."""
        epochs, last_step = self._epochs, self._schedule.last_step
        self._program.push_state()
        while True:
            if step == last_step or epochs.is_end(step):
                if step == last_step:
                    # A peer that failed in evaluation would otherwise end the chief's last save.
                    self._wait_for_peers()
                if epochs.end(step):
                    return step, True
                self._program.push_state()
                if self._monitor:
                    self._monitor.restart_clock()
            if epochs.has_batch_hooks:
                epochs.before_step(step)
                self._program.push_state()
            result = self._run_steps(step)
            if self._monitor:
                rate = self._state.learning_rate
                self._monitor.trained(result.step, result.step - step, result.mean_loss, rate)
            if epochs.has_batch_hooks:
                epochs.after_step(result.step)
                self._program.push_state()
            step = result.step
            self._keep(step, is_leaving=result.stop or step == last_step)
            if result.stop and step < last_step:
                return step, False

    def _read_from(self, step: int) -> list[Any]:
        data, recipe = self._data["train"], self._job.training
        order = DataOrder.for_data(
            data.records, data.record_bytes, recipe.global_batch_size, recipe.seed
        )
        return [feed.start(data, order, step) for feed in self._program.feeds]

    def _run_steps(self, step: int) -> StepsResult:
        """One call of the program, up to the next step at which something is due."""
        agent, last_step = self._agent, self._schedule.last_step
        agent.enter("training" if self._call_length else "compiling")
        length = max(1, self._call_length)
        next_save = self._job.checkpoints.next_fixed(step) or last_step
        pause_at = min(step + length, last_step, next_save, self._epochs.next_pause(step))
        if self._keeper:
            pause_at = min(pause_at, self._keeper.next_audited(step) or pause_at)
        if self._monitor:
            pause_at = min(pause_at, self._monitor.profiler.before(step))
        self._iterators = self._iterators or self._read_from(step)
        started, stop = time.monotonic(), agent.stop_requested.is_set()
        result = self._program.run(self._iterators, step, pause_at, stop=stop)
        seconds = time.monotonic() - started
        if self._monitor:
            self._monitor.profiler.after(result.step)
        if not result.finite:
            raise self._divergence(result)
        if self._call_length:  # the first call is mostly compiling
            waits = {"input": result.input_seconds, "exchange": result.exchange_seconds}
            compute = max(0, seconds - sum(waits.values()))
            agent.send(events.Timed(spent=events.StepSeconds(compute=compute, **waits)))
        wanted = min(self._keeper.interval if self._keeper else 0, _LONGEST_CALL_SECONDS)
        fitting = int(max(_CALL_SECONDS, wanted) * (result.step - step) / seconds)
        chosen = self._user_model.model.steps_per_execution
        self._call_length = chosen if chosen > 1 else max(1, min(fitting, 4 * length))
        agent.enter("training")
        return result

    def _keep(self, step: int, *, is_leaving: bool) -> None:
        """Only a state on which all have agreed is saved."""
        # With a save before each evaluation, a stop request need not wait for its end.
        must_save, keeper = is_leaving or self._epochs.is_end(step), self._keeper
        if keeper:
            is_fixed = (
                self._epochs.has_batch_hooks or self._user_model.model.steps_per_execution > 1
            )
            calls_adapt = not is_fixed and keeper.interval <= _LONGEST_CALL_SECONDS
            if not (must_save or calls_adapt or keeper.is_due(step)):
                return
            keeper.keep(step, self._epochs.remembered, shows=must_save)
        if checkpointer := self._checkpointer:
            is_due = checkpointer.is_due(step)
            if self._state.is_spread:  # all save together, and their clocks differ
                is_due = bool(self._workers.broadcast(np.array(is_due)))
            if is_due or must_save:
                self._save(checkpointer, step, waits=is_leaving)

    def _save(self, checkpointer: Checkpointer, step: int, *, waits: bool) -> None:
        self._agent.enter("saving")
        checkpointer.save(step, self._epochs.remembered())
        logs = self._state.logs()  # on a mesh, all must ask
        if self._monitor:
            self._monitor.measured(step, {name: plain(value) for name, value in logs.items()})
        if waits:
            checkpointer.wait()
        else:
            self._agent.enter("training")

    def _evaluate(self, step: int, hook: BatchHook | None) -> Metrics:
        metrics = self._program.evaluate(self._data["eval"], step, hook)
        if self._monitor:
            self._monitor.evaluated(step, metrics)
        return metrics

    def _divergence(self, result: StepsResult) -> Exception:
        if self._checkpointer:
            self._agent.enter("saving")
            self._checkpointer.wait()
        self._wait_for_peers()  # a report from any rank ends the chief's last good save
        self._program.explain_divergence(self._read_from(result.step - 1))
        self._wait_for_peers()
        finite_loss = math.isfinite(result.mean_loss)
        return diverged(result.step, "a gradient is" if finite_loss else "the loss is")

    @contextlib.contextmanager
    def _calling_back(self) -> Iterator[None]:
        if self._checkpointer:
            self._checkpointer.release_callbacks()
        offline = self._assignment.private_network
        with blaming_module(self._job.module, "a callback failed", offline=offline):
            yield

    def _rebuild(self) -> None:
        """A callback has changed what the step is."""
        self._agent.enter("building")
        with blaming_module(self._job.module, CANNOT_TRAIN):
            self._backend.survey_again(self._user_model)
        self._state.list_variables(self._user_model.survey)
        self._build_program()

    def _wait_for_peers(self) -> None:
        self._agent.enter("waiting")
        self._workers.barrier()

    # The rest comes before the first step.

    def _build(self) -> None:
        self._agent.enter("building")
        offline = self._assignment.private_network
        with (
            blaming_module(self._job.module, CANNOT_TRAIN, offline=offline),
            watching_reads(self._assignment, self._files_read.add),
        ):
            self._user_model = self._backend.build_model()
            self._state = self._backend.build_state(self._user_model)
        self._build_program()

    def _build_program(self) -> None:
        given, steps = self._assignment, self._job.diagnostics.audit_steps
        audit = AuditLog(given.local_folder, given.term, given.attempt, steps) if steps else None
        self._program = self._backend.build_program(self._user_model, self._state, self._run, audit)
        self._iterators, self._call_length = [], 0

    def _prepare_data(self) -> None:
        built = self._user_model
        self._data = Packing(self._assignment, built.features, self._workers, self._agent).splits()
        if self._workers.rank == 0:
            built.preview.store(self._run)
        self._schedule = Schedule.of(self._job, self._data["train"].records)

    def _resume(self) -> int:
        """Return the step that the state is at."""
        given, job, state, workers = self._assignment, self._job, self._state, self._workers
        self._epochs = Epochs(
            self._schedule,
            self._user_model.callbacks,
            state,
            workers,
            self._agent,
            evaluate=self._evaluate if job.eval_files else None,
            evaluates_each_epoch=bool(job.epochs or job.training.eval_every_steps),
            calling_back=self._calling_back,
            rebuild=self._rebuild,
        )
        restored, memory = None, Memory(given.memory)
        if not state.is_spread:
            self._keeper = Keeper(given, state, memory, workers, self._agent)
        candidates = with_memory(given.checkpoints, memory, workers)
        if workers.rank == 0:
            built, files = self._user_model, self._files_read
            check_same_model(self._run, built, files, is_resuming=bool(candidates))
        if candidates:
            restored = self._restore(candidates, memory)
        else:
            self._start_afresh()
        step, last_step = restored.step if restored else 0, self._schedule.last_step
        if step > last_step:
            raise InputError(overshoot(self._run, step, last_step))
        if workers.rank == 0 or state.is_spread:
            self._checkpointer = Checkpointer(
                state,
                self._run,
                self._job.checkpoints,
                self._agent.send,
                attempt=given.attempt,
                restored=restored,
                rank=workers.rank,
                writers=workers.size if state.is_spread else 1,
                seconds_between_faults=given.seconds_between_faults,
            )
        if self._checkpointer and workers.rank == 0:
            self._start_monitor(step)
            kept = self._checkpointer.kept
            self._agent.send(events.Restored(step=step, last_step=last_step, kept=kept))
            is_end = step == last_step or self._epochs.is_end(step)
            was_due = is_end or job.checkpoints.is_fixed_at(step)
            if restored and was_due and step not in [each.step for each in kept]:
                self._save(self._checkpointer, step, waits=True)  # the fault has cut it short
        return step

    def _restore(self, candidates: list[CheckpointId], memory: Memory) -> CheckpointId:
        epochs = self._epochs
        epochs.begin_training(resuming=True)
        self._agent.enter("restoring")
        restored, callbacks = restore_newest_good(
            self._state,
            self._workers,
            self._run,
            candidates,
            self._agent.notice,
            epochs.repeat_changes,
            memory=memory,
            through_chief=self._job.reads_through_chief,
        )
        epochs.recall(callbacks)
        return restored

    def _start_afresh(self) -> None:
        built, is_chief = self._user_model, self._workers.rank == 0
        if self._job.base_model and (is_chief or self._state.is_spread):
            vocabularies = built.transform_output, built.vocabulary_rows
            report = warm_start(built.model, self._job, *vocabularies, self._backend.whole)
            self._agent.notice(report)
        # Nothing should fail after hours that can fail now.
        if self._job.eval_files:
            self._program.try_evaluation(self._data["eval"])
        self._agent.enter("restoring")
        if is_chief:
            self._backend.try_export(built)
        # The seed makes most initial weights equal already, but not those drawn without it.
        self._state.take_from_chief(self._workers)
        self._epochs.begin_training(resuming=False)

    def _start_monitor(self, step: int) -> None:
        agent, diagnostics = self._agent, self._job.diagnostics
        is_first_attempt, last_step = self._assignment.attempt == 1, self._schedule.last_step
        check_ranges(diagnostics, step if is_first_attempt else 0, last_step, agent.notice)
        folder = f"{self._assignment.local_folder}/{rundir.TENSORBOARD}"
        profiler = Profiler(folder, diagnostics.profile_steps, agent.notice, self._backend.tracer)
        self._monitor = Monitor(Summaries(folder), profiler, agent.send, last_step)
