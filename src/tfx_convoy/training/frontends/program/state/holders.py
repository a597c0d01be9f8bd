"""Finds each mutable thing that a program's hooks or data can reach, and reads and writes it.

A thing is known by the path on which it is first found, which is the same after a restart.
"""

import argparse
import collections
import contextlib
import functools
import io
import random
import sys
import types
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training import digests, keras_internals
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.callbacks import only_writes

SCALARS = frozenset({type(None), bool, int, float, str, bytes})
NAMESPACES = types.SimpleNamespace, argparse.Namespace
_SET_BY_KERAS = {"model", "_model", "params", "monitor_op", "validation_data", "history", "built"}
_SET_BY_KERAS |= {"stop_training", "stop_evaluating", "stop_predicting"}
_Children = Iterable[tuple[Any, Any]]


@dataclass(frozen=True)
class Holder:
    """Its content is a dict or a list of other things, or else one value."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None
    mark: Callable[[], Any] | None = None
    """One value has this, which changes with it and is small."""


def holder_of(thing: Any) -> Holder | None:
    """Return one for a container, an array, a variable or a random generator."""
    if isinstance(thing, dict):
        return Holder(lambda: dict(thing), functools.partial(_refill, thing, thing.update))
    if isinstance(thing, list | collections.deque):
        return Holder(lambda: list(thing), functools.partial(_refill, thing, thing.extend))
    if isinstance(thing, set):
        return Holder(lambda: list(thing), functools.partial(_refill, thing, thing.update))
    if isinstance(thing, np.ndarray) and thing.flags.writeable and not isinstance(thing, np.memmap):
        return Holder(lambda: thing, functools.partial(np.copyto, thing), lambda: crc(thing))
    if isinstance(thing, keras.Variable | tf.Variable):
        return Holder(lambda: np.asarray(thing.numpy()), thing.assign, lambda: crc(thing.numpy()))
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator
        return _of_state(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if isinstance(thing, np.random.RandomState) or thing is np.random:
        return _of_state(thing.get_state, thing.set_state)
    if type(thing) is random.Random or thing is random:
        return _of_state(thing.getstate, thing.setstate)
    return None


def crc(value: Any) -> int:
    array = np.asarray(value)
    if array.dtype.hasobject:
        return zlib.crc32(digests.of_array(array).encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _refill(container: Any, fill: Callable[[Any], None], content: Any) -> None:
    container.clear()
    fill(content)


def _of_state(read: Callable[[], Any], write: Callable[[Any], None]) -> Holder:
    def mark() -> int:
        leaves = tf.nest.flatten(state) if isinstance(state := read(), dict) else state
        return hash(tuple(crc(x) if isinstance(x, np.ndarray) else x or 0 for x in leaves))

    return Holder(read, write, mark)


def attributes_of(
    thing: Any, counts: Callable[[str, Any], bool] = lambda *_: True, *, removes: bool = True
) -> Holder:
    """An attribute that does not count is neither read nor written."""
    slots = [name for kind in type(thing).__mro__ for name in vars(kind).get("__slots__", ())]
    own = type if isinstance(thing, type) else object

    def read() -> dict[str, Any]:
        found = dict(getattr(thing, "__dict__", {}))
        found |= {x: getattr(thing, x) for x in slots if x[:2] != "__" and hasattr(thing, x)}
        return {name: value for name, value in found.items() if counts(name, value)}

    def write(content: dict[str, Any]) -> None:
        now, every = read(), getattr(thing, "__dict__", {})
        for name in now.keys() - content.keys() if removes else ():
            own.__delattr__(thing, name)
        for name in content.keys() - (every.keys() - now.keys()):
            if now.get(name, now) is not content[name]:
                own.__setattr__(thing, name, content[name])

    return Holder(read, write)


def _global(scope: dict[str, Any], name: str) -> Holder:
    def write(content: dict[str, Any]) -> None:
        scope.update(content) if content else scope.pop(name, None)

    return Holder(lambda: {name: scope[name]} if name in scope else {}, write)


def _cell(cell: types.CellType, name: str) -> Holder:
    def read() -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # It is empty.
            return {name: cell.cell_contents}
        return {}

    return Holder(read, lambda content: setattr(cell, "cell_contents", content.get(name)))


def _place_in(file: Any) -> Any:
    """Only reading counts. A file that does not tell its place counts as changed."""
    try:
        return None if file.closed or file.writable() else file.tell()
    except OSError:
        return uuid.uuid4().hex


def _mark_of_iterator(iterator: Any) -> Any:
    """One that does not show its place counts as changed."""

    def shallow(values: Iterable[Any]) -> list[Any]:
        return [each if type(each) in SCALARS else type(each).__name__ for each in values]

    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return frame and (frame.f_lasti, shallow(frame.f_locals.values()))
    if type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__"):
        return iterator.__length_hint__()
    return uuid.uuid4().hex


class Walk:
    """It enters the program's own objects and functions, and a library's only by one step."""

    def __init__(
        self, user_files: set[str], *, trained: Any = None, most: int = sys.maxsize
    ) -> None:
        """It leaves out the variables of the `trained` model, and what a longer list holds."""
        self.things: dict[str, Any] = {}
        self.holders: dict[str, Holder] = {}
        self._user_files, self._most, self._seen = user_files, most, set[Any]()
        layers = keras_internals.layers_of(trained) if trained else []
        self._trained = {*map(id, [*layers, getattr(trained, "optimizer", None)])}

    def add(self, path: str, root: Any) -> None:
        pending = collections.deque([(path, root, False)])
        while pending:
            path, thing, is_in_library = pending.popleft()
            if type(thing) in SCALARS or id(thing) in self._seen:
                continue
            self._seen.add(id(thing))
            self.things[path] = thing
            is_foreign = (found := self._enter(path, thing)) is None
            if found is None:
                found = () if is_in_library else self._enter_foreign(path, thing)
            is_inside = is_foreign or (is_in_library and bool(holder_of(thing)))
            pending += ((_joined(path, key), child, is_inside) for key, child in found)

    def is_own(self, kind: type) -> bool:
        return any(self._is_own_module(sys.modules.get(each.__module__)) for each in kind.__mro__)

    def _is_own_module(self, value: Any) -> bool:
        return isinstance(value, types.ModuleType) and self._is_own_scope(vars(value))

    def _is_own_scope(self, scope: dict[str, Any]) -> bool:
        return scope.get("__file__") in self._user_files

    def _hold(self, path: str, holder: Holder) -> list[tuple[Any, Any]]:
        self.holders[path] = holder
        return [] if holder.mark else self._children(holder.read())

    def _children(self, content: Any) -> list[tuple[Any, Any]]:
        values = content.values() if isinstance(content, dict) else content
        if len(content) > self._most or SCALARS.issuperset(map(type, values)):
            return []
        if not isinstance(content, dict):
            return [*enumerate(content)]
        pairs = enumerate(content.items())
        return [(key if type(key) in SCALARS else n, value) for n, (key, value) in pairs]

    def _enter(self, path: str, thing: Any) -> _Children | None:
        """Return None for an object of a library's that is of no known kind."""
        if not isinstance(thing, types.ModuleType) and (holder := holder_of(thing)):
            return self._hold(path, holder)
        if isinstance(thing, tuple):
            return self._children(thing)
        if isinstance(thing, types.MethodType):
            return {"self": thing.__self__, "function": thing.__func__}.items()
        if isinstance(thing, functools.partial):
            return enumerate([thing.func, *thing.args, *thing.keywords.values()])
        if isinstance(thing, staticmethod | classmethod | property):
            return enumerate(getattr(thing, x, None) for x in ("__func__", "fget", "fset"))
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            return [("function", thing.python_function)]
        if isinstance(thing, types.FunctionType):
            return self._enter_function(path, thing)
        if isinstance(thing, type):
            if not self._is_own_module(sys.modules.get(thing.__module__)):
                return ()
            members = {k: v for k, v in vars(thing).items() if k[:2] == "__" and callable(v)}
            public = attributes_of(thing, lambda name, _: not name.startswith(("__", "_abc")))
            return [*self._hold(path, public), *members.items(), *enumerate(thing.__bases__)]
        return self._enter_instance(path, thing)

    def _enter_instance(self, path: str, thing: Any) -> _Children | None:
        library, is_own = keras_internals.library_of(thing), self.is_own(type(thing))
        kind = [("class", type(thing))]
        parts = library.layers.Layer, library.optimizers.Optimizer, library.metrics.Metric
        if isinstance(thing, parts):
            return self._enter_keras(path, thing, is_own=is_own)
        if isinstance(thing, library.callbacks.Callback) and not is_own:  # It has its own saving.
            pairs = vars(thing).items()
            return [(k, v) for k, v in pairs if callable(v) and k not in _SET_BY_KERAS]
        if isinstance(thing, library.callbacks.Callback):
            writes = any(only_writes(each, library) for each in type(thing).__mro__)

            def counts(name: str, value: Any) -> bool:
                is_theirs = name in _SET_BY_KERAS - {"history", "validation_data", "built"}
                return not is_theirs and (not writes or plain_data.is_plain(value))

            return [*self._hold(path, attributes_of(thing, counts, removes=not writes)), *kind]
        if is_own or isinstance(thing, NAMESPACES):
            return [*self._hold(path, attributes_of(thing)), *kind]
        if isinstance(thing, tf.random.Generator):
            return [("state", thing.state)]
        return () if isinstance(thing, types.ModuleType | tf.Tensor | tf.data.Dataset) else None

    def _enter_keras(self, path: str, thing: Any, *, is_own: bool) -> _Children:
        """Tracing leaves tensors in a layer's attributes, so only plain ones count."""

        def counts(name: str, value: Any) -> bool:
            is_public = name[0] != "_" and name not in _SET_BY_KERAS
            return is_public and (type(value) in SCALARS or isinstance(value, np.generic))

        self._hold(path, attributes_of(thing, counts, removes=False))
        public = {k: v for k, v in vars(thing).items() if k[0] != "_" and k not in _SET_BY_KERAS}
        kinds = keras.Variable, tf.Variable, np.ndarray, list, collections.deque
        found = [(k, v) for k, v in public.items() if is_own and isinstance(v, kinds)]
        if isinstance(thing, keras_internals.library_of(thing).layers.Layer):
            found += enumerate(keras_internals.layers_of(thing))
        if id(thing) not in self._trained:
            listed = functools.partial(keras_internals.variables_of, thing)
            found += [
                (f"variable {n}", x) for n, x in self._hold(f"{path}.*", Holder(listed, None))
            ]
        return found

    def _enter_foreign(self, path: str, thing: Any) -> _Children:
        if isinstance(thing, io.IOBase):
            self._hold(path, Holder(list, None, functools.partial(_place_in, thing)))
        elif hasattr(thing, "iloc"):  # It is a table of pandas.
            self._hold(path, Holder(list, None, lambda: crc(thing.to_numpy())))
        elif isinstance(thing, Iterator):
            self._hold(path, Holder(list, None, functools.partial(_mark_of_iterator, thing)))
        elif hasattr(thing, "__dict__") and not hasattr(thing, "write"):
            return self._hold(path, attributes_of(thing, lambda name, _: name[0] != "_"))
        return ()

    def _enter_function(self, path: str, function: types.FunctionType) -> _Children:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not self._is_own_scope(scope):  # It may be a decorator's wrapper.
            held = (
                pair for name, cell in cells.items() for pair in _cell(cell, name).read().items()
            )
            return [(k, v) for k, v in held if isinstance(v, types.FunctionType | types.MethodType)]
        found: list[Any] = [*enumerate([*(function.__defaults__ or ()), function.__kwdefaults__])]
        for name, cell in cells.items():
            if self._is_new(id(cell)):
                found += self._hold(f"{path}.{name}=", _cell(cell, name))
        names, scopes = dict.fromkeys(x for each in nested(code) for x in each.co_names), [scope]
        scopes += [vars(scope[name]) for name in names if self._is_own_module(scope.get(name))]
        for each, name in ((each, name) for each in scopes for name in names):
            if self._is_new((id(each), name)):
                key = f"{each['__name__']}:{name}"
                found += [(key, x) for _, x in self._hold(f"{key}=", _global(each, name))]
        return found

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


def _joined(path: str, key: Any) -> str:
    """A global has the same path from whichever function it is reached."""
    is_global = isinstance(key, str) and key.partition(":")[0] in sys.modules and ":" in key
    return key if is_global else f"{path}.{key}"


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from nested(each)


def is_same(old: Collection[Any], new: Collection[Any]) -> bool:
    """Compare two contents, without looking into the things in them."""
    if len(old) != len(new):
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return is_same([*old], [*new]) and is_same([*old.values()], [*new.values()])
    return all(a is b or is_equal(a, b) for a, b in zip(old, new, strict=True))


def is_equal(old: Any, new: Any) -> bool:
    is_scalar = type(old) in SCALARS or isinstance(old, np.generic)
    return old is new or (type(old) is type(new) and is_scalar and bool(old == new))
