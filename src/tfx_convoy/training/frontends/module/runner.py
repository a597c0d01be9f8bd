"""Runs many of a module's steps in one call of a graph."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import RecordFeed
from tfx_convoy.training import digests, graphs
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.frontends.module.builder import tracer_for
from tfx_convoy.training.frontends.module.evaluation import Evaluation
from tfx_convoy.training.inputs.own_rows import for_own_rows
from tfx_convoy.training.model.callbacks import TRAIN_BATCH_HOOKS
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import FLAG, INDEX, Lane
from tfx_convoy.training.step.kept_loop import KeptLoop, Loops
from tfx_convoy.training.step.runner import Reporter, StepsResult
from tfx_convoy.training.step.seeds import Seeds
from tfx_convoy.training.step.sliced_update import NOT_SLICED, SlicedUpdate, obstacle
from tfx_convoy.training.step.state import RunState


class StepRunner(abc.ABC):
    """One worker's traced step. All workers must make the same calls, the building included."""

    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        state: RunState,
        reporter: Reporter,
        audit: AuditLog | None,
    ) -> None:
        self.state, self.feeds = state, list[RecordFeed]()
        self.seeds = Seeds(user_model.generators, job.training.seed)
        self.evaluation = Evaluation(job, user_model, state.devices, reporter, self.seeds)
        self._job, self._user_model, self._devices = job, user_model, state.devices
        self._reporter, self._audit = reporter, audit

    @abc.abstractmethod
    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        """Train from `step` to the earliest `pause_at` of any worker, or one step if any stops.

        There is an iterator for each feed.
        """

    def _make_feeds(self, slots: list[range], lanes: list[Lane], *, needs_all: bool) -> None:
        """Each lane has one. It reads only the lane's rows if nothing needs the others."""
        features, size = self._user_model.features, self._job.training.global_batch_size
        own, reason = (None, None) if needs_all else for_own_rows(features, slots, self._devices)
        if reason:
            self._reporter.notice(f"Each worker reads the whole batch, since {reason}.")
        self._reads_whole = own is None
        for lane in lanes:
            rows = range(slots[lane.start].start, slots[lane.stop - 1].stop)
            self.feeds.append(
                RecordFeed(own(lane), rows) if own else RecordFeed(features, range(size))
            )

    def _note_records(self, step: int, replicas: range, ids: Any) -> None:
        assert self._audit
        slots = self._devices.placement.slots(self._job.training.global_batch_size)
        first = 0 if self._reads_whole else slots[replicas.start].start
        for number in replicas:
            own = ids[slots[number].start - first : slots[number].stop - first]
            self._audit.note(step, number, own)


class DeviceRunner(StepRunner):
    def __init__(
        self,
        job: JobSpec,
        user_model: UserModel,
        state: RunState,
        reporter: Reporter,
        audit: AuditLog | None,
        scratch_folder: str | None,
    ) -> None:
        super().__init__(job, user_model, state, reporter, audit)
        devices = state.devices
        self._traced = self._traced_step()
        given, compiles = (
            (self._traced.rows, devices, job.distribution),
            user_model.model.jit_compile,
        )
        self.step = step = Step(self._traced, *given, votes=2, jit_compile=bool(compiles))
        for text in step.notices():
            reporter.notice(text)
        self._make_feeds(step.slots, step.lanes, needs_all=step.needs_whole_batch)

        tensors = [each.value.handle for each in state.variables] + self.sliced.handles
        tensors += [each.handle for each in self.seeds.states]
        # Where XLA may refuse the user's code, its message must show the user's lines.
        folder = None if compiles or audit else scratch_folder
        kept = KeptLoop(folder, step, folder and digests.of_trace(self._traced.function), tensors)
        self._loop = devices.running_each(kept.or_traced(self._trace_loops))

    def _traced_step(self) -> Any:
        built, is_wanted = self._user_model, self._job.distribution.update == "sliced"
        has_hooks = bool(built.callbacks.having(*TRAIN_BATCH_HOOKS))
        reason = is_wanted and obstacle(built.model, self._devices, has_batch_hooks=has_hooks)
        self.sliced = SlicedUpdate(built.model, self._devices, is_wanted=is_wanted and not reason)
        traced = built.survey.step
        if is_wanted and not reason:
            tracer = tracer_for(self._job, built.model)
            tracer.patches, tracer.sliced = [self.sliced.updating], self.sliced.weights
            traced = tracer.trace(traced.spec, traced.rows)
            reason = not self.sliced.weights and "no dense weight is large and free of constraints"
        if reason:
            self._reporter.notice(NOT_SLICED.format(reason))
        return traced

    def _trace_loops(self) -> Loops:
        step = self.step
        specs = {
            lane: feed.iterator_spec for lane, feed in zip(step.lanes, self.feeds, strict=True)
        }
        loops = step.for_each_lane(self._steps)
        return self._devices.traces(loops, INDEX, INDEX, FLAG, own=specs)

    def _steps(
        self,
        lane: Lane,
        replica: Any,
        iterator: Any,
        first: Any,
        pause_at: Any,
        stop: Any,
    ) -> Any:
        def one_step(step: Any, sums: Any, *_: Any) -> list[Any]:
            _, asked = graphs.clocked(step)
            with tf.control_dependencies([asked]):
                ids, batch = RecordFeed.split(iterator.get_next())
            batch, arrived = graphs.clocked(keras.utils.pack_x_y_sample_weight(*batch))
            self._note(step + 1, replica, len(lane), ids)
            self.seeds.set_for(step)
            # The wishes are summed with the gradients, so all leave the loop at the same step.
            stepped = self.step.emit(
                lane,
                replica,
                graphs.tensors_in(batch),
                first_row=0 if self._reads_whole else None,
                votes=tf.cast(tf.stack([step + 1 >= pause_at, stop]), tf.float32),
                rate_factor=self.state.rate_factor(step),
            )
            self.state.note_logs(dict(zip(self._traced.log_names, stepped.logs, strict=True)))
            self.state.count_loss(loss := tf.cast(stepped.loss, tf.float64))
            sums += tf.stack([loss, arrived - asked, stepped.exchange_seconds])
            return [step + 1, sums, *tf.unstack(stepped.votes > 0), stepped.is_finite]

        with self.sliced.calling(pause_at - first):
            return tf.while_loop(
                lambda _step, _sums, paused, stopped, finite: finite & ~(paused | stopped),
                one_step,
                [first, tf.zeros(3, tf.float64), first >= pause_at, False, True],
                parallel_iterations=1,
            )

    def _note(self, step: Any, replica: Any, count: int, ids: Any) -> None:
        if not (log := self._audit):
            return

        def note(step: Any, replica: Any, ids: Any) -> None:
            self._note_records(step, range(replica, replica + count), ids)

        def call() -> None:
            tf.numpy_function(note, [step, replica, ids], [])

        tf.cond(log.covers(step), call, lambda: None)

    def run(self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool) -> StepsResult:
        own = dict(zip(self.step.lanes, iterators, strict=True))
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, sums, _, stopped, finite = (x.numpy() for x in self._loop(*arguments, own=own))
        loss_sum, *seconds = sums.tolist()
        mean_loss = loss_sum / int(reached - step)
        return StepsResult(int(reached), mean_loss, bool(finite), bool(stopped), *seconds)
