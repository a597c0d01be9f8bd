"""Keras callbacks. Their plain attributes are checkpointed."""

import os
from typing import Any

import keras

from tfx_convoy.errors import InputError, listed
from tfx_convoy.training import keras_internals
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.plain_data import Encoded

_NEVER_CALLED = [
    f"on_{moment}_{edge}"
    for moment in ("batch", "train_batch", "test", "test_batch")
    for edge in ("begin", "end")
]


class Callbacks:
    def __init__(self, callbacks: Any, model: keras.Model) -> None:
        if not isinstance(callbacks, list | tuple):
            raise InputError(f"callbacks_fn returned {type(callbacks).__name__}; return a list")
        self._callbacks = list(callbacks)
        self._model = model
        for callback in self._callbacks:
            _check(callback)
            callback.set_model(model)
            keras_internals.settle_monitor_direction(callback)

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def run_everywhere(self, *, is_chief: bool) -> None:
        """On a mesh a variable can change only if every worker changes it."""
        for callback in self._callbacks:
            if isinstance(callback, keras.callbacks.ModelCheckpoint) or getattr(
                callback, "restore_best_weights", False
            ):
                raise InputError(
                    f"{type(callback).__name__} would gather the whole model on one worker; with "
                    "keras-distribution, leave out ModelCheckpoint and restore_best_weights"
                )
            if isinstance(callback, keras.callbacks.CSVLogger) and not is_chief:
                callback.filename = os.devnull

    def begin_training(self, epochs: int, saved: Encoded | None) -> None:
        for callback in self._callbacks:
            if saved and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
            callback.set_params({"epochs": epochs, "steps": None, "verbose": 0})
            callback.on_train_begin({})
        if saved:  # afterwards, since on_train_begin resets what a callback remembers
            for callback, values in zip(self._callbacks, plain_data.decode(saved), strict=True):
                vars(callback).update(values)

    def state(self) -> Encoded:
        return plain_data.encode([_remembered(callback) for callback in self._callbacks])

    def begin_epoch(self, number: int) -> None:
        for callback in self._callbacks:
            callback.on_epoch_begin(number, {})

    def end_epoch(self, number: int, logs: dict[str, Any]) -> bool:
        """Return whether a callback wants training to end."""
        for callback in self._callbacks:
            monitor = getattr(callback, "monitor", None)
            # Keras only warns, and the callback then never acts.
            if monitor and monitor not in logs and getattr(callback, "save_best_only", True):
                raise InputError(
                    f"{type(callback).__name__} monitors {monitor}, but the logs have "
                    f"{listed(logs)}; name one of those (val_ metrics need eval data)"
                )
            callback.on_epoch_end(number, logs)
        return bool(self._model.stop_training)

    def end_training(self, logs: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_train_end(logs)


def _remembered(callback: keras.callbacks.Callback) -> dict[str, Any]:
    # CSVLogger's attributes describe its open file, which does not outlive the process.
    values = {} if isinstance(callback, keras.callbacks.CSVLogger) else vars(callback)
    return {k: v for k, v in values.items() if k != "params" and plain_data.is_plain(v)}


def _check(callback: Any) -> None:
    name, stock = type(callback).__name__, keras.callbacks
    if not isinstance(callback, stock.Callback):
        raise InputError(f"callbacks_fn returned a {name}, which is no Keras 3 callback")
    if isinstance(callback, stock.TensorBoard | stock.BackupAndRestore | stock.TerminateOnNaN):
        raise InputError(f"tfx-convoy does the work of {name} itself; remove it from callbacks_fn")
    if type(callback) is stock.ModelCheckpoint and callback.save_freq == "epoch":
        return
    for hook in _NEVER_CALLED:
        if getattr(getattr(callback, hook), "__func__", None) is not getattr(stock.Callback, hook):
            raise InputError(
                f"{name} has {hook}, but many steps run inside one call of the graph; use "
                "on_epoch_end, and --eval-every-steps to say how often it is called"
            )
