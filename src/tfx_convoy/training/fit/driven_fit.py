"""One call of `fit`. Keras runs its own loop, with our step, and with one callback, which is ours.

A resume restores the state at the first batch. The loop then reads its data up to the saved
position with no step and no hook, which leaves every kind of data as it was.
"""

import contextlib
import functools
import inspect
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.run import events
from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.training import keras2_internals, keras_internals
from tfx_convoy.training.checkpoint.restore import restore_newest_good
from tfx_convoy.training.fit import seeding
from tfx_convoy.training.fit.batches import UNREPEATABLE, Batch, Batches
from tfx_convoy.training.fit.progress import Progress, parted
from tfx_convoy.training.fit.records import Records, settings_of, settle_start
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.fit.steps import Steps
from tfx_convoy.training.fit.train_function import TrainFunction
from tfx_convoy.training.hooks import Hooks
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import TRAIN_BATCH_HOOKS, Callbacks, without
from tfx_convoy.training.reduce.reducer import broadcast_bytes
from tfx_convoy.training.step.state import State

_HOOKS = ("on_train_begin", "on_epoch_begin", *TRAIN_BATCH_HOOKS, "on_epoch_end", "on_train_end")
_TEST_HOOKS = ("on_test_begin", "on_test_batch_begin", "on_test_batch_end", "on_test_end")


class _AnotherFitError(Exception):
    pass


class _Restored(NamedTuple):
    checkpoint: CheckpointId
    remembered: dict[str, Any]
    values: list[Any]
    """Kept for the end of the replay, since the loop resets the metrics on its way."""


class DrivenFit:
    def __init__(
        self,
        session: Session,
        fit: Callable[..., Any],
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._session, self._agent = session, session.agent
        self._fit = fit
        self._model = model
        self._library = keras_internals.library_of(model)
        self._call = inspect.signature(fit).bind(model, *args, **kwargs)
        self._call.apply_defaults()
        given = self._call.arguments
        self._verbose = 1 if given["verbose"] == "auto" else given["verbose"]
        self._reads_arrays = all(
            each is None or hasattr(each, "shape") or isinstance(each, list | tuple | dict)
            for each in (given["x"], given["validation_data"])
        )
        self._state = State(model)
        self._batches = Batches(session.workers, self._agent.notice)
        self._progress = Progress(session)
        self._function = TrainFunction.of(model)
        self._batch: Batch | None = None
        self._restored: _Restored | None = None
        self._logs: dict[str, Any] = {}
        self._epoch = self._calls = self._checksum = 0
        self._has_stepped = self._is_cut_short = False
        self._set_up = contextlib.ExitStack()

        listed = getattr(given["callbacks"], "callbacks", given["callbacks"])
        own = without(tf.nest.flatten(listed or []), ["BackupAndRestore"], self._agent.notice)
        stock = self._library.callbacks
        bars = [each for each in own if isinstance(each, stock.ProgbarLogger)]
        if self._verbose and not bars:
            bars = [stock.ProgbarLogger(*["steps"] * (self._library is not keras))]
        self._bars = bars if session.is_chief else []
        own = [each for each in own if not isinstance(each, stock.ProgbarLogger)]
        self._callbacks = Callbacks(own, model, session.module, is_strict=False)
        if not session.is_chief:
            self._callbacks.silence()
        self._hooks = Hooks(
            self._callbacks,
            self._state,
            session.workers,
            self._agent,
            is_caller=True,
            calling_back=contextlib.nullcontext,
            rebuild=self._rebuild,
        )

    def run(self, loads: int) -> Any:
        """`loads` is how often the program has loaded weights so far."""
        session, model, given = self._session, self._model, self._call.arguments
        if not session.fits:
            settle_start(session, model, given["initial_epoch"], loads)
        self._records = Records(session)
        settings = np.array(settings_of(model, given["epochs"]))
        self._settings = int(session.workers.broadcast(settings))
        self._is_replaying = bool(self._records.candidates)
        self._test_function = model.test_function
        self._conductor = conductor = self._library.callbacks.Callback()
        vars(conductor).update({hook: getattr(self, f"_{hook}") for hook in _HOOKS})
        vars(conductor).update({h: functools.partial(self._on_test, h) for h in _TEST_HOOKS})
        given |= {"callbacks": [conductor], "verbose": 0}
        self._agent.enter("building")
        self._function.train = self._train
        self._install()
        with self._set_up:
            if self._library is not keras:
                self._set_up.enter_context(seeding.seeded_array_order())
            history = self._fit(*self._call.args, **self._call.kwargs)
        self._function.train = None
        last = {name: values[-1] for name, values in history.history.items()}
        session.metrics = parted(last)[1] or session.metrics
        session.fits += 1
        return history

    # What Keras's loop calls.

    def _on_train_begin(self, logs: Any = None) -> None:
        self._set_up.close()
        session, parameters = self._session, self._conductor.params | {"verbose": self._verbose}
        self._agree(parameters)
        for bar in self._bars:
            bar.set_model(self._model)
            bar.set_params(parameters)
        self._callbacks.prepare(parameters, resuming=self._is_replaying)
        if session.monitor:
            epochs = parameters["epochs"] - self._call.arguments["initial_epoch"]
            steps = parameters["steps"]
            session.monitor.last_step = steps and session.step + epochs * steps
        if not self._records.has_ended:
            self._begin_training()

    def _on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._calls = epoch, 0
        if not self._is_replaying:
            self._hook("on_epoch_begin", epoch, {}, before_first_step=not self._has_stepped)
            self._session.devices.mirrors.refresh()
            self._progress.restart_clock()
            if self._has_stepped:
                self._agent.enter("training")

    def _on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_replaying:
            self._hook("on_train_batch_begin", batch, {})

    def _train(self, iterator: Any) -> dict[str, Any]:
        for count in range(int(self._model.steps_per_execution)):
            asked, stop = time.monotonic(), self._agent.stop_requested.is_set()
            if not (batch := self._batches.next(iterator, stop=stop)):
                if count:
                    break
                if self._restored and self._is_at_saved_epoch and not self._records.has_ended:
                    self._end_replay(self._restored)  # the epoch is shorter this time
                if self._library is not keras and not self._is_replaying:
                    variables = [variable.value for variable in self._state.variables]
                    keras2_internals.count_the_end_of_data(self._model, variables)
                self._progress.report()
                raise StopIteration
            is_first, self._batch = self._batch is None, batch
            self._checksum = zlib.crc32(batch.checksum.to_bytes(4), self._checksum)
            if is_first:
                self._begin_steps(batch)
            if not self._is_replaying:
                self._step(batch, 0 if is_first else time.monotonic() - asked)
        self._calls += 1
        return self._logs

    def _on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if restored := self._restored:
            saved = restored.remembered
            is_there = self._is_at_saved_epoch and self._calls >= saved["calls"]
            if self._records.has_ended:
                self._model.stop_training = self._reads_arrays or (is_there and saved["is_cut"])
            elif is_there:
                self._end_replay(restored)
            return
        self._hook("on_train_batch_end", batch, dict(self._logs))
        self._is_cut_short = bool(self._model.stop_training)
        is_leaving = self._batches.is_stop_requested
        if is_leaving or self._records.is_due():
            self._progress.report()
            self._agent.enter("saving")
            self._records.save(self._remembered(), waits=is_leaving)
            if is_leaving:
                self._agent.send(events.Preempted(was_told=True))
                self._session.leave()
            self._agent.enter("training")

    def _on_test(self, hook: str, *arguments: Any, logs: Any = None) -> None:
        """Each worker validates alone, so these make no exchange."""
        if not self._is_replaying:
            self._progress.report()
            self._agent.enter("evaluating")
            count = "batch" in hook
            arguments = (*arguments[:count], logs or dict(*filter(None, arguments[count:])))
            self._callbacks.call(hook, *arguments)
            self._show(hook, *arguments)

    def _on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self._is_replaying:
            self._model.stop_training |= self._records.has_ended and self._is_at_saved_epoch
            return
        self._progress.report()
        self._agent.enter("waiting")
        shared = {name: value for name, value in logs.items() if plain_data.is_plain(value)}
        chiefs = broadcast_bytes(self._session.workers, plain_data.to_bytes(shared))
        logs |= plain_data.from_bytes(chiefs) if not self._session.is_chief else {}
        self._progress.end_epoch(logs)
        self._hook("on_epoch_end", epoch, logs)

    def _on_train_end(self, logs: Any = None) -> None:
        session = self._session
        if self._restored:
            self._end_replay(self._restored)
        if self._records.has_ended:
            return
        if self._is_replaying:  # it has had no batch, and the checkpoints are a later fit's
            self._is_replaying, self._model.test_function = False, self._test_function
        self._hook("on_train_end", logs or {})
        if session.monitor:
            session.monitor.profiler.stop(session.step)
        if self._batch:
            self._agent.enter("saving")
            self._records.save_end(self._remembered())
        self._agent.enter("waiting")
        session.workers.barrier()

    # The rest serves those.

    def _agree(self, parameters: dict[str, Any]) -> None:
        """On the loop's length, and on the hooks after which to exchange."""
        self._agent.enter("waiting")
        plan = [parameters["epochs"], self._call.arguments["initial_epoch"], parameters["steps"]]
        wanted = [bool(self._callbacks.having(hook)) for hook in _HOOKS]
        own = np.array([*(each or 0 for each in plan), *wanted], np.int64)
        plans, hooks = np.split(self._session.workers.gather(own), [len(plan)], axis=1)
        if (plans != plans[0]).any():
            raise InputError(
                f"fit's epochs, first epoch and steps differ between workers: {plans.tolist()}; "
                "give each worker all the data, which the run shares out, or pass --no-share-fit"
            )
        self._wanted = {hook for place, hook in enumerate(_HOOKS) if hooks[:, place].any()}

    def _begin_training(self) -> None:
        self._hook("on_train_begin", {}, before_first_step=True)

    def _hook(self, hook: str, *arguments: Any, before_first_step: bool = False) -> None:
        if hook in self._wanted:
            stop = self._hooks.call(hook, *arguments, before_first_step=before_first_step)
            self._model.stop_training = stop
            self._session.devices.mirrors.refresh()
            self._install()
        self._show(hook, *arguments)

    def _show(self, hook: str, *arguments: Any) -> None:
        for bar in self._bars:
            getattr(bar, hook)(*arguments)

    def _install(self) -> None:
        """Again after a callback has compiled the model."""
        if self._model.train_function is not self._function:
            self._model.train_function = self._function
        if self._is_replaying:
            self._model.test_function = self._pass_over

    def _pass_over(self, iterator: Any) -> dict[str, Any]:
        for _ in range(int(self._model.steps_per_execution)):
            next(iterator)
        return {}

    def _rebuild(self) -> None:
        self._function.steps = self._test_function = None
        if self._batch:
            self._build(self._batch)

    def _build(self, batch: Batch) -> None:
        session, function = self._session, self._function
        key = f"fit-{session.fits}-{len(self._callbacks.changes)}"
        self._steps = function.steps = function.steps or Steps(session, self._model, batch, key)
        self._state.hold([], self._steps.variables)

    def _begin_steps(self, first: Batch) -> None:
        self._first_checksum = None if first.is_dealt else first.checksum
        self._build(first)
        if self._is_replaying:
            try:
                self._restore()
                return
            except _AnotherFitError:
                self._begin_late()
        self._agent.enter("waiting")
        self._state.take_from_chief(self._session.workers)
        self._go_on_from(None)

    def _restore(self) -> None:
        session, records = self._session, self._records

        def prepare(encoded: plain_data.Encoded) -> None:
            saved = plain_data.decode(encoded)
            # A program that skips what it has finished puts a later fit in an ended one's place.
            firsts = {saved["first_checksum"], self._first_checksum}
            has_other_data = records.has_ended and len(firsts - {None}) > 1
            if has_other_data or saved["settings"] != self._settings:
                raise _AnotherFitError
            self._hooks.repeat_changes(saved["changes"])
            self._install()
            self._agent.enter("restoring")

        self._agent.enter("restoring")
        checkpoint, saved = restore_newest_good(
            self._state,
            session.workers,
            session.run,
            records.candidates,
            self._agent.notice,
            prepare,
        )
        values = [variable.value.read_value() for variable in self._state.variables]
        self._restored = _Restored(checkpoint, plain_data.decode(saved), values)
        self._logs = self._restored.remembered["logs"]

    def _begin_late(self) -> None:
        """Call the hooks that were held back for a resume."""
        has_begun = not self._records.has_ended
        self._records.forget()
        self._is_replaying, self._model.test_function = False, self._test_function
        if not has_begun:
            self._begin_training()
        self._on_epoch_begin(self._epoch)
        self._on_train_batch_begin(0)

    @property
    def _is_at_saved_epoch(self) -> bool:
        return bool(self._restored and self._epoch >= self._restored.remembered["epoch"])

    def _end_replay(self, restored: _Restored) -> None:
        session, model, saved = self._session, self._model, restored.remembered
        has_ended = self._records.has_ended
        for variable, value in zip(self._state.variables, restored.values, strict=True):
            variable.assign(value)
        self._callbacks.recall(saved, has_ended=has_ended)
        model.history.epoch, model.history.history = saved["epochs"], saved["history"]
        model.stop_training, model.test_function = saved["stop"], self._test_function
        self._steps.sizes, self._is_cut_short = saved["sizes"], saved["is_cut"]
        if has_ended or self._reads_arrays:  # or a generator that reads ahead would be set back
            seeding.set_random_state(saved["random"])
        is_read = not (has_ended and self._reads_arrays)
        if is_read and saved["checksum"] != self._checksum and session.is_chief:
            self._agent.notice(UNREPEATABLE)
        session.step, self._restored, self._is_replaying = restored.checkpoint.step, None, False
        self._checksum, self._has_stepped = saved["checksum"], True
        if has_ended:
            self._records.note_end(restored.checkpoint)
        else:
            self._show("on_epoch_begin", self._epoch, {})
            self._go_on_from(restored.checkpoint)

    def _go_on_from(self, restored: CheckpointId | None) -> None:
        self._records.begin_saving(self._state, restored)
        self._session.begin_counting()
        self._session.devices.mirrors.refresh()
        self._progress.restart_clock()

    def _step(self, batch: Batch, waited: float) -> None:
        self._progress.before_step()
        started = time.monotonic()
        stepped = self._steps.run(batch)
        self._agent.enter("training")
        self._session.step += 1
        self._logs, self._has_stepped = stepped.logs, True
        if self._library is not keras:
            keras2_internals.count_step(self._model)
        self._progress.audit(batch, self._epoch)
        self._progress.after_step(stepped, waited, time.monotonic() - started)

    def _remembered(self) -> dict[str, Any]:
        history = self._model.history
        return self._callbacks.remembered() | {
            "epoch": self._epoch,
            "calls": self._calls,
            "checksum": self._checksum,
            "first_checksum": self._first_checksum,
            "settings": self._settings,
            "is_cut": self._is_cut_short,
            "stop": bool(self._model.stop_training),
            "logs": self._logs,
            "epochs": list(history.epoch),
            "history": {k: v for k, v in history.history.items() if plain_data.is_plain(v)},
            "sizes": self._steps.sizes,
            "random": seeding.random_state(),
        }
