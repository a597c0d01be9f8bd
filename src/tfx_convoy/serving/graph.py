"""Reads a SavedModel's signatures and ops without loading it."""

from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo

from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir, training_record
from tfx_convoy.storage import Store

_INIT = "__saved_model_init_op"
_NOT_FOR_CLIENTS = (training_record.TRANSFORM_SIGNATURE, training_record.TRANSFORMED_SIGNATURE)
_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}
_FILE_INPUT = {"InitializeTableFromTextFile": 1, "InitializeTableFromTextFileV2": 1, "ReadFile": 0}
# By TensorFlow's minor version, from 2.19 on. A default value is not stored, so an attribute
# counts only where a model sets it. The ops of TPUs are left out.
_ADDED_IN = {"DecodeWebP": 20, "XlaCallModule.use_shardy_partitioner": 20, "DecodeJxl": 21}
_HALF_TYPES = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)


def read_meta_graph(model: Store) -> MetaGraphDef:
    try:
        saved = saved_model_pb2.SavedModel.FromString(model.read(rundir.SAVED_MODEL))
    except DecodeError:
        raise InputError(f"{model.url(rundir.SAVED_MODEL)} is damaged; export it again") from None
    for meta_graph in saved.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == {"serve"}:
            return meta_graph
    raise InputError(f"{model.url(rundir.SAVED_MODEL)} has no graph with the one tag 'serve'")


def signature_named(signatures: Mapping[str, SignatureDef], name: str) -> SignatureDef:
    if name not in signatures:
        others = ", ".join(sorted(other for other in signatures if not other.startswith("__")))
        raise InputError(f"the model has no signature {name}, only {others or 'its variables'}")
    return signatures[name]


def shape_of(tensor_info: TensorInfo) -> tf.TensorShape:
    return tf.TensorShape(tensor_info.tensor_shape)


def tolerance(meta_graph: MetaGraphDef) -> float:
    """Return how far two correct answers may lie apart, as a share of the largest output."""
    bodies = [function.node_def for function in meta_graph.graph_def.library.function]
    nodes = (node for body in [meta_graph.graph_def.node, *bodies] for node in body)
    halves = any("T" in node.attr and node.attr["T"].type in _HALF_TYPES for node in nodes)
    return 5e-2 if halves else 1e-3


def missing_assets(meta_graph: MetaGraphDef, model: Store) -> list[str]:
    return [
        a.filename for a in meta_graph.asset_file_def if not model.exists(f"assets/{a.filename}")
    ]


def unservable_parts(
    meta_graph: MetaGraphDef, signatures: Iterable[str], *, allow_xla: bool
) -> list[str]:
    """Only what the signatures or the loading would run counts."""
    assets = {asset.tensor_info.name.partition(":")[0] for asset in meta_graph.asset_file_def}
    found = set()
    for node, neighbours in _reachable(meta_graph, [*signatures, _INIT]):
        compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
        if node.op in _PYTHON_OPS:
            found.add(
                f"it calls Python ({node.op}), which TF Serving cannot; "
                "replace tf.py_function and tf.numpy_function with TensorFlow ops"
            )
        elif not allow_xla and (compiled or node.op.startswith("Xla")):
            found.add(
                f"it needs XLA ({'jit_compile=True' if compiled else node.op}), which TF Serving "
                "has off by default; export without it, or allow XLA here and on the server"
            )
        elif node.op in _FILE_INPUT:
            source = neighbours.get(_producer(node.input[_FILE_INPUT[node.op]]))
            if source and source.op == "Const" and source.name not in assets:
                path = b"".join(source.attr["value"].tensor.string_val).decode(errors="replace")
                found.add(f"it reads {path} from outside its folder; use a tf.saved_model.Asset")
    return sorted(found)


def newer_ops(meta_graph: MetaGraphDef, server_version: str) -> list[str]:
    """Return those that the server does not know."""
    minor, graph = int(server_version.split(".")[1]), meta_graph.graph_def
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    used = {name for node in nodes for name in (node.op, *(f"{node.op}.{a}" for a in node.attr))}
    return [
        f"it uses {name}, which came with TensorFlow 2.{added}, and the server is {server_version}"
        for name, added in _ADDED_IN.items()
        if name in used and added > minor
    ]


def _producer(tensor_name: str) -> str:
    return tensor_name.removeprefix("^").partition(":")[0]


def _reachable(
    meta_graph: MetaGraphDef, signatures: list[str]
) -> Iterator[tuple[NodeDef, dict[str, NodeDef]]]:
    """Yield each node, with the nodes of its own graph or function by name."""
    top = {node.name: node for node in meta_graph.graph_def.node}
    functions = {f.signature.name: f for f in meta_graph.graph_def.library.function}
    outputs = (
        tensor.name
        for name, signature in meta_graph.signature_def.items()
        for tensor in signature.outputs.values()
        if name in signatures
    )
    pending = [(top[name], top) for name in map(_producer, outputs) if name in top]
    unseen = dict(top)
    while pending:
        node, neighbours = pending.pop()
        yield node, neighbours
        if neighbours is top:
            pending += [(unseen.pop(n), top) for n in map(_producer, node.input) if n in unseen]
        for value in node.attr.values():
            for called in (value.func, *value.list.func):
                if function := functions.pop(called.name, None):
                    body = {inner.name: inner for inner in function.node_def}
                    pending += [(inner, body) for inner in body.values()]


def breaking_changes(served: MetaGraphDef, candidate: MetaGraphDef) -> list[str]:
    """Say how requests that work on one meta graph would fail or differ on the other."""
    changes = []
    for name, old in served.signature_def.items():
        if name.startswith("__") or name in _NOT_FOR_CLIENTS:
            continue
        if name not in candidate.signature_def:
            changes.append(f"the signature {name} is gone")
            continue
        new = candidate.signature_def[name]
        found = [f"needs a new input {key}" for key in new.inputs if key not in old.inputs]
        lost = (key for key in old.defaults if key in new.inputs and key not in new.defaults)
        found += [f"now needs its input {key}, which had a default" for key in lost]
        if len(old.outputs) == 1 < len(new.outputs):
            found.append("has several outputs now, which changes the form of REST answers")
        found += _changed("input", old.inputs, new.inputs)
        found += _changed("output", old.outputs, new.outputs)
        changes += [f"{name} {change}" for change in sorted(found)]
    return sorted(changes)


def _changed(
    role: str, old: Mapping[str, TensorInfo], new: Mapping[str, TensorInfo]
) -> Iterator[str]:
    for key in old:
        if key not in new:
            yield f"has lost its {role} {key}"
            continue
        was, now = (tf.TensorSpec(shape_of(info), info.dtype) for info in (old[key], new[key]))
        # An input may come to take more shapes, and an output to give fewer.
        if not (was.is_subtype_of(now) if role == "input" else now.is_subtype_of(was)):
            yield (
                f"has its {role} {key} as {now.dtype.name} {now.shape}, "
                f"not {was.dtype.name} {was.shape}"
            )
