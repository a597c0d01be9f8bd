"""Digests that are equal in any process for equal arrays, tables and traced functions."""

import graphlib
import hashlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

_CHUNK_BYTES = 64 << 20
_NAMING_ATTRIBUTES = {
    "config_proto",
    "message",
    "metadata",
    "output_stream",
    "shared_name",
    "token",
}
_ONLY_FOR_PEOPLE = {"Assert", "PrintV2", "StringFormat"}


def of_parts(parts: Iterable[object]) -> str:
    """Each part counts by its `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(f"{part!r}\0".encode(errors="backslashreplace"))
    return digest.hexdigest()[:32]


def of_array(value: Any) -> str:
    """It is read piece by piece, since it may be a file that is mapped into memory."""
    array = np.asarray(value)
    if array.dtype.hasobject:
        return of_parts([array.shape, *(_of_object(each) for each in array.flat)])
    digest, rows = hashlib.sha256(f"{array.dtype} {array.shape}".encode()), np.atleast_1d(array)
    count = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
    for start in range(0, len(rows), count):
        digest.update(rows[start : start + count].tobytes())
    return digest.hexdigest()[:32]


def _of_object(value: Any) -> Any:
    return of_array(value) if isinstance(value, np.ndarray) else value


def of_tables(*functions: Any) -> str:
    """Digest the entries of each lookup table that these traced functions read."""
    return of_parts(sorted({each for function in functions for each in _tables_in(function)}))


def _tables_in(function: Any) -> list[str]:
    graph, found = function.graph, []
    tables = [pair for pair in graph.captures if pair[0].dtype == tf.resource]
    known = {id(variable.handle) for variable in function.variables}
    if tables := [(outer, inner) for outer, inner in tables if id(outer) not in known]:
        whole = graph.as_graph_def()
        bodies = {inner.signature.name: inner for inner in whole.library.function}
        for handle, placeholder in tables:
            for key, value in set(_table_types(whole.node, placeholder.op.name, bodies)):
                exported = tf.raw_ops.LookupTableExportV2(
                    table_handle=handle, Tkeys=key, Tvalues=value
                )
                keys, values = (each.numpy() for each in exported)
                order = np.argsort(keys if keys.ndim == 1 else keys[:, 0])
                found.append(of_parts([of_array(keys[order]), of_array(values[order])]))
    return found


def _table_types(nodes: Any, handle: str, bodies: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Only a lookup tells a table's types, and asking with others would abort the process."""
    for node in nodes:
        inputs = [name.partition(":")[0] for name in node.input if name[0] != "^"]
        if handle not in inputs:
            continue
        if node.op == "LookupTableFindV2":
            yield node.attr["Tin"].type, node.attr["Tout"].type
        elif node.op == "Identity":
            yield from _table_types(nodes, node.name, bodies)
        elif node.op.endswith(("PartitionedCall", "If", "Case", "While")):
            for body in (bodies[f.name] for value in node.attr.values() for f in _called(value)):
                # A branch's arguments are the op's inputs without the first.
                argument = body.signature.input_arg[inputs.index(handle) - len(inputs)]
                yield from _table_types(body.node_def, argument.name, bodies)


def _called(attribute: Any) -> list[Any]:
    return [attribute.func] if attribute.HasField("func") else list(attribute.list.func)


def of_trace(function: Any, left_out: Collection[bytes] = ()) -> str:
    """Of what a traced function computes, with its constants and tables but not its variables.

    Names do not count, since Keras makes them up. Nor do constants whose bytes are `left_out`.
    """
    graph = function.graph.as_graph_def()
    bodies = {inner.signature.name: inner for inner in graph.library.function}
    known: dict[str, str] = {}

    def of_function(name: str) -> str:
        if name not in known:
            body = bodies[name]
            arguments = [each.name for each in body.signature.input_arg]
            results = [body.ret[each.name] for each in body.signature.output_arg]
            known[name] = of_nodes(body.node_def, arguments, results)
        return known[name]

    def settings(node: Any) -> Iterator[object]:
        for name, value in sorted(node.attr.items()):
            if called := _called(value):
                yield [of_function(each.name) for each in called]
            elif value.HasField("tensor"):
                yield of_constant(tf.make_ndarray(value.tensor))
            elif name[0] != "_" and name not in _NAMING_ATTRIBUTES:
                yield value.SerializeToString(deterministic=True)

    def of_constant(array: Any) -> str | None:
        return None if left_out and array.tobytes() in left_out else of_array(array)

    def of_nodes(nodes: Any, arguments: list[str], results: list[str]) -> str:
        """Each node's digest covers those of its inputs, so the nodes' order does not count."""
        found = {name: f"argument {place}" for place, name in enumerate(arguments)}
        by_name = {node.name: node for node in nodes if node.name not in found}

        def of_tensor(name: str) -> tuple[str, str]:
            node, _, output = name.partition(":")
            return found[node], output

        inputs = {name: [x for x in node.input if x[0] != "^"] for name, node in by_name.items()}
        needs = {name: [x.partition(":")[0] for x in some] for name, some in inputs.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if (node := by_name.get(name)) and node.op in _ONLY_FOR_PEOPLE:
                found[name] = node.op
            elif node:
                found[name] = of_parts([node.op, *settings(node), *map(of_tensor, inputs[name])])
        ops = sorted(found[name] for name, node in by_name.items() if node.op != "Const")
        return of_parts([ops, *map(of_tensor, results)])

    arguments = [tensor.op.name for tensor in function.graph.inputs]
    captured = [t for t in function.captured_inputs if t.dtype not in (tf.resource, tf.variant)]
    return of_parts(
        [
            of_nodes(graph.node, arguments, [tensor.name for tensor in function.graph.outputs]),
            [(tensor.dtype.name, str(tensor.shape)) for tensor in function.graph.inputs],
            [of_constant(np.asarray(each)) for each in captured],
            of_tables(function),
        ]
    )
