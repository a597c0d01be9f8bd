"""Turns the things that hooks have made into plain data and back. Nothing is pickled."""

import collections
import datetime
import functools
import io
import pathlib
import random
import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training.frontends.program.state.holders import (
    NAMESPACES,
    Holder,
    Walk,
    attributes_of,
    holder_of,
)

_BLANK = (list, dict, set, collections.OrderedDict, collections.Counter, *NAMESPACES)
_BLANK += (random.Random, np.random.RandomState)  # type: ignore[assignment]
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in (*_BLANK, int, float)}
_BITS = {x.__name__: x for x in (np.random.PCG64, np.random.MT19937, np.random.Philox)}
_VALUES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    tuple: (list, tuple),
    frozenset: (list, frozenset),
    bytes: (lambda x: [np.frombuffer(x, np.uint8)], lambda x: x[0].tobytes()),
    range: (lambda x: [x.start, x.stop, x.step], lambda x: range(*x)),
    complex: (lambda x: [x.real, x.imag], lambda x: complex(*x)),
    pathlib.PosixPath: (lambda x: [str(x)], lambda x: pathlib.Path(*x)),
    datetime.datetime: (lambda x: [x.isoformat()], lambda x: datetime.datetime.fromisoformat(*x)),
    datetime.timedelta: (
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
}
_VALUES_BY_NAME = {kind.__name__: ways for kind, ways in _VALUES.items()}


class LostError(Exception):
    """Something cannot be brought back. The argument names it."""


class Encoder:
    """A thing that the walk has found is named by its path. Any other is described once."""

    def __init__(self, walk: Walk) -> None:
        self.made: list[Any] = []
        self._walk, self._paths = walk, {id(thing): path for path, thing in walk.things.items()}
        self._numbers: dict[int, tuple[int, Any]] = {}

    def content(self, holder: Holder) -> Any:
        content = holder.read()
        if holder.mark:
            return (
                _of_array(content, self) if isinstance(content, np.ndarray) else self.value(content)
            )
        if isinstance(content, dict):
            return [self._items([*content]), self._items([*content.values()])]
        return self._items(content)

    def _items(self, items: list[Any]) -> Any:
        kinds = {*map(type, items)}
        if kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**63):
            return np.array(items)
        return [*map(self.value, items)]

    def value(self, thing: Any) -> Any:
        if type(thing) in (type(None), bool, int, float, str):
            return thing
        if type(thing) in _VALUES:
            return [type(thing).__name__, self._items(_VALUES[type(thing)][0](thing))]
        if isinstance(thing, np.generic):
            return ["scalar", _of_array(np.asarray(thing), self)]
        if id(thing) in self._paths:
            return ["found", self._paths[id(thing)]]
        if isinstance(thing, tf.Tensor) and not tf.is_symbolic_tensor(thing):
            return ["tensor", _of_array(np.asarray(thing), self)]
        if isinstance(thing, io.IOBase) and thing.closed:
            return None
        if id(thing) not in self._numbers:
            self._numbers[id(thing)] = (number := len(self.made)), thing
            self.made.append(None)
            self.made[number] = [self._blank(thing), self.content(_holder(thing))]
        return ["made", self._numbers[id(thing)][0]]

    def _blank(self, thing: Any) -> list[Any]:
        """Describe an empty thing of the same kind."""
        kind = type(thing)
        if kind in _BLANK:
            return ["blank", kind.__name__]
        if kind is collections.deque:
            return ["deque", thing.maxlen]
        if kind is collections.defaultdict and thing.default_factory in _BY_NAME.values():
            return ["defaultdict", thing.default_factory.__name__]
        if kind is np.random.Generator and type(thing.bit_generator) in _BITS.values():
            return ["generator", type(thing.bit_generator).__name__]
        if kind is np.ndarray and thing.flags.writeable:
            return ["array", thing.shape, str(thing.dtype)]
        if isinstance(thing, keras.Variable | tf.Variable):
            name = "keras" if isinstance(thing, keras.Variable) else "tensorflow"
            return [name, tuple(thing.shape), tf.as_dtype(thing.dtype).name, thing.trainable]
        is_plain = all(each is object or self._walk.is_own(each) for each in kind.__mro__)
        if is_plain and "<locals>" not in kind.__qualname__ and kind is not object:
            return ["own", kind.__module__, kind.__qualname__]
        raise LostError(f"a new {kind.__name__}")


def _holder(thing: Any) -> Holder:
    if isinstance(thing, np.ndarray):
        return Holder(lambda: thing, functools.partial(np.copyto, thing), int)
    return holder_of(thing) or attributes_of(thing)


def _of_array(array: Any, encoder: Encoder) -> list[Any]:
    if array.dtype.names:
        raise LostError("an array of records")
    if array.dtype.hasobject:
        return ["objects", array.shape, [*map(encoder.value, array.flat)]]
    return ["numbers", array.shape, str(array.dtype), np.frombuffer(array.tobytes(), np.uint8)]


class Decoder:
    def __init__(self, walk: Walk, made: list[Any]) -> None:
        self._walk, self._made, self._things = walk, made, dict[int, Any]()

    def content(self, holder: Holder, content: Any) -> Any:
        if holder.mark:
            return self.value(content)
        if isinstance(holder.read(), dict):
            return dict(zip(*map(self._items, content), strict=True))
        return self._items(content)

    def _items(self, items: Any) -> list[Any]:
        return items.tolist() if isinstance(items, np.ndarray) else [*map(self.value, items)]

    def value(self, coded: Any) -> Any:
        match coded:
            case ["found", path] if path in self._walk.things:
                return self._walk.things[path]
            case ["found", path]:
                raise LostError(path)
            case ["made", number]:
                if number not in self._things:
                    blank, content = self._made[number]
                    holder = _holder(self._things.setdefault(number, self._blank(blank)))
                    assert holder.write
                    holder.write(self.content(holder, content))
                return self._things[number]
            case ["numbers", shape, dtype, content]:
                return np.frombuffer(content.tobytes(), dtype).reshape(shape).copy()
            case ["objects", shape, items]:
                return np.fromiter(map(self.value, items), object).reshape(shape)
            case ["scalar", array]:
                return self.value(array)[()]
            case ["tensor", array]:
                return tf.constant(self.value(array))
            case [kind, items]:
                return _VALUES_BY_NAME[kind][1](self._items(items))
        return coded

    def _blank(self, described: list[Any]) -> Any:
        match described:
            case ["blank", name]:
                return _BY_NAME[name]()
            case ["deque", most]:
                return collections.deque(maxlen=most)
            case ["defaultdict", name]:
                return collections.defaultdict(_BY_NAME[name])
            case ["generator", name]:
                return np.random.Generator(_BITS[name](0))
            case ["array", shape, dtype]:
                return np.empty(shape, dtype)
            case ["keras" | "tensorflow" as library, shape, dtype, trainable]:
                make = keras.Variable if library == "keras" else tf.Variable
                return make(tf.zeros(shape, dtype), dtype=dtype, trainable=trainable)
        _, module, name = described
        kind = functools.reduce(
            lambda x, y: getattr(x, y, None), name.split("."), sys.modules.get(module)
        )
        if not (isinstance(kind, type) and self._walk.is_own(kind)):
            raise LostError(f"an object of the class {name}")
        return object.__new__(kind)
