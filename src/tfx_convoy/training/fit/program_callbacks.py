"""The callbacks that a program has given to `fit`. They run on every worker."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.hooks import Hooks
from tfx_convoy.training.model.callbacks import TRAIN_BATCH_HOOKS, Callbacks, without
from tfx_convoy.training.step.state import State

TRAIN_HOOKS = (
    "on_train_begin",
    "on_epoch_begin",
    *TRAIN_BATCH_HOOKS,
    "on_epoch_end",
    "on_train_end",
)


class ProgramCallbacks:
    def __init__(
        self, session: Session, state: State, given: Any, verbose: Any, rebuild: Callable[[], None]
    ) -> None:
        """`given` and `verbose` are fit's arguments."""
        self._session, self._model = session, state.model
        self._verbose = 1 if verbose == "auto" else verbose
        library = keras_internals.library_of(state.model)
        listed = tf.nest.flatten(getattr(given, "callbacks", given) or [])
        listed = without(listed, ["BackupAndRestore"], session.agent.notice)
        # A progress bar changes nothing, so its hooks need no exchange.
        bar = library.callbacks.ProgbarLogger
        bars = [each for each in listed if isinstance(each, bar)]
        if self._verbose and not bars:
            bars = [bar() if library is keras else bar(count_mode="steps")]
        self._bars = bars if session.is_chief else []
        others = [each for each in listed if not isinstance(each, bar)]
        self.listed = list(others)
        self.callbacks = Callbacks(others, state.model, session.module, is_strict=False)
        if not session.is_chief:
            self.callbacks.silence()
        self.hooks = Hooks(
            self.callbacks,
            state,
            session.workers,
            session.agent,
            is_caller=True,
            calling_back=contextlib.nullcontext,
            rebuild=rebuild,
        )

    def prepare(self, parameters: dict[str, Any], *, resuming: bool) -> None:
        """An exchange, since a program may give only the chief a callback."""
        parameters = parameters | {"verbose": self._verbose}
        for bar in self._bars:
            bar.set_model(self._model)
            bar.set_params(parameters)
        self.callbacks.prepare(parameters, resuming=resuming)
        own = [bool(self.callbacks.having(hook)) for hook in TRAIN_HOOKS]
        counts = self._session.workers.sum(np.array(own, np.int64))
        self._wanted = {hook for hook, count in zip(TRAIN_HOOKS, counts, strict=True) if count}

    def call(self, hook: str, *arguments: Any, before_first_step: bool = False) -> None:
        if hook in self._wanted:
            stop = self.hooks.call(hook, *arguments, before_first_step=before_first_step)
            self._model.stop_training = stop
            self._session.devices.mirrors.refresh()
        elif hook not in TRAIN_HOOKS:  # each worker validates alone
            self.callbacks.call(hook, *arguments)
        self.show(hook, *arguments)

    def paths(self) -> list[str]:
        """Where Keras's own are told to save the model."""
        saver = keras_internals.library_of(self._model).callbacks.ModelCheckpoint
        return [os.path.abspath(each.filepath) for each in self.listed if isinstance(each, saver)]

    def show(self, hook: str, *arguments: Any) -> None:
        for bar in self._bars:
            getattr(bar, hook)(*arguments)
