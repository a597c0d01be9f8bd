"""Tracing, and questions about a traced function that only its graph can answer."""

import graphlib
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def tensors_in(structure: Any) -> list[Any]:
    """In the order in which a traced function takes and gives them."""
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=True) if leaf is not None]


def shaped_like(structure: Any, tensors: Iterable[Any]) -> Any:
    """The inverse of `tensors_in`."""
    rest = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else next(rest), structure, expand_composites=True
    )


def clocked(structure: Any) -> tuple[Any, Any]:
    """The same tensors, and the clock as it stood after their making and before their use."""
    with tf.control_dependencies(tensors_in(structure)[:1]):
        now = tf.timestamp()
    with tf.control_dependencies([now]):
        return shaped_like(structure, [*map(tf.identity, tensors_in(structure))]), now


def compiles(function: Any, *specs: Any) -> bool:
    """Whether XLA can take a tf.function that has jit_compile set. If not, the log says why."""
    try:
        function.experimental_get_compiler_ir(*specs)(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError):
        traceback.print_exc()
        return False
    return True


def op_types(function: Any) -> set[str]:
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(inner.node_def for inner in graph.library.function)]
    return {node.op for body in bodies for node in body}


def possibly_written(function: Any, variables: list[Any]) -> list[Any]:
    """Those of the Keras variables that the function does more with than read."""
    written = {
        id(outside)
        for outside, inside in function.graph.captures
        if any(op.type not in _READS for op in inside.consumers())
    }
    return [variable for variable in variables if id(variable.value.handle) in written]


def inputs_behind(function: Any) -> dict[str, frozenset[str]]:
    """For a function from one dict to another, the input keys that each output depends on."""

    def keyed(structure: dict[str, Any], tensors: list[Any]) -> Iterable[tuple[str, str]]:
        keys = [key for key in sorted(structure) for _ in tf.nest.flatten(structure[key], True)]
        return zip(keys, (tensor.op.name for tensor in tensors), strict=False)

    graph = function.graph
    (specs,), _ = function.structured_input_signature
    behind = {name: frozenset([key]) for key, name in keyed(specs, graph.inputs)}
    # Control inputs are left out: they order side effects, and carry no values.
    feeds = {op.name: [tensor.op.name for tensor in op.inputs] for op in graph.get_operations()}
    for name in graphlib.TopologicalSorter(feeds).static_order():
        behind.setdefault(name, frozenset().union(*(behind[other] for other in feeds[name])))
    found = dict.fromkeys(graph.structured_outputs, frozenset[str]())
    for key, name in keyed(graph.structured_outputs, graph.outputs):
        found[key] |= behind[name]
    return found
