"""One call of `fit`. Keras runs its own loop, with our step, and with one callback of ours."""

import contextlib
import functools
import inspect
import time
import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfx_convoy.errors import InputError
from tfx_convoy.run import events
from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.training import keras2_internals, keras_internals
from tfx_convoy.training.fit import adapted, seeding
from tfx_convoy.training.fit.batches import UNREPEATABLE, Batch, Batches
from tfx_convoy.training.fit.program_callbacks import TRAIN_HOOKS, ProgramCallbacks
from tfx_convoy.training.fit.progress import Progress, parted
from tfx_convoy.training.fit.resume.fingerprint import STEP, Fingerprint, is_array_like
from tfx_convoy.training.fit.resume.records import Effects, Records
from tfx_convoy.training.fit.resume.replay import AnotherFitError, Replay
from tfx_convoy.training.fit.resume.rereading import Rereading
from tfx_convoy.training.fit.resume.saved_files import marks_of
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.fit.steps import Steps
from tfx_convoy.training.fit.train_function import TrainFunction
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.reduce.reducer import broadcast_bytes
from tfx_convoy.training.step.state import State

_TEST_HOOKS = ("on_test_begin", "on_test_batch_begin", "on_test_batch_end", "on_test_end")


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
        self._reads_arrays = is_array_like(given["x"]) and is_array_like(given["validation_data"])
        self._state = State(model)
        self._theirs = ProgramCallbacks(
            session, self._state, given["callbacks"], given["verbose"], self._rebuild
        )
        self._batches = Batches(session.workers, self._agent)
        self._progress = Progress(session)
        self._function = TrainFunction.of(model)
        self._first_batch: Batch | None = None
        self._rereading = Rereading(session)
        self._began_at, self._saves_before = time.time(), len(session.saves.written)
        self._replay: Replay | None = None
        self._logs: dict[str, Any] = {}
        self._earlier_files: list[str] = []
        self._epoch = self._calls = self._checksum = 0
        self._has_stepped = self._is_cut_short = self._is_noisy = self._skips_data = False
        self._set_up, self._until_replayed = contextlib.ExitStack(), contextlib.ExitStack()

    def run(self) -> Any:
        session, model, given = self._session, self._model, self._call.arguments
        self._fingerprint = Fingerprint(session, model, given, self._theirs.listed)
        self._records = Records(session, self._fingerprint.parts, self._theirs.paths())
        self._is_resuming = bool(self._records.candidates)
        self._ours = ours = self._library.callbacks.Callback()
        vars(ours).update({hook: getattr(self, f"_{hook}") for hook in TRAIN_HOOKS})
        vars(ours).update({hook: functools.partial(self._on_test, hook) for hook in _TEST_HOOKS})
        given |= {"callbacks": [ours], "verbose": 0}
        self._agent.enter("building")
        self._function.train, model.train_function = self._train, self._function
        with self._until_replayed, self._set_up:
            if self._is_resuming:
                self._until_replayed.enter_context(self._rereading.watching())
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
        session, parameters = self._session, self._ours.params
        epochs, first = parameters["epochs"], self._call.arguments["initial_epoch"]
        steps = parameters["steps"]
        self._agent.enter("waiting")
        plans = session.workers.gather(np.array([epochs, first, steps or 0], np.int64))
        if (plans != plans[0]).any():
            raise InputError(
                f"fit's epochs, first epoch and steps differ between workers: {plans.tolist()}; "
                "give each worker all the data, which the run shares out, or pass --no-share-fit"
            )
        self._theirs.prepare(parameters, resuming=self._is_resuming)
        if session.monitor:
            session.monitor.last_step = steps and session.step + (epochs - first) * steps
        if not self._records.has_ended:
            self._theirs.call("on_train_begin", {}, before_first_step=True)

    def _on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._calls = epoch, 0
        if not self._is_resuming:
            self._theirs.call("on_epoch_begin", epoch, {}, before_first_step=not self._has_stepped)
            self._session.devices.mirrors.refresh()
            self._progress.restart_clock()
            if self._has_stepped:
                self._agent.enter("training")

    def _on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._is_resuming:
            self._theirs.call("on_train_batch_begin", batch, {})

    def _train(self, iterator: Any) -> dict[str, Any]:
        for count in range(int(self._model.steps_per_execution)):
            asked, stop = time.monotonic(), self._agent.stop_requested.is_set()
            batch = self._batches.next(iterator, stop=stop, is_keep_late=self._records.is_keep_late)
            if not batch:
                if count:
                    break
                self._end_data()
                raise StopIteration
            is_first = self._first_batch is None
            self._is_noisy |= batch.is_dealt
            self._checksum = zlib.crc32(batch.checksum.to_bytes(4), self._checksum)
            if is_first:
                self._begin_steps(batch)
            if not self._is_resuming:
                self._step(batch, 0 if is_first else time.monotonic() - asked)
        self._calls += 1
        return self._logs

    def _on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if replay := self._replay:
            is_there = replay.has_reached(self._epoch, self._calls)
            if self._records.has_ended:
                is_cut = is_there and replay.saved["is_cut"]
                self._model.stop_training = self._skips_data or is_cut
            elif is_there:
                self._end_replay(replay)
            return
        self._theirs.call("on_train_batch_end", batch, dict(self._logs))
        self._is_cut_short = bool(self._model.stop_training)
        is_leaving = self._batches.is_stop_requested
        is_late = self._batches.is_keep_late
        if self._records.keep(self._remembered, is_leaving=is_leaving, is_late=is_late):
            self._progress.report()
            self._agent.enter("saving")
            self._records.save(self._remembered(), waits=is_leaving)
            if is_leaving:
                self._agent.send(events.Preempted(was_told=True))
                self._session.leave()
            self._agent.enter("training")

    def _on_test(self, hook: str, *arguments: Any, logs: Any = None) -> None:
        if not self._is_resuming:
            self._progress.report()
            self._agent.enter("evaluating")
            self._agent.is_reading = hook == "on_test_batch_begin"
            numbers = [each for each in arguments if isinstance(each, int)]
            logs = next((each for each in arguments if isinstance(each, dict)), logs)
            self._theirs.call(hook, *numbers, logs or {})

    def _on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if self._is_resuming:
            if self._replay and self._records.has_ended and self._replay.has_reached(epoch):
                self._model.stop_training = True
            return
        self._progress.report()
        self._agent.enter("waiting")
        shared = {name: value for name, value in logs.items() if plain_data.is_plain(value)}
        chiefs = broadcast_bytes(self._session.workers, plain_data.to_bytes(shared))
        if not self._session.is_chief:
            logs |= plain_data.from_bytes(chiefs)
        self._progress.end_epoch(logs)
        self._theirs.call("on_epoch_end", epoch, logs)

    def _on_train_end(self, logs: Any = None) -> None:
        session = self._session
        if self._replay:
            self._end_replay(self._replay)
        if self._records.has_ended:
            return
        self._theirs.call("on_train_end", logs or {})
        if session.monitor:
            session.monitor.profiler.stop(session.step)
        if self._first_batch:
            self._agent.enter("saving")
            self._records.save_end(self._remembered_at_end)
        self._agent.enter("waiting")
        session.workers.barrier()

    # The rest serves those.

    def _rebuild(self) -> None:
        """A callback has changed what the step is, and may have compiled the model."""
        self._function.steps, self._model.train_function = None, self._function
        if self._first_batch:
            self._build(self._first_batch)

    def _build(self, batch: Batch) -> None:
        function = self._function
        self._steps = function.steps = function.steps or Steps(self._session, self._model, batch)
        self._state.hold([], self._steps.variables)

    def _begin_steps(self, first: Batch) -> None:
        session, records = self._session, self._records
        self._first_batch = first
        self._build(first)
        # For arrays that are passed over unread, it stands for their order.
        counts = self._reads_arrays and not first.is_dealt
        self._fingerprint.add_first_step(self._steps.variables, first.checksum if counts else None)
        if not self._is_resuming:
            self._state.take_from_chief(session.workers)
            self._go_on_from(None)
            return
        parts = self._fingerprint.parts
        try:
            replay = Replay(session, records, self._theirs.hooks, parts, lambda: self._steps.digest)
        except AnotherFitError as error:
            records.discard(*error.args)
            session.start_over()
        self._replay, self._logs = replay, replay.saved["logs"]
        has_digest = "data" in replay.saved["fingerprint"]
        self._skips_data = records.has_ended and self._reads_arrays and has_digest

    def _check_data(self, replay: Replay) -> None:
        """Return only if the data is that of the stored fit, but for any noise in it."""
        session, saved, finding = self._session, replay.saved, ""
        if session.is_chief:
            checksum = saved["checksum"] if self._skips_data else self._checksum
            finding = self._rereading.judge(
                replay.checkpoint, saved, self._fingerprint.parts, checksum, is_noisy=self._is_noisy
            )
        finding = broadcast_bytes(session.workers, finding.encode()).decode()
        if finding == "changed":
            self._records.discard(["data"])
        if finding in ("changed", "read again"):
            session.start_over()
        if finding == "noise" and session.is_chief:
            self._agent.notice(UNREPEATABLE)
        self._is_noisy |= finding == "noise" or saved["is_noisy"]

    def _end_data(self) -> None:
        if self._replay and not self._records.has_ended and self._replay.has_reached(self._epoch):
            self._end_replay(self._replay)  # the epoch is shorter this time
        if self._library is not keras and not self._is_resuming:
            variables = [variable.value for variable in self._state.variables]
            keras2_internals.count_the_end_of_data(self._model, variables)
        self._progress.report()

    def _end_replay(self, replay: Replay) -> None:
        session, saved, has_ended = self._session, replay.saved, self._records.has_ended
        self._until_replayed.close()
        self._check_data(replay)
        replay.end()
        files = saved["effects"]["files"]
        session.saved_files.bring_back(files, self._records.replaced_files)
        self._earlier_files, self._began_at = [*files], min(self._began_at, saved["began_at"])
        adapted.normalize_as_chief(self._model, session.workers)
        self._theirs.callbacks.recall(saved, has_ended=has_ended)
        if has_ended or self._reads_arrays:  # or a generator that reads ahead would be set back
            seeding.set_random_state(saved["random"])
        self._steps.sizes, self._is_cut_short = saved["sizes"], saved["is_cut"]
        session.step, self._checksum = replay.checkpoint.step, saved["checksum"]
        self._replay, self._is_resuming, self._has_stepped = None, False, True
        if has_ended:
            self._records.note_end(replay.checkpoint)
            session.saved_files.note_end(files)
        else:
            self._theirs.show("on_epoch_begin", self._epoch, {})
            self._go_on_from(replay.checkpoint)

    def _go_on_from(self, restored: CheckpointId | None) -> None:
        self._records.begin_saving(self._state, restored)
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

    def _files(self) -> list[str]:
        """Those that have been saved during this fit, also before a restart."""
        return [*self._earlier_files, *self._session.saves.written[self._saves_before :]]

    def _remembered_at_end(self) -> dict[str, Any]:
        marks = marks_of(self._files())
        self._session.saved_files.note_end(marks)
        are_lost = self._fingerprint.has_lost_effects(self._steps.variables)
        effects = Effects(files=marks, paths=self._theirs.paths(), are_lost=are_lost)
        return self._remembered() | {"effects": effects}

    def _remembered(self) -> dict[str, Any]:
        history = self._model.history
        return self._theirs.callbacks.remembered() | {
            "epoch": self._epoch,
            "calls": self._calls,
            "checksum": self._checksum,
            "fingerprint": self._fingerprint.parts | {STEP: self._steps.digest},
            "is_noisy": self._is_noisy,
            "began_at": self._began_at,
            "effects": Effects(files=dict.fromkeys(self._files(), ""), paths=None, are_lost=False),
            "is_cut": self._is_cut_short,
            "stop": bool(self._model.stop_training),
            "logs": self._logs,
            "epochs": list(history.epoch),
            "history": {k: v for k, v in history.history.items() if plain_data.is_plain(v)},
            "sizes": self._steps.sizes,
            "random": seeding.random_state(),
        }
