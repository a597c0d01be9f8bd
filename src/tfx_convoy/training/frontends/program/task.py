"""One call of `fit` as a task of the training loop, on the data that Keras itself would read."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfx_convoy.errors import InputError
from tfx_convoy.run import events
from tfx_convoy.training import keras_internals
from tfx_convoy.training.checkpoint.checkpointer import diverged
from tfx_convoy.training.fit_internals import Bookmark, FitData, Keras2FitData
from tfx_convoy.training.frontends.program import adapted, data, hooks, seeding
from tfx_convoy.training.frontends.program.resume.stored_fit import Position, StoredFit
from tfx_convoy.training.frontends.program.runners.base import Ran
from tfx_convoy.training.frontends.program.runners.cache import Runners
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.stand_ins import strategies
from tfx_convoy.training.frontends.program.validation import Validation
from tfx_convoy.training.inputs.batches import Batches
from tfx_convoy.training.inputs.cursor import Cursor
from tfx_convoy.training.inputs.feed import UNREPEATABLE, Feed
from tfx_convoy.training.inputs.source import chained
from tfx_convoy.training.loop.controller import Controller
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.loop.task import Task
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import TRAIN_BATCH_HOOKS
from tfx_convoy.training.step.runner import StepsResult
from tfx_convoy.training.step.state import JaxState, State, as_logs, as_metrics
from tfx_convoy.training.step.tracing import loss_in, numbers_in

_NO_BATCH = "the data given to fit has no batch; check its files and its filters"


class FitTask(Task):
    def __init__(
        self, session: Session, fit: Callable[..., Any], model: Any, args: Any, kwargs: Any
    ) -> None:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
        call.apply_defaults()
        self._session, self._agent, self._model = session, session.agent, model
        self._given, self._library = call.arguments, keras_internals.library_of(model)
        kind = JaxState if keras_internals.is_on_jax() else State
        self._state, self._position = kind(model, session.devices), Position()
        self.hooks, self._callbacks = hooks.of_fit(session, self._state, self._given, self._rebuild)
        self.saver: Saver | None = None
        self.monitor = session.monitor
        self._first_batch: Batches | None = None

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def batch(self) -> int:
        return self._cursor.batch

    def train(self) -> Any:
        session, model = self._session, self._model
        self._stored = stored = StoredFit(session, self.hooks, self._given, self._callbacks)
        self._agent.enter("building")
        with contextlib.ExitStack() as stack:
            with stored.watching_reads():
                self._open_data(stack)
                model.stop_training = False
                model.make_train_function()
                stack.enter_context(stored.watching_the_program(self._data))
                if not stored.has_ended:
                    self.hooks.call("on_train_begin", {}, before_first_step=True)
                    stored.program.note_train_begin()
                session.files.note_train_begin()
                if stored.is_resuming:
                    self._resume()
            if not stored.has_ended:
                self._train()
        self._agent.enter("waiting")
        session.workers.barrier()
        last = {name: values[-1] for name, values in model.history.history.items()}
        session.metrics = _parted(last)[1] or session.metrics
        session.fits += 1
        return model.history

    def _open_data(self, stack: contextlib.ExitStack) -> None:
        session, given = self._session, self._given
        open_feed = functools.partial(data.open_feed, session, self._is_sharded)
        if self._library is keras:
            self._data = opened = FitData(self._model, given, open_feed)
        else:
            with seeding.seeded_array_order():
                self._data = opened = Keras2FitData(self._model, given, open_feed)
        self._feed: Feed = opened.feed
        stack.callback(opened.close)
        stack.callback(lambda: [feed.close() for feed in opened.feeds])
        self._cursor = stack.enter_context(contextlib.closing(Cursor(opened)))
        self._validation = Validation(session, opened, self.hooks, given["validation_steps"])
        self._agent.enter("waiting")
        plans = session.workers.all_gather(
            np.array([opened.epochs, given["initial_epoch"], opened.steps or 0], np.int64)
        )
        if (plans != plans[0]).any():
            raise InputError(
                f"fit's epochs, first epoch and steps differ between workers: {plans.tolist()}; "
                "give each worker all the data, which the run shares out, or pass --no-share-fit"
            )
        parameters = {
            "epochs": opened.epochs,
            "steps": opened.steps,
            "verbose": hooks.verbosity(given),
        }
        self.hooks.prepare(parameters, resuming=self._stored.is_resuming)
        self._feed.has_batch_hooks = self.hooks.uses(*TRAIN_BATCH_HOOKS)
        self._model.history = self.hooks.watchers[-1]
        if self.monitor:
            steps = (opened.epochs - given["initial_epoch"]) * (opened.steps or 0)
            self.monitor.last_step = session.step + steps if steps > 0 else None

    def _train(self) -> None:
        session, model, controller = self._session, self._model, Controller(self, self._agent)
        if not controller.train_from(session.step, is_resuming=self._stored.is_resuming)[1]:
            self._agent.send(events.Preempted(was_told=True))
            session.leave()
        if (
            isinstance(model.optimizer, self._library.optimizers.Optimizer)
            and self._data.epochs > 0
        ):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self.hooks.call("on_train_end", controller.logs)
        self._state.refresh_copies()
        if self.monitor:
            self.monitor.profiler.stop(session.step)
        if self._first_batch and self._are_weights_finite():
            self._agent.enter("saving")
            self._stored.save_end(self._notes(), self._runner)

    def begin_epoch(self, step: int) -> bool:
        if has_epoch := self._cursor.next_epoch():
            self._position.is_cut = False
            self._session.files.settle(self._session.workers)
            self._feed.note_hooks()
            self._model.reset_metrics()
            self._state.refresh_copies()
        return has_epoch

    def has_ended_epoch(self, step: int) -> bool:
        return self._cursor.execution() is None

    def _is_sharded(self) -> bool:
        if self._first_batch:  # It is the validation that asks.
            return self._feed.joins
        return strategies.shards_by_hand(self._session, self._model, self._given)

    def _peek(self, wanted: int, left: int | None) -> Batches | None:
        batches = self._feed.peek(wanted, left)
        if batches and not self._first_batch:
            self._first_batch = dataclasses.replace(batches, made=[])
            self._build(batches)
            self._stored.add_first_step(self._runner, batches)
            if not self._stored.is_resuming:
                self._state.take_from_chief(self._session.workers)
                self._go_on()
        if batches and batches.differ and not self._position.is_noisy:
            self._position.is_noisy = True
            if self._session.is_chief:
                self._agent.notice(UNREPEATABLE)
        return batches

    def run(self, step: int, pause_at: int, *, stop: bool) -> StepsResult:
        """With `steps_per_execution`, a call is one execution, as it is in Keras."""
        session, execution = self._session, self._cursor.execution()
        assert execution
        left, is_late = execution.steps_left, bool(self.saver and self.saver.is_late)
        wishes = session.workers.all_gather(np.array([pause_at - step, stop, is_late], np.int64))
        stop, steps = bool(wishes[:, 1].any()), min(int(wishes[:, 0].min()), left or sys.maxsize)
        is_fixed = int(self._model.steps_per_execution or 1) > 1
        steps = execution.steps if is_fixed else 1 if stop else steps
        calls, waited, rows = list[Ran](), 0.0, None
        while (done := session.step - step) < steps:
            asked, is_first = time.monotonic(), not self._first_batch
            if not (batches := self._peek(steps - done, left and left - done)):
                break
            waited += 0 if is_first else time.monotonic() - asked
            calls.append(self._train_on(batches, min(steps - done, batches.left)))
            rows = batches.rows
        self._cursor.advance(session.step - step)
        if not calls:
            self._data.count_the_end_of_data([variable.value for variable in self._state.variables])
        return StepsResult(
            session.step,
            float(loss_in(self._position.logs)),
            finite=True,
            stop=stop,
            input_seconds=waited + sum(each.dealing_seconds for each in calls),
            exchange_seconds=sum(each.exchange_seconds for each in calls),
            has_compiled=any(each.has_compiled for each in calls),
            must_keep=bool(wishes[0, 2]),
            rows=rows,
        )

    def _train_on(self, batches: Batches, steps: int) -> Ran:
        position = self._position
        ran = self._runner.run(self._feed, batches, steps)
        self._audit(batches, ran.steps)
        position.checksum = chained(position.checksum, *self._feed.advance(ran.steps))
        position.logs = ran.logs
        self._session.step += ran.steps
        self._data.count_steps(ran.steps)
        if not ran.is_finite:
            self._guard_against_nan()
        return ran

    def _are_weights_finite(self) -> bool:
        weights = (each.numpy() for each in self._model.trainable_weights)
        return all(np.isfinite(each).all() for each in weights)

    def _guard_against_nan(self) -> None:
        """A program that watches for this goes on, but nothing more of the fit is saved."""
        if self.saver and not self._are_weights_finite():
            self.saver.wait()
            stock, self.saver = self._library.callbacks, None
            watches = any(
                isinstance(x, stock.TerminateOnNaN | stock.EarlyStopping) for x in self._callbacks
            )
            self._agent.enter("waiting")
            if not self._session.workers.all_reduce(np.array([watches], np.int64))[0]:
                raise diverged(self._session.step, "a weight is")

    def _audit(self, batches: Batches, steps: int) -> None:
        session, log = self._session, self._session.audit
        for step, place in enumerate(range(batches.done, batches.done + steps), session.step + 1):
            if log and log.covers(step):
                ids = batches.row_checksums(session.workers, place)
                name = f"fit {session.fits + 1}, epoch {self.epoch + 1}"
                slots = session.devices.placement.slots(len(ids))
                for replica in session.devices.own_replicas:
                    log.note(step, replica, ids[slots[replica]], name)

    def logs(self) -> dict[str, Any]:
        return self._in_order(self._position.logs)

    def _in_order(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Keras 3 sorts what it gives to a hook, and so its History."""
        return {name: logs[name] for name in (sorted(logs) if self._library is keras else logs)}

    def end_epoch(self, step: int) -> dict[str, Any]:
        self._position.is_cut = bool(self._model.stop_training)
        self._cursor.end_epoch()
        if not self._first_batch:
            raise InputError(_NO_BATCH)
        logs = as_logs(keras_internals.epoch_logs(self._model, self.logs()))
        logs |= self._validation.run_after(self.epoch)
        if self.monitor:
            training, validation = _parted(logs)
            self.monitor.measured(step, training)
            if validation:
                self.monitor.evaluated(step, validation)
        return self._in_order(logs)

    def _rebuild(self) -> None:
        """A callback has changed what the step is, and may have compiled the model."""
        Runners.of(self._model).forget()
        self._stored.program.traced_with.clear()
        if self._first_batch:
            self._build(self._first_batch)

    def _build(self, batch: Batches) -> None:
        (model := self._model).make_train_function()
        runners, stock = Runners.of(model), model.train_function
        self._runner = runners.get(self._session, model, batch, "train_step", stock)
        self._state.hold([], self._runner.variables)

    def _go_on(self) -> None:
        self.saver = self._stored.begin_saving()
        self._state.refresh_copies()
        if self.monitor:
            self.monitor.restart_clock()

    def _notes(self) -> Position:
        return dataclasses.replace(
            self._position, epoch=self.epoch, calls=self._cursor.calls, sizes=self._runner.sizes
        )

    def remembered(self) -> plain_data.Encoded:
        return self._stored.remembered(self._notes(), self._runner)

    def _resume(self) -> None:
        """Go to the stored position, with no step and no hook."""
        stored, cursor = self._stored, self._cursor
        execution = cursor.execution() if cursor.next_epoch() else None
        if not (execution and self._peek(1, execution.steps_left)):
            raise InputError(_NO_BATCH)
        saved = stored.restore(lambda: self._runner.digest)
        if not (marks := stored.marks_to_seek()):
            self._replay(saved)
        elif not stored.has_ended:
            cursor.jump(Bookmark(saved.epoch, saved.calls, marks["counters"]))
        self._position = stored.end_resume(self._position)
        self._runner.sizes = self._position.sizes
        if adapted.statistics(self._model):
            self._runner.forget_traces()
        if not stored.has_ended:
            self.hooks.show("on_epoch_begin", self.epoch, {})
            self._go_on()

    def _replay(self, saved: Position) -> None:
        """Read the data up to the stored position."""
        stored, cursor = self._stored, self._cursor
        stops_inside = saved.is_cut or not stored.has_ended
        while not stored.skips_data:
            is_last = cursor.epoch >= saved.epoch
            most = saved.calls - cursor.calls if is_last and stops_inside else sys.maxsize
            if most > 0 and self._pass_over(most):
                continue
            if stored.has_ended or not is_last:
                self._validation.pass_over(cursor.epoch)
            if is_last or not cursor.next_epoch():
                break
            self._feed.note_hooks()

    def _pass_over(self, most_calls: int) -> bool:
        """Tell whether the epoch had any more."""
        if not (execution := self._cursor.execution()):
            return False
        left, done = execution.steps_left, 0
        steps = execution.steps if execution.steps > 1 else min(most_calls, left or sys.maxsize)
        while done < steps and (batches := self._peek(steps - done, left and left - done)):
            checksums = self._feed.advance(min(steps - done, batches.left))
            self._position.checksum = chained(self._position.checksum, *checksums)
            done += len(checksums)
        self._cursor.advance(done)
        return done > 0


def _parted(logs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an epoch's metrics of training, and those of validation."""
    metrics = as_metrics(numbers_in(logs))
    validation = {name[4:]: value for name, value in metrics.items() if name.startswith("val_")}
    return {name: v for name, v in metrics.items() if not name.startswith("val_")}, validation
