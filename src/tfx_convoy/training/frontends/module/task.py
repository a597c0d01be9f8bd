"""A model module's run, from building the model to exporting it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.data.order import DataOrder
from tfx_convoy.errors import InputError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, Metrics, RunDirectory
from tfx_convoy.run.schedule import EpochSchedule, overshoot
from tfx_convoy.training.checkpoint.checkpointer import diverged
from tfx_convoy.training.checkpoint.memory import Memory
from tfx_convoy.training.checkpoint.restore import restore_newest_good, with_memory
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.diagnostics.monitor import Monitor, check_ranges
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.export.saved_model import export, try_export
from tfx_convoy.training.frontends.module.backend import Backend
from tfx_convoy.training.frontends.module.builder import survey
from tfx_convoy.training.frontends.module.evaluation import BatchHook
from tfx_convoy.training.inputs.packing import SplitPacker
from tfx_convoy.training.loop.controller import LONGEST_CALL_SECONDS, Controller
from tfx_convoy.training.loop.hooks import Hooks
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.loop.task import Task
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS, TRAIN_BATCH_HOOKS
from tfx_convoy.training.model.module import CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.same_model import check_same_model
from tfx_convoy.training.model.warm_start import warm_start
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.process.reads import watching_reads
from tfx_convoy.training.step.runner import StepsResult
from tfx_convoy.training.step.state import as_metrics


class ModuleTask(Task):
    """An epoch is the stretch between two evaluations. The data order follows from the step."""

    epoch = batch = 0

    def __init__(
        self, assignment: Assignment, agent: AgentClient, backend: Backend, workers: Reducer
    ) -> None:
        self._assignment, self._job = assignment, assignment.job
        self._agent, self._backend, self._workers = agent, backend, workers
        self._run = RunDirectory(self._job.run_dir, assignment.term)
        self.saver: Saver | None = None
        self.monitor: Monitor | None = None
        self._iterators: list[Any] = []
        self._files_read: set[str] = set()
        self._epoch_began_at: int | None = None

    def train(self) -> None:
        self._build()
        built, state = self._user_model, self._state
        self._data = SplitPacker(
            self._assignment, built.features, self._workers, self._agent
        ).splits()
        if self._workers.rank == 0:
            built.preview.store(self._run)
        self._schedule = EpochSchedule.of(self._job, self._data["train"].records)
        restored = self._resume()
        step, controller = restored.step if restored else 0, Controller(self, self._agent)
        self._state.refresh_copies()
        try:
            step, has_ended = controller.train_from(step, is_resuming=bool(restored))
        except tf.errors.OpError as error:
            raise next((feed.error for feed in self._runner.feeds if feed.error), error) from None
        if self.monitor:
            self.monitor.profiler.stop(step)
        if not has_ended:
            self._agent.send(events.Preempted(was_told=True))
            return
        if not self.is_last(step):
            self._agent.notice(f"A callback ended training at step {step}.")
        state.devices.gather()
        if state.model.optimizer and state.model.optimizer.built:
            state.model.optimizer.finalize_variable_values(state.model.trainable_weights)
        self.hooks.call("on_train_end", controller.logs)
        metrics = self._evaluate(step, None) if self._job.eval_files else {}
        if self._workers.rank == 0:
            self._agent.enter("exporting")
            self._runner.seeds.set_for(step)
            export(built, self._run, self._job, step, metrics, self._agent.notice)

    def begin_epoch(self, step: int) -> bool:
        if self.is_last(step):
            return False
        self.epoch, self.batch, self._epoch_began_at = self._schedule.epochs_done(step), 0, step
        self._state.begin_epoch()
        self._state.refresh_copies()
        return True

    def has_ended_epoch(self, step: int) -> bool:
        is_end = self._has_epochs and self._schedule.ends_epoch(step)
        return self.is_last(step) or (is_end and step != self._epoch_began_at)

    def is_last(self, step: int) -> bool:
        return step == self._schedule.last_step

    def must_save(self, step: int) -> bool:
        """With a save before each evaluation, a stop request need not wait for its end."""
        return self.has_ended_epoch(step) or bool(self._state.model.stop_training)

    def run(self, step: int, pause_at: int, *, stop: bool) -> StepsResult:
        schedule, model, is_first = self._schedule, self._state.model, not self._iterators
        self._agent.enter("compiling" if is_first else "training")
        is_fixed = self.hooks.uses(*TRAIN_BATCH_HOOKS) or model.steps_per_execution > 1
        end = schedule.next_epoch_end(step) if self._has_epochs else schedule.last_step
        self._iterators = self._iterators or self._read_from(step)
        result = self._runner.run(
            self._iterators, step, min(pause_at, end, schedule.last_step), stop=stop
        )
        if not result.finite:
            raise self._divergence(result)
        self._step, self.batch = result.step, self.batch + result.step - step
        # A call whose length the loop has chosen is long enough to make up for a keep.
        keeper = self.saver and self.saver.keeper
        must_keep = not is_fixed and bool(keeper and keeper.interval <= LONGEST_CALL_SECONDS)
        return result._replace(has_compiled=is_first, must_keep=must_keep)

    def logs(self) -> dict[str, Any]:
        return self._state.logs() if self.hooks.is_caller and self._user_model.callbacks else {}

    def end_epoch(self, step: int) -> dict[str, Any]:
        if self.is_last(step):
            self._wait_for_peers()  # A peer that failed in evaluation would end the last save.
        logs, hooks = self.logs(), self.hooks
        if self._job.eval_files and (self._user_model.callbacks or not self.is_last(step)):
            hooks.call("on_test_begin", {})
            metrics = self._evaluate(
                step, self._on_test_batch if hooks.uses(*TEST_BATCH_HOOKS) else None
            )
            found = {name: math.nan if value is None else value for name, value in metrics.items()}
            hooks.call("on_test_end", dict(found))
            logs |= {f"val_{name}": value for name, value in found.items()}
        return logs

    def remembered(self) -> plain_data.Encoded:
        stop = {"stop_at": self._step if self._state.model.stop_training else None}
        return plain_data.encode(self._user_model.callbacks.remembered() | stop)

    def note_save(self, step: int) -> None:
        if self.monitor:
            self.monitor.measured(step, as_metrics(self._state.logs()))

    def learning_rate(self, step: int) -> float | None:
        return self._state.learning_rate(step)

    def _read_from(self, step: int) -> list[Any]:
        data, recipe = self._data["train"], self._job.training
        order = DataOrder.for_data(
            data.records, data.record_bytes, recipe.global_batch_size, recipe.seed
        )
        return [feed.start(data, order, step) for feed in self._runner.feeds]

    def _evaluate(self, step: int, hook: BatchHook | None) -> Metrics:
        metrics = self._runner.evaluation.run(self._data["eval"], step, hook)
        if self.monitor:
            self.monitor.evaluated(step, metrics)
        return metrics

    def _on_test_batch(self, number: int, logs: Callable[[], dict[str, Any]] | None) -> None:
        if logs is None:
            self.hooks.call("on_test_batch_begin", number, {})
        else:
            self.hooks.call("on_test_batch_end", number, logs() if self.hooks.is_caller else {})

    def _divergence(self, result: StepsResult) -> Exception:
        if self.saver:
            self.saver.wait()
        self._wait_for_peers()  # A report from any rank ends the chief's last good save.
        finite_loss = math.isfinite(result.mean_loss)
        return diverged(result.step, "a gradient is" if finite_loss else "the loss is")

    @contextlib.contextmanager
    def _calling_back(self) -> Iterator[None]:
        if self.saver and self.saver.checkpointer:
            self.saver.checkpointer.release_callbacks()
        offline = self._assignment.private_network
        with blaming_module(self._job.module, "a callback failed", offline=offline):
            yield

    def _rebuild(self) -> None:
        """A callback has changed what the step is."""
        self._agent.enter("building")
        with blaming_module(self._job.module, CANNOT_TRAIN):
            built = self._user_model
            built.survey = survey(self._job, built.model, built.features)
        self._state.list_variables(self._user_model.survey)
        self._build_runner()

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
            self._state = state = self._backend.build_state(self._user_model)
        self._build_runner()
        job, callbacks = self._job, self._user_model.callbacks
        evaluates = job.eval_files and (job.epochs or job.training.eval_every_steps)
        self._has_epochs, state.model.stop_training = bool(evaluates or callbacks), False
        self.hooks = Hooks(
            callbacks,
            state,
            self._workers,
            self._agent,
            is_caller=self._workers.rank == 0,
            rebuild=self._rebuild,
            calling_back=self._calling_back,
        )
        if names := callbacks.having(*TRAIN_BATCH_HOOKS):
            self._agent.notice(
                f"{', '.join(names)} has a hook for each batch, so each step is a call of its own. "
                "That adds several milliseconds to a step; an epoch hook would add none."
            )

    def _build_runner(self) -> None:
        given, steps = self._assignment, self._job.diagnostics.audit_steps
        audit = AuditLog(given.local_folder, given.term, given.attempt, steps) if steps else None
        self._runner = self._backend.build_runner(self._user_model, self._state, audit)
        self._iterators = []

    def _resume(self) -> CheckpointId | None:
        given, schedule, workers = self._assignment, self._schedule, self._workers
        memory = Memory(given.memory)
        candidates = with_memory(given.checkpoints, memory, workers)
        if workers.rank == 0:
            built, files = self._user_model, self._files_read
            check_same_model(self._run, built, files, is_resuming=bool(candidates))
        if not candidates:
            self._start_afresh()
        # On a resume this hook comes first, since what it sets must not win over the saved state.
        epochs = schedule.epochs_done(schedule.last_step - 1) + 1
        parameters = {"epochs": epochs, "steps": schedule.next_epoch_end(0), "verbose": 0}
        self.hooks.prepare(parameters, resuming=bool(candidates))
        self.hooks.call("on_train_begin", {}, before_first_step=True)
        restored = self._restore(candidates, memory) if candidates else None
        self._step = step = restored.step if restored else 0
        if step > schedule.last_step:
            raise InputError(overshoot(self._run, step, schedule.last_step))
        self.saver = saver = Saver(given, self._state, memory, workers, self._agent, restored)
        if saver.checkpointer and workers.rank == 0:
            self._start_monitor(step)
            kept = saver.checkpointer.kept
            self._agent.send(events.Restored(step=step, last_step=schedule.last_step, kept=kept))
        was_due = self.must_save(step) or self._job.checkpoints.is_fixed_at(step)
        if restored and was_due:
            kept = saver.checkpointer.kept if saver.checkpointer else []
            if workers.broadcast(np.array(step not in [each.step for each in kept])):
                saver.save(step, self.remembered())  # The fault has cut that save short.
                self.note_save(step)
                saver.wait()
        return restored

    def _restore(self, candidates: list[CheckpointId], memory: Memory) -> CheckpointId:
        self._agent.enter("restoring")
        restored, notes = restore_newest_good(
            self._state,
            self._workers,
            self._run,
            candidates,
            self._agent.notice,
            lambda saved: self.hooks.repeat_changes(plain_data.decode(saved)["changes"]),
            memory=memory,
            through_chief=self._job.reads_through_chief,
        )
        kept, last = plain_data.decode(notes), restored.step - 1
        self._state.model.stop_training = kept["stop_at"] is not None
        if self.hooks.is_caller:
            self._user_model.callbacks.recall(kept)
        self.epoch = self._schedule.epochs_done(last)
        self.batch = restored.step - self._schedule.epoch_start(last)
        return restored

    def _start_afresh(self) -> None:
        built, is_chief = self._user_model, self._workers.rank == 0
        if self._job.base_model and is_chief:
            vocabularies = built.transform_output, built.vocabulary_rows
            report = warm_start(built.model, self._job, *vocabularies)
            self._agent.notice(report)
        # Nothing should fail after hours that can fail now.
        if self._job.eval_files:
            self._runner.evaluation.trace(self._data["eval"])
        self._agent.enter("restoring")
        if is_chief:
            try_export(built, self._job, self._agent.notice)
        # The seed makes most initial weights equal already, but not those drawn without it.
        self._state.take_from_chief(self._workers)

    def _start_monitor(self, step: int) -> None:
        agent, diagnostics = self._agent, self._job.diagnostics
        is_first_attempt, last_step = self._assignment.attempt == 1, self._schedule.last_step
        check_ranges(diagnostics, step if is_first_attempt else 0, last_step, agent.notice)
        folder = f"{self._assignment.local_folder}/{rundir.TENSORBOARD}"
        profiler = Profiler(
            folder, diagnostics.profile_steps, agent.notice, self._state.devices.tracer
        )
        self.monitor = Monitor(Summaries(folder), profiler, agent.send, last_step)
