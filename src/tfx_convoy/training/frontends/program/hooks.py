"""Sorts the callbacks that a program has given to `fit`. They run on every worker."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.loop.hooks import Hooks
from tfx_convoy.training.model.callbacks import Callbacks, without
from tfx_convoy.training.step.state import State


def verbosity(given: dict[str, Any]) -> Any:
    return 1 if given["verbose"] == "auto" else given["verbose"]


def of_fit(
    session: Session, state: State, given: dict[str, Any], rebuild: Callable[[], None]
) -> tuple[Hooks, list[Any]]:
    """Return the hooks, whose last watcher is the History, and the program's own callbacks."""
    stock = keras_internals.library_of(state.model).callbacks
    listed = tf.nest.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
    listed = without(listed, ["BackupAndRestore"], session.agent.notice)
    bars = [each for each in listed if isinstance(each, stock.ProgbarLogger)]
    if verbosity(given) and not bars:
        bars = [stock.ProgbarLogger(**{} if stock is keras.callbacks else {"count_mode": "steps"})]
    own = [each for each in listed if not isinstance(each, stock.ProgbarLogger)]
    callbacks = Callbacks(list(own), state.model, session.module, is_strict=False)
    if not session.is_chief:
        callbacks.silence()
    watchers = [*(bars if session.is_chief else ()), stock.History()]
    return Hooks(
        callbacks, state, session.workers, session.agent, True, rebuild, watchers=watchers
    ), own
