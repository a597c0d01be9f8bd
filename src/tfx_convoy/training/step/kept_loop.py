"""Keeps a loop's graph, as TensorFlow has optimized it, for the workers that come after a fault.

A graph takes tensors and Python functions from outside. It is kept only if each of those is in a
list that every worker makes alike without emitting the loop, and it names them by their places.
"""

import contextlib
import hashlib
import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals, graphs
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Lane

Loops = Mapping[Lane, Any]


class KeptLoop:
    """It serves a worker with one lane on a CPU. With inputs of 0, a loop must take no step."""

    def __init__(
        self,
        folder: str | None,
        step: Step,
        key: object,
        tensors: Sequence[Any] = (),
        functions: Sequence[Callable[..., Any]] = (),
    ) -> None:
        """`key` tells the loop from any other. The lists are what it uses beside the step."""
        devices, traced = step.devices, step.traced.function
        self._tensors = [*traced.captured_inputs, *tensors, *devices.handles]
        self._functions = [*function_internals.python_functions_in(traced), *functions]
        self._functions += [*devices.python_functions, *graphs.PYTHON_FUNCTIONS]
        self._lane, *others = step.lanes
        facts: list[Any] = [key, devices.placement, self._lane]
        facts += [(each.dtype, each.shape) for each in self._tensors]
        facts += [getattr(each, "__qualname__", "") for each in self._functions]
        name = f"loop-{hashlib.sha256(repr(facts).encode()).hexdigest()}"
        is_fit = not others and devices.placement.device_type == "CPU"
        self._file = Path(folder, name) if folder and is_fit else None

    def or_traced(self, trace: Callable[[], Loops]) -> Loops:
        """Even the first worker runs what it has kept, so that XLA's cache serves the next."""
        if loops := self._kept():
            return loops
        with function_internals.repeatable_function_names():
            loops = trace()
        if self._file:
            self._keep(loops[self._lane], self._file)
        return self._kept() or loops

    def _kept(self) -> Loops | None:
        try:
            if self._file and self._file.exists():
                return {self._lane: self._read(self._file)}
        except Exception:  # Tracing is always right.
            traceback.print_exc()
        return None

    def _keep(self, traced: Any, file: Path) -> None:
        known = {id(tensor): place for place, tensor in enumerate(self._tensors)}
        places = [known.get(id(tensor)) for tensor in traced.captured_inputs]
        given = traced.inputs[: len(traced.inputs) - len(places)]
        inputs = [(x.dtype.name, [n or 0 for n in x.shape] if x.shape.rank else []) for x in given]
        library = None not in places and function_internals.optimized(traced, _zeros(inputs))
        if not library:
            return
        called = function_internals.python_functions()
        for token in _tokens(library):
            if (function := called.get(token.s.decode())) not in self._functions:
                return
            token.i = self._functions.index(function)
        with contextlib.suppress(OSError):  # A full disk costs only time.
            unfinished = file.with_suffix(".part")
            header = json.dumps([inputs, places]).encode()
            unfinished.write_bytes(b"\n".join([header, library.SerializeToString()]))
            unfinished.replace(file)

    def _read(self, file: Path) -> Callable[..., Any]:
        header, _, content = file.read_bytes().partition(b"\n")
        (inputs, places), library = json.loads(header), function_internals.parse_library(content)
        for token in _tokens(library):
            token.s = function_internals.token_for(self._functions[token.i]).encode()
        call = function_internals.as_it_stands(library)
        captured = [self._tensors[place] for place in places]
        call([*_zeros(inputs), *captured])
        return lambda *arguments: call([*graphs.tensors_in(arguments), *captured])


def _zeros(inputs: list[tuple[str, list[int]]]) -> list[Any]:
    """Make the arguments of a call that only gets the graph ready."""
    unread = tf.raw_ops.AnonymousIteratorV3(output_types=[tf.int64], output_shapes=[[]])
    return [unread if kind == "resource" else tf.zeros(shape, kind) for kind, shape in inputs]


def _tokens(library: Any) -> Iterator[Any]:
    """Yield the attributes by which ops name Python functions."""
    nodes = (node for function in library.function for node in function.node_def)
    return (node.attr["token"] for node in nodes if "PyFunc" in node.op)
