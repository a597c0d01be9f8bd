"""The private parts of TensorFlow's functions. test_function_internals.py pins each."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import concrete_function, polymorphic_function
from tensorflow.python.framework import kernels, op_def_registry, random_seed
from tensorflow.python.ops import script_ops

from tfx_convoy.training.patching import replacing, wrapping

_STALE = "_class", "_gradient_op_type", "_output_shapes"
_builds = itertools.count()
_registered: list[Any] = []  # TensorFlow holds them only weakly
_TENSORFLOWS_WRAPPER = "do_not_convert.<locals>.wrapper"
_REPEATABLE_NAME = re.compile(r".*_b\d+n\d+")


def repeatable_function_names() -> AbstractContextManager[None]:
    """XLA's cache goes by a function's name, whose number would count every tensor before it."""
    build, numbers = next(_builds), itertools.count()

    def name(stem: str) -> str:
        return f"__inference_{stem}_b{build}n{next(numbers)}"

    return replacing(concrete_function, "_inference_name", name)


def call_with_captures(function: Any, tensors: list[Any], captured: list[Any]) -> Any:
    """Call a traced function with stand-ins for its `captured_inputs`."""
    return function._call_flat(tensors, captured)


def copy_op(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Add the same op to the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()
    attributes = {name: value for name, value in op.node_def.attr.items() if name not in _STALE}
    names = [each.name for each in _callees(op.node_def)]
    for name in names if op_def_registry.get(op.type) else [op.type]:
        function = _function_named(op.graph, name)
        if hasattr(function, "graph"):
            graph._add_function_recursive(function)
        else:  # It is a Defun of TensorFlow 1, as in the CTC loss.
            function.add_to_graph(graph)
    kinds = [each.dtype for each in op.outputs]
    with tf.device(op.device) if op.device else contextlib.nullcontext():
        copy = graph._create_op_internal(
            op.type, list(inputs), kinds, name=op.name, attrs=attributes
        )
    return list(copy.outputs)


def evaluate(op: Any, arrays: Sequence[Any]) -> list[Any]:
    """Run a traced op now, on other inputs."""
    settings = [(each.name, op.get_attr(each.name)) for each in op.op_def.attr]
    flat = tuple(getattr(each, "as_datatype_enum", each) for pair in settings for each in pair)
    with tf.init_scope(), tf.device("CPU:0"):
        inputs = [tf.constant(x, like.dtype) for x, like in zip(arrays, op.inputs, strict=True)]
        results = execute.execute(op.type, len(op.outputs), inputs, flat, context.context())
    return [np.asarray(each) for each in results]


def _function_named(graph: Any, name: str) -> Any:
    return graph._get_function(name) or _function_named(graph.outer_graph, name)


def called_graph(op: Any, attribute: str) -> Any:
    """Return the graph of a call, a loop's body or a branch. It may have further outputs."""
    return _function_named(op.graph, op.get_attr(attribute).name).graph


def called_graphs(op: Any) -> list[Any]:
    """A Defun of TensorFlow 1 has none."""
    functions = (_function_named(op.graph, each.name) for each in _callees(op.node_def))
    return [each.graph for each in functions if hasattr(each, "graph")]


def xla_context() -> AbstractContextManager[None]:
    """Inside a trace, have the block traced as it would be under `jit_compile=True`."""
    entered: AbstractContextManager[None] = polymorphic_function.OptionalXlaContext(True)
    return entered


@functools.cache
def has_xla_kernel(op_type: str) -> bool:
    _register_xla_kernels()
    registered = kernels.get_registered_kernels_for_op(op_type).kernel
    return any(each.device_type == "XLA_CPU_JIT" for each in registered)


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow does that when it first lowers a function."""
    with tf.init_scope():
        function = tf.function(lambda x: -x, jit_compile=True, autograph=False)
        function.experimental_get_compiler_ir(tf.TensorSpec([]))("hlo", platform_name="CPU")


def xla_all_reduce(vector: Any) -> Any:
    """Whoever runs the HLO must say which devices take part."""
    return gen_xla_ops.xla_all_reduce(vector, [[0]], "Add", "CrossReplica")


def creation_order(tensor: Any) -> int:
    return int(tensor._id)


def python_functions() -> dict[str, Any]:
    """What `tf.numpy_function` has been given so far, by the tokens that graphs know it by."""
    wrappers = script_ops._py_funcs._funcs.copy().items()
    return {token: _unwrapped(wrapper) for token, wrapper in wrappers}


def python_functions_in(function: Any) -> list[Any]:
    """Those that a traced function calls, also from the functions inside it."""
    graph, known = function.graph.as_graph_def(), python_functions()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    tokens = {node.attr["token"].s.decode() for node in nodes if "token" in node.attr}
    return [called for token, called in known.items() if token in tokens]


def noting_python_calls(note: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `note` each time a graph has run a Python function, such as a dataset's generator."""

    def call(own: Callable[..., Any], *args: Any) -> Any:
        result = own(*args)
        note()
        return result

    return wrapping(script_ops.FuncRegistry, "__call__", call)


def eager_seeds_from(seed_for: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Give each random op outside a graph the seed `seed_for(its own)`."""

    def get_seed(own: Callable[[Any], Any], seed: Any) -> Any:
        return own(seed_for(seed) if tf.executing_eagerly() else seed)

    return wrapping(random_seed, "get_seed", get_seed)


def _unwrapped(function: Any) -> Any:
    while inspect.isfunction(function) and function.__code__.co_qualname == _TENSORFLOWS_WRAPPER:
        function = inspect.getclosurevars(function).nonlocals["func"]
    return function


def optimized(function: Any, tensors: list[Any]) -> Any:
    """Make a traced function's first call, and return a library of what TensorFlow has run.

    The last function in it stands for the traced one. None if that cannot be told for sure.
    """
    traced = function.function_def
    for compiled in _reached_from(filter(_must_compile, _reached_from([traced]))):
        # This drops its stack traces, which XLA's cache goes by and which no copy would have.
        context.remove_function(compiled.signature.name)
        context.context().add_function_def(compiled)
    with context.collect_graphs() as ran:
        call_with_captures(function, tensors, function.captured_inputs)
    arguments = {argument.name for argument in traced.signature.input_arg}
    graph = next((each for each in ran if _is_body(each, arguments, len(traced.ret))), None)
    if not graph or not all(map(_is_plain, graph.node)):
        return None
    # XLA compiles a function as it was traced, whatever the optimizer has made of its copy.
    functions = _reached_from([_with_body(traced, graph)])
    return _renamed(function_pb2.FunctionDefLibrary(function=functions[::-1]))


def _is_body(graph: Any, arguments: set[str], results: int) -> bool:
    """The optimizer drops an argument that nothing uses."""
    used = {node.name for node in graph.node if node.op == "_Arg"}
    return (
        bool(used) and used <= arguments and sum(x.op == "_Retval" for x in graph.node) == results
    )


def _reached_from(callers: Iterable[Any]) -> list[Any]:
    functions = list(callers)
    names = {function.signature.name for function in functions}
    for caller in functions:
        new = {called.name for node in caller.node_def for called in _callees(node)} - names
        functions += map(context.get_function_def, sorted(new))
        names |= new
    return functions


def _must_compile(node_or_function: Any) -> bool:
    return "_XlaMustCompile" in node_or_function.attr and node_or_function.attr["_XlaMustCompile"].b


def _callees(node: Any) -> list[Any]:
    values = node.attr.values()
    return [each for v in values for each in ([v.func] if v.HasField("func") else v.list.func)]


def _is_plain(node: Any) -> bool:
    """Whether it runs no function, but for one that XLA compiles."""
    if _callees(node):
        return _must_compile(node)
    return bool(op_def_registry.get(node.op)) and (node.op != "_Retval" or len(node.input) == 1)


def _with_body(traced: Any, graph: Any) -> Any:
    made = function_pb2.FunctionDef(
        signature=traced.signature,
        attr=traced.attr,
        arg_attr=traced.arg_attr,
        control_ret=traced.control_ret,
    )
    names = {
        f"{node.name}:{index}" if index else node.name: output
        for node in graph.node
        for index, output in enumerate(_outputs(node))
    }
    for node in graph.node:
        node.input[:] = [name if name.startswith("^") else names[name] for name in node.input]
        if node.op == "_Retval":
            made.ret[traced.signature.output_arg[node.attr["index"].i].name] = node.input[0]
        elif node.op != "_Arg":
            made.node_def.append(node)
    return made


def _outputs(node: Any) -> Iterator[str]:
    """As a function's body names them."""
    if node.op == "_Arg":
        yield node.name
        return
    for output in op_def_registry.get(node.op).output_arg:
        count = node.attr[output.number_attr].i if output.number_attr else 1
        count = len(node.attr[output.type_list_attr].list.type) if output.type_list_attr else count
        yield from (f"{node.name}:{output.name}:{index}" for index in range(count))


def _renamed(library: Any) -> Any:
    """Another process may give a numbered name to another function."""
    *inner, outer = (function.signature.name for function in library.function)
    unsafe = [outer, *(name for name in inner if not _REPEATABLE_NAME.fullmatch(name))]
    names = {name: f"{name}_kept" for name in unsafe}
    for function in library.function:
        function.signature.name = names.get(function.signature.name, function.signature.name)
        for node in function.node_def:
            for called in _callees(node):
                called.name = names.get(called.name, called.name)
    return library


def parse_library(content: bytes) -> Any:
    return function_pb2.FunctionDefLibrary.FromString(content)


def token_for(function: Callable[..., Any]) -> str:
    """By which a graph can call it, for as long as this process lives."""
    _registered.append(function)
    return str(script_ops._py_funcs.insert(function))


def as_it_stands(library: Any) -> Callable[[list[Any]], list[Any]]:
    """A way to call the last function, from tensors to tensors, with no more optimizing."""
    runtime = context.context()
    for function in library.function:
        if not runtime.has_function(function.signature.name):
            runtime.add_function_def(function)
    config = tf.compat.v1.ConfigProto.FromString(
        runtime.function_call_options.config_proto_serialized
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = "executor_type", "", "config_proto", config.SerializeToString()
    name, outputs = library.function[-1].signature.name, len(library.function[-1].ret)
    return lambda tensors: list(execute.execute(name, outputs, tensors, options, runtime))
