"""Lists the values that can be reached from a program's object, such as a hook or its data."""

import argparse
import collections
import functools
import pathlib
import sys
import traceback
import types
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.storage.marks import content_marks
from tfx_convoy.training import digests, function_internals, keras_internals
from tfx_convoy.training.frontends.program.state.holders import nested
from tfx_convoy.training.model import plain_data

_CONTAINERS = list, tuple, collections.deque
_SET_BY_KERAS = "model", "_model", "params", "monitor_op"
_NAMESPACES = argparse.Namespace, types.SimpleNamespace


class Variable(NamedTuple):
    variable: tf.Variable
    digest: str


class Name(NamedTuple):
    """One that a function's code uses."""

    text: str


class Digest(NamedTuple):
    """Stands for an array or a trace."""

    text: str


MODEL = Name("model")


class Reach:
    """It enters the program's own objects and functions, but those of libraries only for data."""

    def __init__(self, user_files: set[str], *, is_data: bool, but: Collection[Any] = ()) -> None:
        """The objects `but` are not entered. Each stands as `MODEL`."""
        self._user_files = user_files
        self._is_data = is_data
        self._left_out = {id(each) for each in but}
        self._seen: dict[int, Any] = {}

    def values(self, root: Any) -> Iterator[Any]:
        """Yield plain values and the classes of this module, always in the same order."""
        pending = [(root, False)]
        while pending:
            value, is_in_library = pending.pop()
            if value is None or isinstance(value, bool | int | float | str | bytes | Name | Digest):
                yield value
            elif id(value) in self._left_out:
                yield MODEL
            elif isinstance(value, keras.Variable | tf.Variable):
                if not self._is_data:  # where one is the state of some noise
                    variable = keras_internals.tf_variable(value)
                    yield Variable(variable, digests.of_array(variable.numpy()))
            elif id(value) not in self._seen:
                # Whether two of these are one object depends on chance, and must not count.
                if not (isinstance(value, tuple) or _is_array(value)):
                    self._seen[id(value)] = value
                try:
                    parts = self._parts_of(value)
                except Exception:  # What cannot be read may have changed, but is no cause to fail.
                    traceback.print_exc()
                    parts = [Digest(uuid.uuid4().hex)]
                if parts is None:
                    may_enter = self._is_data and not is_in_library
                    parts, is_in_library = [Name(type(value).__name__)], True
                    parts += _settings(value) if may_enter else []
                elif not isinstance(value, (*_CONTAINERS, dict)):
                    is_in_library = False
                pending += [(part, is_in_library) for part in reversed(parts)]

    def _parts_of(self, value: Any) -> list[Any] | None:
        """None for an object of a library's that we know nothing of."""
        if isinstance(value, _CONTAINERS):
            return [len(value), *value]
        if isinstance(value, dict):
            return [len(value), *(part for pair in list(value.items()) for part in pair)]
        if isinstance(value, set | frozenset):
            return sorted((each for each in value if isinstance(each, str | int | float)), key=repr)
        if isinstance(value, pathlib.PurePath | range):
            return [str(value)]
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            return list(tf.nest.flatten(value, expand_composites=True))
        # A hook may hold an array that is still on disk, and far larger than memory.
        if _is_array(value) and (self._is_data or _is_in_memory(value)):
            return self._of_array(value)
        return self._parts_of_code(value) or self._parts_of_instance(value)

    def _of_array(self, value: Any) -> list[Any]:
        if isinstance(value, tf.Tensor):
            if tf.is_symbolic_tensor(value) or value.dtype in (tf.resource, tf.variant):
                return []
        elif hasattr(value, "columns"):  # a table, whose columns have types of their own
            return [part for name in value.columns for part in (str(name), np.asarray(value[name]))]
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        if self._is_data and array.size and isinstance(first := array.flat[0], str | bytes):
            if array.size == 1:
                return [first]
            if content_marks([first]):  # type: ignore[list-item]
                return [*array.flat]
        return [Digest(digests.of_array(array))]

    def _parts_of_code(self, value: Any) -> list[Any] | None:
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.GeneratorType):
            code, frame = value.gi_code, value.gi_frame
            # Its other locals depend on how far it has been read ahead.
            given = [
                *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
                *code.co_freevars,
            ]
            if frame is None:
                return [Name("an ended generator")]
            return [*map(frame.f_locals.get, given), *self._used_by(code, frame.f_globals)]
        if isinstance(value, types.FunctionType):
            cells = [_content(cell) for cell in value.__closure__ or ()]
            used = self._used_by(value.__code__, value.__globals__)
            own = [value.__defaults__, value.__kwdefaults__, *used] if used else []
            return [Name(value.__qualname__), *own, *(cells if used or self._is_data else ())]
        if isinstance(value, tf.types.experimental.ConcreteFunction):
            called = function_internals.python_functions_in(value)
            return [Digest(digests.of_trace(value)), *called]
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return [value.python_function]
        return None

    def _used_by(self, code: types.CodeType, scope: dict[str, Any]) -> list[Any]:
        """The code of the program's own function, and the globals that it names."""
        if code.co_filename not in self._user_files:
            return []
        codes = list(nested(code))
        names = list(dict.fromkeys(name for each in codes for name in each.co_names))
        used = [scope[name] for name in names if name in scope]
        for module in (each for each in list(used) if self._is_own_module(each)):
            used += [vars(module)[name] for name in names if name in vars(module)]
        plain = [c for each in codes for c in each.co_consts if not isinstance(c, types.CodeType)]
        return [
            Digest(digests.of_parts(each.co_code for each in codes)),
            *map(Name, names),
            *plain,
            *used,
        ]

    def _is_own_module(self, value: Any) -> bool:
        return (
            isinstance(value, types.ModuleType) and vars(value).get("__file__") in self._user_files
        )

    def _parts_of_instance(self, value: Any) -> list[Any] | None:
        kind = value if isinstance(value, type) else type(value)
        name, library = Name(kind.__name__), keras_internals.library_of(value)
        own = [
            each for each in kind.__mro__ if self._is_own_module(sys.modules.get(each.__module__))
        ]
        members = [v for each in own for k, v in vars(each).items() if _is_member(k, v)]
        if isinstance(value, type | types.ModuleType):
            return [name, *members]
        if isinstance(value, library.layers.Layer | library.optimizers.Optimizer):
            built = value.variables if getattr(value, "built", True) else []
            return [name, *(built() if callable(built) else built)]
        if isinstance(value, library.callbacks.Callback):
            return [name, *members, *_other_attributes(value)]
        if own or isinstance(value, (*_NAMESPACES, tf.data.Dataset)):
            return [name, *members, *_attributes(value)]
        return None


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and not keras.backend.is_keras_tensor(value)


def _is_in_memory(array: Any) -> bool:
    is_plain = isinstance(array, np.ndarray | np.generic | tf.Tensor)
    return (is_plain and not isinstance(array, np.memmap)) or hasattr(array, "iloc")


def _is_member(name: str, value: Any) -> bool:
    return isinstance(value, types.FunctionType) or not name.startswith("_")


def _attributes(value: Any) -> list[Any]:
    """Those whose names begin with `_self_` are TensorFlow's bookkeeping."""
    found: Iterable[tuple[str, Any]] = getattr(value, "__dict__", {}).items()
    return [
        each for name, each in sorted(found, key=lambda x: x[0]) if not name.startswith("_self_")
    ]


def _settings(value: Any) -> list[Any]:
    """Of a library's object. Its private counters and tables are the state of its reading."""
    found = sorted(getattr(value, "__dict__", {}).items(), key=lambda pair: pair[0])
    return [each for name, each in found if not (name[0] == "_" and isinstance(each, int | dict))]


def _other_attributes(callback: Any) -> list[Any]:
    """A checkpoint has a callback's plain attributes, and Keras sets the rest of those left out."""
    is_stock = type(callback).__module__.startswith(("keras.", "tf_keras."))
    return [
        value
        for name, value in sorted(vars(callback).items(), key=lambda pair: pair[0])
        if not (name in _SET_BY_KERAS or plain_data.is_plain(value))
        and (callable(value) or not is_stock)
    ]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
