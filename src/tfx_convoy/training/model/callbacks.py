"""Keras callbacks. What they remember, and what they change of the step, is checkpointed."""

import copy
import os
import tempfile
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.errors import InputError, listed
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model import changes, plain_data
from tfx_convoy.training.model.changes import Change, Replay

TRAIN_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")
TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_ALIASES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}
_DONE_BY_THE_RUN = {
    "BackupAndRestore": "the run saves and resumes by itself, in its run directory",
    "TerminateOnNaN": "the run stops at a NaN by itself, and exports nothing",
}
_TRACKERS = ("mlflow", "wandb", "comet_ml", "neptune", "dvclive", "aim")

Excluded = Callable[[Any], bool] | None
"""Tells the callbacks whose state is saved in another way."""


def given_by_module(callbacks: Any, notice: Callable[[str], None]) -> list[Any]:
    if not isinstance(callbacks, list | tuple):
        raise InputError(f"callbacks_fn returned {type(callbacks).__name__}; return a list")
    for callback in callbacks:
        if not isinstance(callback, keras.callbacks.Callback):
            name = type(callback).__name__
            raise InputError(f"callbacks_fn returned a {name}, which is no Keras 3 callback")
    return without(list(callbacks), _DONE_BY_THE_RUN, notice)


def without(callbacks: list[Any], names: Iterable[str], notice: Callable[[str], None]) -> list[Any]:
    """Those of Keras's own whose work the run does."""
    for name in names:
        kept = [each for each in callbacks if type(each) is not getattr(_stock(each), name)]
        if len(kept) < len(callbacks):
            notice(f"{name} is not called: {_DONE_BY_THE_RUN[name]}.")
        callbacks = kept
    return callbacks


class Callbacks:
    def __init__(
        self,
        callbacks: list[Any],
        model: keras.Model,
        module: ModuleType,
        *,
        is_strict: bool = True,
    ) -> None:
        """`is_strict` refuses to monitor a metric that is not there, where Keras only warns."""
        self._callbacks = callbacks
        self._is_strict = is_strict
        self._texts = [
            {name: value for name, value in vars(callback).items() if isinstance(value, str)}
            for callback in callbacks
        ]
        self._model = model
        self._module = module
        self._begun: set[int] = set()
        self._parameters: dict[str, Any] = {}
        self.changes: list[Change] = []
        """All so far, in order."""

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def having(self, *hooks: str) -> list[str]:
        """The names of those that do something in one of these hooks."""
        return [type(c).__name__ for c in self._callbacks if any(_has(c, hook) for hook in hooks)]

    def silence(self) -> None:
        """On any worker but the chief, for those that are known to write or to send."""
        for index, callback in enumerate(self._callbacks):
            stock = _stock(callback)
            if isinstance(callback, stock.CSVLogger):
                callback.filename = os.devnull
            elif isinstance(callback, stock.TensorBoard):
                callback.log_dir = tempfile.mkdtemp()
            elif type(callback).__module__.partition(".")[0] in _TRACKERS or isinstance(
                callback, stock.RemoteMonitor
            ):
                self._callbacks[index] = stock.Callback()

    def prepare(self, parameters: dict[str, Any], *, resuming: bool) -> None:
        self._parameters = parameters
        for callback in self._callbacks:
            if resuming and isinstance(callback, _stock(callback).CSVLogger):
                callback.append = True

    def call(self, hook: str, *arguments: Any, before_first_step: bool = False) -> None:
        """In `fit` the step is traced after the first hooks, so those can set its constants."""
        model = self._model
        for index, callback in enumerate(self._callbacks):
            self._attach(index)
            if not _has(callback, hook):
                continue
            if hook == "on_epoch_end" and self._is_strict:
                _check_monitor(callback, arguments[1])
            attributes = {name: copy.copy(v) for name, v in _plain_attributes(callback).items()}
            given = copy.deepcopy(list(arguments))
            flags, compiled = changes.trainable_flags(model), changes.compilations(model)
            settings = before_first_step and changes.python_settings(model, self._module)
            getattr(callback, hook)(*arguments)
            replay = None
            if [*map(id, compiled)] != [*map(id, changes.compilations(model))] or (
                before_first_step and settings != changes.python_settings(model, self._module)
            ):
                given = given if plain_data.is_plain(given) else [*given[:-1], {}]
                replay = Replay(callback=index, hook=hook, arguments=given, attributes=attributes)
            if replay or flags != changes.trainable_flags(model):
                self.changes.append(Change(trainable=changes.trainable_flags(model), replay=replay))
                changes.refit_optimizer(model)

    def catch_up(self, known: list[Change]) -> None:
        """Make those of the changes that this worker has not made yet."""
        for change in known[len(self.changes) :]:
            if replay := change["replay"]:
                callback = self._callbacks[replay["callback"]]
                if self._attach(replay["callback"]) and replay["hook"] != "on_train_begin":
                    callback.on_train_begin({})
                vars(callback).update(copy.deepcopy(replay["attributes"]))
                before = changes.compilations(self._model)
                getattr(callback, replay["hook"])(*copy.deepcopy(replay["arguments"]))
                is_same = [*map(id, before)] == [*map(id, changes.compilations(self._model))]
                if is_same and replay["hook"] not in ("on_train_begin", "on_epoch_begin"):
                    raise InputError(
                        f"{type(callback).__name__} has compiled the model in {replay['hook']}, "
                        "but does not when that call is repeated, as on each worker and after a "
                        "restart; let it decide by its arguments and its plain attributes alone"
                    )
            changes.set_trainable_flags(self._model, change["trainable"])
            changes.refit_optimizer(self._model)
            self.changes.append(change)

    def remembered(self, but: Excluded = None) -> dict[str, Any]:
        """It lacks text that is as it was given, such as the path of a temporary folder."""
        own = ({} if but and but(each) else _plain_attributes(each) for each in self._callbacks)
        pairs = zip(own, self._texts, strict=True)
        return {
            "attributes": [
                {k: v for k, v in now.items() if not isinstance(v, str) or v is not given.get(k)}
                for now, given in pairs
            ],
            "variables": [variable.numpy() for variable in self._variables(but)],
            "changes": self.changes,
            "kinds": [type(callback).__name__ for callback in self._callbacks],
            "log_sizes": [os.path.getsize(each.filename) for each in self._open_logs()],
        }

    def _open_logs(self) -> list[Any]:
        logs = (each for each in self._callbacks if isinstance(each, _stock(each).CSVLogger))
        return [each for each in logs if os.path.isfile(each.filename)]

    def _variables(self, but: Excluded) -> list[Any]:
        """Those of their own, such as the averages of a callback that keeps some."""
        model = self._model
        slots = model.optimizer.variables if model.optimizer else ()
        theirs = {*map(id, [*model.variables, *(slots() if callable(slots) else slots)])}
        callbacks = (each for each in self._callbacks if not (but and but(each)))
        held = (value for each in callbacks for value in vars(each).values())
        lists = (
            v for v in held if isinstance(v, list | tuple | dict | keras.Variable | tf.Variable)
        )
        return [
            each
            for value in lists
            for each in keras.tree.flatten(value)
            if isinstance(each, keras.Variable | tf.Variable) and id(each) not in theirs
        ]

    def recall(
        self, kept: dict[str, Any], *, has_ended: bool = False, but: Excluded = None
    ) -> None:
        """After `on_train_begin`, which resets what a callback remembers, or with none at all."""
        kinds = kept.get("kinds") or [type(callback).__name__ for callback in self._callbacks]
        left = list(zip(kinds, kept["attributes"], strict=False))
        for callback in self._callbacks:  # a program may give the chief more than the others
            place = next((n for n, (k, _) in enumerate(left) if k == type(callback).__name__), None)
            if place is not None:
                vars(callback).update(left.pop(place)[1])
        if has_ended:
            return
        for log, size in zip(self._open_logs(), kept.get("log_sizes", []), strict=False):
            if size < os.path.getsize(log.filename):  # the rows of epochs that will be redone
                os.truncate(log.filename, size)
                log.append_header = not size
        variables, values = self._variables(but), [] if left else kept.get("variables", [])
        if values and len(values) != len(variables):
            raise InputError(
                f"the callbacks held {len(values)} variables, and after on_train_begin they hold "
                f"{len(variables)}; make them there or in the constructor"
            )
        for variable, value in zip(variables, values, strict=False):
            variable.assign(value)

    def _attach(self, index: int) -> bool:
        """Only where it is called, since some start writing at once. True the first time."""
        if index in self._begun:
            return False
        self._begun.add(index)
        callback = self._callbacks[index]
        callback.set_model(self._model)
        callback.set_params(dict(self._parameters))
        keras_internals.settle_monitor_direction(callback)
        return True


def only_writes(kind: type, library: ModuleType) -> bool:
    """Tell whether such a callback is known to record the training, and never to steer it."""
    stock = library.callbacks
    kinds = stock.CSVLogger, stock.TensorBoard, stock.RemoteMonitor, stock.History
    return kind in kinds or kind.__module__.partition(".")[0] in _TRACKERS


def _stock(callback: Any) -> Any:
    return keras_internals.library_of(callback).callbacks


def _has(callback: keras.callbacks.Callback, hook: str) -> bool:
    if "batch" in hook and _waits_for_epochs(callback):
        return False
    stock = _stock(callback).Callback
    names = (hook, _ALIASES.get(hook, hook))
    return any(
        getattr(getattr(callback, n), "__func__", None) is not getattr(stock, n) for n in names
    )


def _waits_for_epochs(callback: Any) -> bool:
    """Some well-known ones have batch hooks which their settings leave idle."""
    kind = type(callback)
    if kind is _stock(callback).ModelCheckpoint:
        return bool(callback.save_freq == "epoch")
    if kind is _stock(callback).TensorBoard:
        return callback.update_freq == "epoch" and not keras_internals.profiles(callback)
    return kind.__module__.startswith("mlflow.") and not getattr(callback, "log_every_n_steps", 1)


def _plain_attributes(callback: keras.callbacks.Callback) -> dict[str, Any]:
    # CSVLogger's attributes describe its open file, which does not outlive the process.
    values = {} if isinstance(callback, _stock(callback).CSVLogger) else vars(callback)
    if isinstance(callback, _stock(callback).TensorBoard):  # most of whose are about its writers
        values = {name: value for name, value in values.items() if name.endswith("_batch")}
    return {k: v for k, v in values.items() if k != "params" and plain_data.is_plain(v)}


def _check_monitor(callback: keras.callbacks.Callback, logs: dict[str, Any]) -> None:
    monitor = getattr(callback, "monitor", None)
    # Keras only warns, and the callback then never acts.
    if monitor and monitor not in logs and getattr(callback, "save_best_only", True):
        raise InputError(
            f"{type(callback).__name__} monitors {monitor}, but the logs have "
            f"{listed(logs)}; name one of those (val_ metrics need eval data)"
        )
