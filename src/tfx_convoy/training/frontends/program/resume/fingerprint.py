"""What makes two fits the same: their arguments, initial state, traced step and data.

Most parts are compared before any hook runs. The traced step is known only at the first batch, and
a generator's batches only after the replay. Hooks have run by then, so if those differ, the workers
set the record aside and have the agent start the program again.
"""

import os
import re
import sys
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.config import secrecy
from tfx_convoy.storage.marks import content_marks
from tfx_convoy.training import digests, keras_internals
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program import adapted
from tfx_convoy.training.frontends.program.resume.reachable import MODEL, Name, Reach, Variable
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.model import changes, plain_data
from tfx_convoy.training.model.callbacks import only_writes

Parts = dict[str, str | int]
"""A digest of each part, by the name that a message gives it."""

STEP = "traced step"
SOURCE, STATISTICS = "source of the data", "adapted statistics"
"""A stream is judged by its batches. If those differ, its source tells whether it is noise."""
_DATA = "x", "y", "sample_weight"
_NO_ARGUMENTS = *_DATA, "validation_data", "self", "callbacks", "verbose"
_PLACE_OR_TIME = re.compile(r"/|\.[a-zA-Z]\w*$|\d{4}|\d\d[:_-]\d\d")
_SHORTEST_SECRET = 6  # that is looked for inside a longer text
_STARTED = time.time(), time.monotonic()


def differing(saved: Parts, now: Parts) -> list[str]:
    """The parts that show another fit. One that either lacks is not known yet, or was not then."""
    names = (name for name in now if name not in (SOURCE, STATISTICS))
    return [name for name in names if saved.get(name, now[name]) != now[name]]


def is_array_like(data: Any) -> bool:
    return data is None or hasattr(data, "shape") or isinstance(data, list | tuple | dict)


class Fingerprint:
    """Only the chief's parts count, and it tells the others. All must make the same calls."""

    def __init__(
        self, session: Session, model: Any, given: dict[str, Any], callbacks: list[Any]
    ) -> None:
        """Make it before any hook has run. `given` are fit's arguments."""
        self.parts: Parts = {}
        self._session, self._model = session, model
        self._callbacks = [
            each
            for each in callbacks
            if not only_writes(type(each), keras_internals.library_of(each))
        ]
        self._counted: set[int] = set()
        self._secrets = secrecy.known_secrets(sys.argv, os.environ)
        self._share(self._at_the_call(given) if session.is_chief else {})

    def add_first_step(self, variables: list[tf.Variable], first_batch: int | None) -> None:
        """Add what the first trace has built or found, and the first batch's checksum if given."""
        parts: Parts = {} if first_batch is None else {"first batch": first_batch}
        if self._session.is_chief:
            self._counted |= {
                keras_internals.key_of(each)
                for each in keras_internals.variables_of(self._model.optimizer)
            }
            parts["state at the first step"] = self._of_new(variables)
        self._share(parts)

    def _share(self, own: Parts) -> None:
        self._session.agent.enter("waiting")
        sent = broadcast_bytes(self._session.workers, plain_data.to_bytes(own))
        self.parts |= plain_data.from_bytes(sent)

    def _at_the_call(self, given: dict[str, Any]) -> Parts:
        self._session.agent.enter("restoring")
        model, statistics = self._model, adapted.statistics(self._model)
        layers = keras_internals.layers_of(model)
        self._counted |= {keras_internals.key_of(each) for each in statistics}
        owners = [*layers, model.optimizer, *keras.tree.flatten(model.loss)]
        pairs = (pair for owner in owners for pair in getattr(owner, "__dict__", {}).items())
        held = [value for name, value in pairs if name[0] != "_"]  # Keras 2 has counters there.
        variables = [
            variable for owner in owners for variable in keras_internals.variables_of(owner)
        ]
        variables += [keras_internals.tf_variable(each) for each in held if _is_variable(each)]
        arguments = {name: value for name, value in given.items() if name not in _NO_ARGUMENTS}
        plain = list(
            Reach(set(), is_data=False).values([arguments, int(model.steps_per_execution or 1)])
        )
        return {
            "settings": _settings_of(model, given["epochs"]),
            "initial state": self._of_new(variables),
            "arguments": digests.of_parts(plain),
            "callbacks": digests.of_parts(self._of_callbacks()),
            "data" if is_array_like(given["x"]) else SOURCE: digest_of_data(
                self._session, [given[k] for k in _DATA]
            ),
            "validation data": digest_of_data(self._session, given["validation_data"]),
            STATISTICS: digests.of_parts(digests.of_array(each.numpy()) for each in statistics),
        }

    def _of_new(self, variables: list[tf.Variable]) -> str:
        """Each counts once, when it is first seen, since a hook may change it afterwards."""
        metrics = (
            variable
            for metric in self._model.metrics
            for variable in keras_internals.variables_of(metric)
        )
        self._counted |= {
            keras_internals.key_of(each) for each in metrics
        }  # which each epoch resets
        new = {
            keras_internals.key_of(each): each
            for each in variables
            if keras_internals.key_of(each) not in self._counted
        }
        self._counted |= new.keys()
        return digests.of_parts(digests.of_array(each.numpy()) for each in new.values())

    def _reach(self, value: Any) -> list[Any]:
        own = [*keras_internals.layers_of(self._model), self._model.optimizer]
        return list(Reach(self._session.job.module.paths, is_data=False, but=own).values(value))

    def _of_callbacks(self) -> Iterator[Any]:
        """One that cannot reach the model only watches, and may differ without harm."""
        for callback in self._callbacks:
            reached, stock = self._reach(callback), keras_internals.library_of(callback).callbacks
            variables = [each.variable for each in reached if isinstance(each, Variable)]
            self._counted |= {keras_internals.key_of(each) for each in variables}
            bases = {*type(callback).__mro__} - {stock.Callback, stock.LambdaCallback, object}
            is_foreign = any(not self._is_own(base) for base in bases)
            if is_foreign or variables or any(isinstance(v, Name) and v == MODEL for v in reached):
                own = {k: v for k, v in vars(callback).items() if k != "params"}
                plain = [v for _, v in sorted(own.items()) if plain_data.is_plain(v)]
                for value in [*reached, *self._reach(plain)]:
                    if not (_is_place_or_time(value) or _is_secret(value, self._secrets)):
                        yield value.digest if isinstance(value, Variable) else value

    def _is_own(self, kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return file in self._session.job.module.paths


def digest_of_data(session: Session, data: Any) -> str:
    """A text that names a file stands for the file's content, wherever that lies."""
    values = list(Reach(session.job.module.paths, is_data=True).values(data))
    values = [os.fsdecode(each) if isinstance(each, bytes) else each for each in values]
    marks = content_marks(dict.fromkeys(each for each in values if isinstance(each, str)))
    scratch, secrets = (
        session.assignment.scratch_folder,
        secrecy.known_secrets(sys.argv, os.environ),
    )
    values = [each for each in values if not _is_secret(each, secrets)]
    named = (marks.get(each, each) if isinstance(each, str) else each for each in values)
    return digests.of_parts(v for v in named if not (isinstance(v, str) and scratch in v))


def _is_secret(value: Any, secrets: Iterable[str]) -> bool:
    """A secret may be rotated, and not even its digest is stored."""
    return isinstance(value, str) and any(
        each == value or (len(each) >= _SHORTEST_SECRET and each in value) for each in secrets
    )


def _is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


def _is_place_or_time(value: Any) -> bool:
    """Whether it only says where a callback writes, or when the program has started."""
    if isinstance(value, str):
        return bool(_PLACE_OR_TIME.search(value))
    if isinstance(value, float | int) and value > 1:
        clocks = zip(_STARTED, (time.time(), time.monotonic()), strict=True)
        is_reading = [first <= value <= last for first, last in clocks]
        return is_reading[0] or (is_reading[1] and value != round(value, 3))
    return False


def _settings_of(model: Any, epochs: int) -> int:
    """A checksum of the plain numbers in the model, which are known before it is traced."""
    numbers = [
        value for value in changes.python_values(model, []) if type(value[1]) in (int, float)
    ]
    rate = getattr(model.optimizer, "learning_rate", None)
    rate = float(np.asarray(rate)) if hasattr(rate, "numpy") else None
    return zlib.crc32(repr([numbers, rate, epochs, adapted.vocabularies(model)]).encode())
