"""Keeps the loop's graph, as TensorFlow has optimized it, for the workers that come after a fault.

A graph takes tensors and Python functions from outside. It is kept only if each of those is in a
list that every worker makes alike, without tracing the loop, and it names them by their places.
"""

import contextlib
import functools
import hashlib
import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.training import function_internals, graphs
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.step.devices import Devices, Lane

Loops = Mapping[Lane, Any]


class KeptLoop:
    """For a worker with one lane, on a CPU. Without a folder, it keeps nothing."""

    def __init__(
        self,
        folder: str | None,
        devices: Devices,
        workers: Reducer,
        tensors: Sequence[Any],
        functions: Sequence[Callable[..., Any]],
    ) -> None:
        self._workers = workers
        self._is_wanted = folder is not None
        self._tensors = [*tensors, *devices.handles]
        self._functions = [*functions, *devices.python_functions, *graphs.PYTHON_FUNCTIONS]
        self._placement = devices.placement
        self._lane, *others = devices.lanes(side_by_side=False)
        self._folder = folder if not others and self._placement.device_type == "CPU" else None

    def know(self, tensors: Sequence[Any]) -> None:
        """More of them, before `load`."""
        self._tensors += tensors

    @functools.cached_property
    def _file(self) -> Path | None:
        facts: list[Any] = [self._placement, self._workers.rank]
        facts += [(each.dtype, each.shape) for each in self._tensors]
        facts += [getattr(each, "__qualname__", "") for each in self._functions]
        name = f"loop-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
        return Path(self._folder, name) if self._folder else None

    def load(self) -> Loops | None:
        """Every worker must call this. Tracing has exchanges, so all are spared it or none is."""
        if not self._is_wanted:
            return None
        loop = None
        try:
            loop = self._read(self._file) if self._file and self._file.exists() else None
        except Exception:  # tracing is always right
            traceback.print_exc()
        is_missing = self._workers.sum(np.array([loop is None], np.int64))[0]
        return None if is_missing else {self._lane: loop}

    def keep(self, loops: Loops) -> None:
        traced = loops.get(self._lane)
        if not (self._file and traced) or self._file.exists():
            return
        known = {id(tensor): place for place, tensor in enumerate(self._tensors)}
        places = [known.get(id(tensor)) for tensor in traced.captured_inputs]
        feeds = len(traced.structured_input_signature[0][1])
        library = None not in places and function_internals.optimized(traced, self._no_steps(feeds))
        if not library:
            return
        called = function_internals.python_functions()
        for token in _tokens(library):
            if (function := called.get(token.s.decode())) not in self._functions:
                return
            token.i = self._functions.index(function)
        with contextlib.suppress(OSError):  # a full disk costs only time
            unfinished = self._file.with_suffix(".part")
            header = json.dumps([feeds, places]).encode()
            unfinished.write_bytes(b"\n".join([header, library.SerializeToString()]))
            unfinished.replace(self._file)

    def _read(self, file: Path) -> Callable[..., Any]:
        header, _, content = file.read_bytes().partition(b"\n")
        (feeds, places), library = json.loads(header), function_internals.parse_library(content)
        for token in _tokens(library):
            token.s = function_internals.token_for(self._functions[token.i]).encode()
        call = function_internals.as_it_stands(library)
        captured = [self._tensors[place] for place in places]
        call([*self._no_steps(feeds), *captured])
        return lambda *arguments: call([*graphs.tensors_in(arguments), *captured])

    def _no_steps(self, feeds: int) -> list[Any]:
        """The arguments of a call that only gets the graph ready."""
        unread = tf.raw_ops.AnonymousIteratorV3(output_types=[tf.int64], output_shapes=[[]])
        ends = tf.constant([self._lane.start, self._lane.stop], tf.int64)
        return [ends, *[unread] * feeds, *[tf.constant(0, tf.int64)] * 2, tf.constant(False)]


def _tokens(library: Any) -> Iterator[Any]:
    """The attributes by which ops name Python functions."""
    nodes = (node for function in library.function for node in function.node_def)
    return (node.attr["token"] for node in nodes if "PyFunc" in node.op)
