"""Finds out whether the Python that makes batches has a state, such as a random generator."""

import copy
import random
import zlib
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.run import rundir
from tfx_convoy.training.frontends.program import seeding
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.state.baseline import named
from tfx_convoy.training.frontends.program.state.holders import (
    SCALARS,
    Holder,
    Walk,
    crc,
    holder_of,
    is_same,
)
from tfx_convoy.training.inputs.feed import Change, Guard

# It looks before and after each round, so of anything larger it sees only a sample.
_MOST_ITEMS, _MOST_BYTES = 1000, 1 << 16
_GLOBAL = {"random": random, "np.random": np.random}


class StateGuard(Guard):
    def __init__(self, session: Session, roots: list[Any]) -> None:
        self._session, self._user_files, self._roots = session, session.job.module.paths, roots
        self._note = f"{rundir.FITS}/{session.fits:06d}/data-has-state"
        is_noted = session.is_chief and session.run.exists(self._note)
        self.has_state = bool(session.workers.broadcast(np.array(is_noted)))
        self._watched: dict[str, tuple[Holder, Any]] = {}
        self._seen: dict[str, tuple[Any, Any]] = {}
        """For each, it has what a look shows, and the content to go back to."""
        self._checksum = 0

    def begin(self, *, after_hooks: bool) -> int:
        if after_hooks or self._changed():
            walk = Walk(self._user_files, most=_MOST_ITEMS)
            walk.add("data", self._roots)
            own = {path: (each, walk.things.get(path)) for path, each in walk.holders.items()}
            own = {path: each for path, each in own.items() if not _is_weight(each[1])}
            self._watched = own | {k: (x, v) for k, v in _GLOBAL.items() if (x := holder_of(v))}
            self._watched["the state of tf.random"] = Holder(list, None, seeding.draws), None
            self._seen = {path: (_look(*x), _kept(*x)) for path, x in self._watched.items()}
            facts = [_comparable(self._seen[path][0]) for path in own]
            self._checksum = zlib.crc32(repr(facts).encode(errors="replace"))
        return self._checksum

    def change(self) -> Change | None:
        changed = self._changed()
        lasting = [x for x in changed if not self._watched[x][0].write or self._seen[x][1] is None]
        return Change(named((lasting or changed)[0]), not lasting) if changed else None

    def undo(self) -> None:
        for path in self._changed():
            if write := self._watched[path][0].write:
                write(self._seen[path][1])

    def start_over(self) -> NoReturn:
        if self._session.is_chief:
            self._session.run.write(self._note, b"")
        self._session.start_over()

    def _changed(self) -> list[str]:
        looks = {path: _look(*each) for path, each in self._watched.items()}
        return [path for path, look in looks.items() if not is_same(self._seen[path][0], look)]


def _is_weight(thing: Any) -> bool:
    """The step may change one meanwhile, and does so on all workers. A seed's state is none."""
    is_variable = isinstance(thing, keras.Variable | tf.Variable)
    return is_variable and not (tf.as_dtype(thing.dtype).is_integer and len(thing.shape) == 1)


def _look(holder: Holder, thing: Any) -> list[Any]:
    if isinstance(thing, np.ndarray):
        return [crc(thing.flat[:: max(1, thing.nbytes // _MOST_BYTES) | 1])]
    if hasattr(thing, "iloc"):
        return [len(thing), crc(thing.iloc[:: max(1, len(thing) // 64)].to_numpy())]
    if holder.mark:
        return [repr(holder.mark())]
    if isinstance(thing, list | dict | set) and len(thing) > _MOST_ITEMS:
        sample = thing[:: len(thing) // _MOST_ITEMS] if isinstance(thing, list) else []
        return [len(thing), *sample]
    content = holder.read()
    return [*content, *content.values()] if isinstance(content, dict) else list(content)


def _kept(holder: Holder, thing: Any) -> Any:
    """Return None for what cannot be set back."""
    if isinstance(thing, keras.Variable | tf.Variable):
        return None
    if isinstance(thing, np.ndarray):
        return thing.copy() if thing.nbytes <= 256 * _MOST_BYTES else None
    return copy.deepcopy(holder.read()) if holder.mark else holder.read()


def _comparable(look: list[Any]) -> list[Any]:
    """Return what two workers can compare of it."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [*map(plain, value[:_MOST_ITEMS])]
        return value if type(value) in SCALARS or isinstance(value, np.generic) else None

    return [*map(plain, look)]
