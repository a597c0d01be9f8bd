"""Tracing, and questions about a traced function that only its graph can answer."""

import contextlib
import graphlib
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_STATEFUL_RANDOM = {
    "Multinomial",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "TruncatedNormal",
}
STEPS: weakref.WeakSet[Any] = weakref.WeakSet()
"""The traced steps. Their ops know the user's lines, which the partitioner's copies do not."""
PYTHON_FUNCTIONS = [time.time]
"""Those that this module puts into graphs."""


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def places_of(node: str) -> list[tuple[str, int]]:
    """List the files and lines that made the op of a step which a failed node is the copy of."""
    graphs, found = [function.graph for function in STEPS], list[Any]()
    for graph in graphs:
        for op in graph.get_operations():
            graphs += function_internals.called_graphs(op)
            found += [op] if f"/{node}".endswith(f"/{op.name}") else []
    best = max(found, key=lambda op: len(op.name), default=None)
    return [(frame.filename, frame.lineno) for frame in (best and best.traceback) or ()]


def tensors_in(structure: Any) -> list[Any]:
    """In the order in which a traced function takes and gives them."""
    return [leaf for leaf in tf.nest.flatten(structure, expand_composites=True) if leaf is not None]


def shaped_like(structure: Any, tensors: Iterable[Any]) -> Any:
    """The inverse of `tensors_in`."""
    rest = iter(tensors)
    return tf.nest.map_structure(
        lambda leaf: None if leaf is None else next(rest), structure, expand_composites=True
    )


def _clock() -> Any:
    """TensorFlow's own raises under op determinism, which the user's code can turn on too."""
    try:
        with tf.init_scope():
            tf.timestamp()
    except tf.errors.FailedPreconditionError:
        return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])
    return tf.timestamp()


def clocked(structure: Any) -> tuple[Any, Any]:
    """The same tensors, and the clock as it stood after their making and before their use."""
    with tf.control_dependencies(tensors_in(structure)[:1]):
        now = _clock()
    with tf.control_dependencies([now]):
        return shaped_like(structure, [*map(tf.identity, tensors_in(structure))]), now


@contextlib.contextmanager
def unchanged(variables: list[Any]) -> Iterator[None]:
    """Undo whatever the block does to these."""
    before = [variable.read_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


def op_types(function: Any) -> set[str]:
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(inner.node_def for inner in graph.library.function)]
    return {node.op for body in bodies for node in body}


def constants_checksum(function: Any) -> int:
    """Of its numbers. Text is left out, since that may hold the name of a process or a folder."""
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(inner.node_def for inner in graph.library.function)]
    protos = (node.attr["value"].tensor for body in bodies for node in body if node.op == "Const")
    arrays = [tf.make_ndarray(proto) for proto in protos if proto.dtype != tf.string]
    arrays += [each.numpy() for each in function.captured_inputs if each.dtype.is_numeric]
    return sum({zlib.crc32(array.tobytes()) for array in arrays})


def handles_written(graph: Any, operations: Iterable[Any]) -> set[int]:
    """The ids of the captured resources that these ops do more with than read."""
    inputs = (tensor for op in operations if op.type not in _READS for tensor in op.inputs)
    written = {tensor.name for tensor in inputs if tensor.dtype == tf.resource}
    return {id(outside) for outside, inside in graph.captures if inside.name in written}


def unrepeatable(ops: set[str]) -> str | None:
    """What to tell the user of ops whose state no checkpoint can hold."""
    if draws := ops & _STATEFUL_RANDOM:
        return (
            f"The model draws from tf.random ({', '.join(sorted(draws))}), which a "
            "resume cannot repeat. For the same bits, use keras.random with a SeedGenerator."
        )
    if ops & {"LookupTableInsertV2", "LookupTableRemoveV2"}:
        return "The model changes a lookup table, which is not saved. Keep that in a variable."
    return None


def _keyed(structure: dict[str, Any], tensors: list[Any]) -> Iterable[tuple[str, str]]:
    keys = [key for key in sorted(structure) for _ in tf.nest.flatten(structure[key], True)]
    return zip(keys, (tensor.op.name for tensor in tensors), strict=False)


def _inputs_behind_ops(function: Any) -> dict[str, frozenset[str]]:
    graph = function.graph
    (specs,), _ = function.structured_input_signature
    behind = {name: frozenset([key]) for key, name in _keyed(specs, graph.inputs)}
    # Control inputs are left out: they order side effects, and carry no values.
    feeds = {op.name: [tensor.op.name for tensor in op.inputs] for op in graph.get_operations()}
    for name in graphlib.TopologicalSorter(feeds).static_order():
        behind.setdefault(name, frozenset().union(*(behind[other] for other in feeds[name])))
    return behind


def inputs_behind(function: Any) -> dict[str, frozenset[str]]:
    """For a function from one dict to another, the input keys that each output depends on."""
    graph, behind = function.graph, _inputs_behind_ops(function)
    found = dict.fromkeys(graph.structured_outputs, frozenset[str]())
    for key, name in _keyed(graph.structured_outputs, graph.outputs):
        found[key] |= behind[name]
    return found


def inputs_used(function: Any) -> set[str]:
    """For a function of a dict, the keys behind its result or a side effect, such as a check."""
    graph, behind = function.graph, _inputs_behind_ops(function)
    effects = [op for op in graph.get_operations() if op.op_def.is_stateful]
    ends = [*(tensor.op for tensor in graph.outputs), *effects]
    return set().union(*(behind[op.name] for op in ends))


def is_for_xla() -> bool:
    """Whether the graph that is being traced is to be compiled."""
    return tf.__internal__.get_enclosing_xla_context() is not None
