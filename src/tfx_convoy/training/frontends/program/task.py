"""One call of `fit` as a task of the training loop, on the data that Keras itself would read."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfx_convoy.errors import InputError
from tfx_convoy.run import events
from tfx_convoy.training import keras_internals
from tfx_convoy.training.checkpoint.checkpointer import diverged
from tfx_convoy.training.fit_internals import Execution, FitData, Keras2FitData
from tfx_convoy.training.frontends.program import adapted, hooks, seeding, stand_ins
from tfx_convoy.training.frontends.program.resume.stored_fit import Position, StoredFit
from tfx_convoy.training.frontends.program.runner import Ran, Runners
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.validation import Validation
from tfx_convoy.training.inputs.batches import UNREPEATABLE, Batch, Batches, Wishes, chained
from tfx_convoy.training.inputs.cursor import Cursor
from tfx_convoy.training.loop.controller import Controller
from tfx_convoy.training.loop.saver import Saver
from tfx_convoy.training.loop.task import Task
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.step.runner import StepsResult
from tfx_convoy.training.step.state import State, as_logs, as_metrics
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
        self._state, self._position = State(model), Position()
        self.hooks, self._callbacks = hooks.of_fit(session, self._state, self._given, self._rebuild)
        self.saver: Saver | None = None
        self.monitor = session.monitor
        self._batches = Batches(session.workers, self._agent)
        self._first_batch: Batch | None = None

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
                if not stored.has_ended:
                    self.hooks.call("on_train_begin", {}, before_first_step=True)
                if stored.is_resuming:
                    self._replay()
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
        if self._library is keras:
            self._data = data = FitData(self._model, given)
        else:
            with seeding.seeded_array_order():
                self._data = data = Keras2FitData(self._model, given)
        stack.callback(data.close)
        self._cursor = stack.enter_context(contextlib.closing(Cursor(data)))
        self._validation = Validation(session, data, self.hooks)
        self._agent.enter("waiting")
        plans = session.workers.all_gather(
            np.array([data.epochs, given["initial_epoch"], data.steps or 0], np.int64)
        )
        if (plans != plans[0]).any():
            raise InputError(
                f"fit's epochs, first epoch and steps differ between workers: {plans.tolist()}; "
                "give each worker all the data, which the run shares out, or pass --no-share-fit"
            )
        parameters = {"epochs": data.epochs, "steps": data.steps, "verbose": hooks.verbosity(given)}
        self.hooks.prepare(parameters, resuming=self._stored.is_resuming)
        self._model.history = self.hooks.watchers[-1]
        if self.monitor:
            steps = (data.epochs - given["initial_epoch"]) * (data.steps or 0)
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
        self.hooks.push_state()
        if self.monitor:
            self.monitor.profiler.stop(session.step)
        if self._first_batch and self._are_weights_finite():
            self._agent.enter("saving")
            self._stored.save_end(self._notes(), self._runner)

    def begin_epoch(self, step: int) -> bool:
        if has_epoch := self._cursor.next_epoch():
            self._position.is_cut = False
            self._model.reset_metrics()
            self.hooks.push_state()
        return has_epoch

    def has_ended_epoch(self, step: int) -> bool:
        return self._cursor.execution() is None

    def _next_batch(self, execution: Execution, wishes: Wishes) -> tuple[Batch | None, Wishes]:
        batch, agreed = self._batches.next(execution.iterator, wishes)
        if batch and not self._first_batch:
            if batch.is_dealt and stand_ins.shards_by_hand(self._session, self._model, self._given):
                self._batches.joins = self._validation.batches.joins = True
                batch = self._batches.joined(batch)
            self._first_batch = batch
            self._build(batch)
            self._stored.add_first_step(self._runner, batch)
            if not self._stored.is_resuming:
                self._state.take_from_chief(self._session.workers)
                self._go_on()
        if batch and batch.is_dealt and not self._batches.joins:
            self._position.is_noisy = True
            if self._session.is_chief:
                self._agent.notice(UNREPEATABLE)
        return batch, agreed

    def run(self, step: int, pause_at: int, *, stop: bool) -> StepsResult:
        """With `steps_per_execution`, a call is one execution, as it is in Keras."""
        session, position, execution = self._session, self._position, self._cursor.execution()
        assert execution
        is_fixed, log = int(self._model.steps_per_execution or 1) > 1, session.audit
        limit = min(pause_at - step, execution.steps_left or pause_at - step)
        if log and step < log.steps[1]:
            limit = min(limit, max(1, log.steps[0] - 1 - step))
        calls: list[Ran] = []
        waited, rows, agreed = 0.0, None, Wishes()
        while not calls or (is_fixed and session.step - step < execution.steps):
            asked, keeper = time.monotonic(), self.saver and self.saver.keeper
            is_first = not self._first_batch
            limit = (1 if log else execution.steps - (session.step - step)) if is_fixed else limit
            batch, agreed = self._next_batch(
                execution, Wishes(limit, stop, bool(keeper and keeper.is_late))
            )
            if not batch:
                break
            waited += 0 if is_first else time.monotonic() - asked
            steps = 1 if agreed.stop and not is_fixed else agreed.steps
            calls.append(self._train_on(batch, execution, steps))
            rows = batch.rows
        self._cursor.advance(session.step - step)
        if not calls:
            self._data.count_the_end_of_data([variable.value for variable in self._state.variables])
        return StepsResult(
            session.step,
            float(loss_in(position.logs)),
            finite=True,
            stop=agreed.stop,
            input_seconds=waited + sum(each.totals.input_seconds for each in calls),
            exchange_seconds=sum(each.totals.exchange_seconds for each in calls),
            has_compiled=any(each.has_compiled for each in calls),
            must_keep=agreed.keep,
            rows=rows,
        )

    def _train_on(self, batch: Batch, execution: Execution, steps: int) -> Ran:
        position = self._position
        ran = self._runner.run(batch, execution.iterator, steps, position.checksum)
        position.checksum, position.logs = int(ran.totals.history), ran.logs
        self._batches.read_ahead = ran.next_batch
        self._session.step += int(ran.totals.steps)
        self._data.count_steps(int(ran.totals.steps))
        self._audit(batch)
        if not ran.totals.is_finite:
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

    def _audit(self, batch: Batch) -> None:
        session, log = self._session, self._session.audit
        if log and log.steps[0] <= session.step <= log.steps[1]:
            ids, name = batch.row_checksums(), f"fit {session.fits + 1}, epoch {self.epoch + 1}"
            slots = session.devices.placement.slots(len(ids))
            for replica in session.devices.own_replicas:
                log.note(session.step, replica, ids[slots[replica]], name)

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
        if self._first_batch:
            self._build(self._first_batch)

    def _build(self, batch: Batch) -> None:
        (model := self._model).make_train_function()
        runners, stock = Runners.of(model), model.train_function
        self._runner = runners.get(self._session, model, batch, "train_step", stock)
        self._state.hold([], self._runner.variables)

    def _go_on(self) -> None:
        self.saver = self._stored.begin_saving()
        self.hooks.push_state()
        if self.monitor:
            self.monitor.restart_clock()

    def _notes(self) -> Position:
        return dataclasses.replace(
            self._position, epoch=self.epoch, calls=self._cursor.calls, sizes=self._runner.sizes
        )

    def remembered(self) -> plain_data.Encoded:
        return self._stored.remembered(self._notes(), self._runner)

    def _replay(self) -> None:
        """Read the data up to the stored position, with no step and no hook."""
        stored, cursor = self._stored, self._cursor
        if not (cursor.next_epoch() and self._pass_over_execution()):
            raise InputError(_NO_BATCH)
        saved = stored.restore(lambda: self._runner.digest)
        stops_inside = saved.is_cut or not stored.has_ended
        while not stored.skips_data:
            is_last = cursor.epoch >= saved.epoch
            is_there = is_last and stops_inside and cursor.calls >= saved.calls
            if not is_there and self._pass_over_execution():
                continue
            if stored.has_ended or not is_last:
                self._validation.pass_over(cursor.epoch)
            if is_last or not cursor.next_epoch():
                break
        self._position = stored.end_replay(self._position)
        self._runner.sizes = self._position.sizes
        if adapted.statistics(self._model):
            self._runner.forget_traces()
        if not stored.has_ended:
            self.hooks.show("on_epoch_begin", self.epoch, {})
            self._go_on()

    def _pass_over_execution(self) -> bool:
        """Tell whether the epoch had one more."""
        if not (execution := self._cursor.execution()):
            return False
        steps = 0
        while steps < execution.steps and (batch := self._next_batch(execution, Wishes())[0]):
            self._position.checksum = chained(self._position.checksum, batch.checksum)
            steps += 1
        self._cursor.advance(steps)
        return steps > 0


def _parted(logs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an epoch's metrics of training, and those of validation."""
    metrics = as_metrics(numbers_in(logs))
    validation = {name[4:]: value for name, value in metrics.items() if name.startswith("val_")}
    return {name: v for name, v in metrics.items() if not name.startswith("val_")}, validation
