"""What is known of each type of op, apart from the ways in which it may be split."""

import math
from typing import Any

import tensorflow as tf

from tfx_convoy.training import function_internals
from tfx_convoy.training.step.partition import markers
from tfx_convoy.training.step.partition.placements import PARTIAL, REPLICATED, Placement, Split
from tfx_convoy.training.step.partition.plan import Value, can_travel, static_shape
from tfx_convoy.training.step.partition.rules import Way
from tfx_convoy.training.step.partition.rules.arithmetic import ELEMENTWISE


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PASSING_ON = _names(
    "Identity IdentityN PlaceholderWithDefault PreventGradient Snapshot StopGradient"
)
BROADCASTING = _names(f"{ELEMENTWISE} BroadcastTo")
COSTLY = _names(
    """BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropInput Conv3D DepthwiseConv2dNative Einsum
    MatMul TensorListFromTensor"""
)
"""These are split if their input has rows, even if every replica has all of that input."""
JOINING = _names("ConcatV2 ScatterNd UnsortedSegmentSum")
"""A table's gradient is put together by these. They cost no more than the gather itself."""
READS = _names(
    """LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather ResourceGatherNd
    VariableShape"""
)
_DRAWS = _names(
    """Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoissonV2 RandomShuffle
    RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"""
)
# These are linear in their first input, in all of them, or in the one that a number gives.
_LINEAR = _names("Cast ExpandDims Neg Pad Reshape Slice Squeeze StridedSlice Sum Transpose Unpack")
_LINEAR_IN_ALL = _names("AddN AddV2 ConcatV2 Pack Sub")
_LINEAR_IN = {"Split": 1, "StridedSliceGrad": 4}
# On a CPU, XLA is far slower at convolutions. It would also pass over an index that is out of
# range, or an assertion, without a word, and it draws other noise.
_FUSED_ON_DATA = _names(
    f"""{ELEMENTWISE} AssignAddVariableOp AssignSubVariableOp AssignVariableOp BiasAdd BiasAddGrad
    L2Loss LogSoftmax MatMul Pack ReadVariableOp Select Softmax SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits Squeeze Unpack"""
) - {"Div", "FloorDiv", "FloorMod", "Mod"}
_FUSED_WITH_CONSTANTS = _names(
    """All Any ArgMax BroadcastTo ConcatV2 Cumsum ExpandDims Fill Max Mean Min Reshape Slice
    StridedSlice Sum Tile Transpose"""
)


def same(_: object, tensor: Any) -> Any:
    return tensor


def has_effect(op: Any) -> bool:
    return bool(op.op_def.is_stateful) and op.type not in READS | _DRAWS


def may_differ(op: Any) -> bool:
    """Tell whether two replicas may get different results from the same inputs."""
    if op.type in _DRAWS | {"EagerPyFunc", "PyFunc", "Timestamp"}:
        return markers.ALL_GATHER not in op.name
    graphs = function_internals.called_graphs(op) if op.op_def.is_stateful else []
    return any(may_differ(inner) for graph in graphs for inner in graph.get_operations())


def can_look_inside(op: Any) -> bool:
    """Tell whether the graphs of a call, a loop or a branch are at hand, and fit its inputs."""
    graphs, is_branch = function_internals.called_graphs(op), op.type.endswith("If")
    return bool(graphs) and all(len(each.inputs) == len(op.inputs) - is_branch for each in graphs)


def may_fuse(op: Any, inputs: list[Value]) -> bool:
    """XLA compiles again for each new shape, so all shapes must be known now."""
    if op.type in _FUSED_WITH_CONSTANTS:
        if any(each.dtype.is_integer and each.constant is None for each in inputs[1:]):
            return False
    elif op.type not in _FUSED_ON_DATA:
        return False
    tensors = [each for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource]
    return can_travel(tensors) and all(each.shape.is_fully_defined() for each in tensors)


def way_of_map(call: Any, inputs: list[Value]) -> Way | None:
    """Let a replica map its own rows, if nothing carries over from one row to the next."""

    def is_pure(op: Any) -> bool:
        if inner := function_internals.called_graphs(op):
            return all(is_pure(each) for graph in inner for each in graph.get_operations())
        return not op.op_def.is_stateful or op.type in READS | {"Assert"}

    if not call.get_attr("f").name.startswith(f"__inference_{markers.MAP_ROWS}"):
        return None
    graph, rows = function_internals.called_graph(call, "f"), Split(0)
    count = len(graph.inputs) - len(graph.external_captures)
    is_dense = all(isinstance(x, tf.Tensor) for x in tf.nest.flatten(graph.structured_outputs))
    if is_dense and all(each.placement == rows for each in inputs[:count]) and is_pure(call):
        return Way([rows] * count, [rows] * len(call.outputs))
    return None


def linear_way(op: Any, inputs: list[Value]) -> Way | None:
    """Let partial sums pass through a linear op, if that puts off no exchange and enlarges none."""
    partial = [
        place
        for place, each in enumerate(inputs)
        if each.placement == PARTIAL and REPLICATED not in each.slots
    ]
    if not partial or not all(each.dtype.is_floating for each in op.outputs):
        return None
    first = inputs[partial[0]]
    if op.type in _LINEAR_IN_ALL:
        places = [*range(len(inputs) - (op.type == "ConcatV2"))]
    else:
        places = partial[:1] if op.type == "Mul" else [_LINEAR_IN.get(op.type, 0)]
    is_linear = op.type in _LINEAR | _LINEAR_IN_ALL | {"Mul", *_LINEAR_IN}
    if not is_linear or not {*partial} <= {*places} or not first.dtype.is_floating:
        return None
    if op.type == "Cast" and op.outputs[0].dtype.size < first.dtype.size:
        return None
    if any(inputs[place].is_gradient for place in partial) and op.type != "Reshape":
        return None
    if op.type in ("AddV2", "Mul", "Sub") and _size(static_shape(op.outputs[0])) != _size(
        first.shape
    ):
        return None
    depth = max(inputs[place].slots[PARTIAL].depth for place in partial)
    for other in (each for place, each in enumerate(inputs) if place not in partial):
        if REPLICATED not in other.slots or other.slots[REPLICATED].depth > depth:
            return None
    placements: list[Placement] = [
        PARTIAL if n in places else REPLICATED for n in range(len(inputs))
    ]
    return Way(placements, [PARTIAL] * len(op.outputs))


def _size(shape: Any) -> int:
    return -1 if shape is None else int(math.prod(size or -1 for size in shape))
