"""The private parts of JAX, by which it runs TensorFlow's HLO. test_lowering.py pins them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

_CALL = Primitive("tensorflow_step")
_CALL.multiple_results = True
_CALL.def_abstract_eval(lambda *_, hlo, results, replicas: results)


def call_hlo(
    hlo: bytes, arguments: Sequence[Any], results: Sequence[Any], replicas: int
) -> list[Any]:
    """Call a serialized module inside `jax.jit`, and return as many results as are described.

    Each all-reduce in it spans that many devices, so a module that has one needs a `shard_map`.
    """
    shapes = tuple(jax.core.ShapedArray(each.shape, each.dtype) for each in results)
    return list(_CALL.bind(*arguments, hlo=hlo, results=shapes, replicas=replicas))


def has_dynamic_shapes(hlo: bytes) -> bool:
    """Tell whether a tensor's size depends on values, which XLA's partitioner cannot follow."""
    with mlir.make_ir_context():
        return "set_dimension_size" in _parsed(hlo).operation.get_asm(large_elements_limit=1)


def _parsed(hlo: bytes) -> Any:
    return ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))


def _lower(context: Any, *arguments: Any, hlo: bytes, results: Any, replicas: int) -> Any:
    def span_the_mesh(op: Any) -> Any:
        if op.name == "stablehlo.all_reduce":
            channel = mlir.COLLECTIVE_CHANNEL_ID, mlir.DEVICE_TO_DEVICE_TYPE
            op.attributes["channel_handle"] = stablehlo.ChannelHandle.get(*channel)
            op.attributes["replica_groups"] = ir.DenseElementsAttr.get(np.arange(replicas)[None])
            op.attributes["use_global_device_ids"] = ir.UnitAttr.get()
        return ir.WalkResult.ADVANCE

    module, outer = _parsed(hlo), context.module_context
    module.operation.walk(span_the_mesh)
    types = ir.SymbolTable(module.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, _CALL.name, module, dst_symtab=outer.symbol_table)
    call = func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(arguments))
    return list(call.results)[: len(results)]


mlir.register_lowering(_CALL, _lower)
