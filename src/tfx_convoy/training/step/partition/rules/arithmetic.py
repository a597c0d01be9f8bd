"""Rules for the ops that compute."""

import functools
import math
import string
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training import graphs
from tfx_convoy.training.step.partition.folding import UNKNOWN
from tfx_convoy.training.step.partition.placements import (
    PARTIAL,
    REPLICATED,
    LocalShape,
    Placement,
    Replica,
    Split,
)
from tfx_convoy.training.step.partition.rules.table import Op, Way, rule_for

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor Cast
    Ceil ClipByValue Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor
    FloorDiv FloorMod Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod
    Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad
    ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign
    Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub
    Tan Tanh TanhGrad Xdivy Xlog1py Xlogy ZerosLike
"""
_BY_ELEMENT_TOO = """
    Angle AsString Bucketize CheckNumerics Complex ComplexAbs Conj Imag Real RegexFullMatch Select
    StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower StringStrip
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper
"""
# For each op on a batch along axis 0: which inputs have rows (r), are their shape (s) or are whole
# (w), and then which outputs have rows or are partial (p).
_BY_ROW = {
    """AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv2D Conv3D DecodeRaw
    DepthToSpace DepthwiseConv2dNative ExtractImagePatches LRN MaxPool MaxPool3D ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad
    ScaleAndTranslate SpaceToDepth""": "r>r",
    "InTopKV2 ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad": "rr>r",
    "LRNGrad MaxPool3DGrad MaxPoolGrad": "rrr>r",
    "SparseSoftmaxCrossEntropyWithLogits": "rr>rr",
    "AvgPool3DGrad AvgPoolGrad": "sr>r",
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": "swr>r",
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": "rwr>p",
}
# For each op that works within the last axes of its first input, how many those are.
_WITHIN_LAST_AXES = {
    "FFT HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV Softmax TopKV2": 1,
    """Cholesky FFT2D IFFT2D MatrixBandPart MatrixDeterminant MatrixDiagPartV3
    MatrixInverse""": 2,
}
_COMBINING = {"All": tf.reduce_all, "Any": tf.reduce_any, "Max": tf.reduce_max}
_COMBINING |= {"Min": tf.reduce_min, "Prod": tf.reduce_prod}
_PHILOX = 1, 3  # On CPUs and GPUs, the algorithm that TensorFlow picks by itself is Philox too.


@rule_for(ELEMENTWISE + _BY_ELEMENT_TOO)
def _elementwise(op: Op) -> Iterator[Way]:
    if op.inputs[0].dtype == tf.variant:  # A gradient adds up lists, and makes lists of zeros.
        yield from (Way([op.on(n)] * len(op.inputs), [op.on(n)]) for n in range(8))
        return
    rank = max(each.rank for each in op.inputs)
    # The old Select lines up a vector with the first axis, where broadcasting takes the last.
    is_plain = op.traced.type != "Select" or op.inputs[0].rank in (0, rank)
    if is_plain and all(each.shape is not None for each in op.inputs):
        for axis in range(rank):
            yield Way([op.broadcast(each, axis, rank) for each in op.inputs], [op.on(axis)])


def _by_row(pattern: str, op: Op) -> Iterator[Way]:
    meanings: dict[str, Placement] = {"r": op.on(0), "s": LocalShape(0)}
    meanings |= {"w": REPLICATED, "p": PARTIAL}
    inputs, outputs = ([meanings[letter] for letter in side] for side in pattern.split(">"))
    if all(op.inputs[n].dims[:1] != (2,) for n, each in enumerate(inputs) if each == LocalShape(0)):
        yield Way(inputs, outputs)  # A shape of two entries would be a height and a width.


def _within_last_axes(count: int, op: Op) -> Iterator[Way]:
    for axis in range(op.inputs[0].rank - count):
        yield Way([op.on(axis)], op.all_outputs(op.on(axis)))


for _types, _pattern in _BY_ROW.items():
    rule_for(_types)(functools.partial(_by_row, _pattern))
for _types, _count in _WITHIN_LAST_AXES.items():
    rule_for(_types)(functools.partial(_within_last_axes, _count))


@rule_for("SoftmaxCrossEntropyWithLogits ImageProjectiveTransformV3")
def _by_row_with_broadcast(op: Op) -> Iterator[Way]:
    first, second = op.inputs[:2]
    if first.rank and second.rank == 2 and first.dims[0] != 1:
        yield Way([op.on(0), op.broadcast(second, 0, 2)], op.all_outputs(op.on(0)))


def _channel_axis(op: Op) -> int:
    return 1 if op.attribute("data_format").startswith(b"NC") else op.inputs[0].rank - 1


@rule_for("BiasAdd BiasAddGrad")
def _bias(op: Op) -> Iterator[Way]:
    for axis in {*range(op.inputs[0].rank)} - {_channel_axis(op)}:
        yield Way([op.on(axis)], [op.on(axis) if op.traced.type == "BiasAdd" else PARTIAL])


@rule_for("FusedBatchNormV3 FusedBatchNormGradV3")
def _fused_batch_norm(op: Op) -> Iterator[Way]:
    """Keras 2 normalizes layers with it, by making each row a channel."""
    rows, images = op.on(0), op.on(_channel_axis(op))
    is_forward = op.traced.type == "FusedBatchNormV3"
    if not op.attribute("is_training"):
        if is_forward:
            yield Way([rows], [rows])
        else:
            yield Way([rows, rows], [rows, PARTIAL, PARTIAL])
    elif not is_forward:
        yield Way([images, images, rows, rows, rows], [images, rows, rows])
    elif op.attribute("exponential_avg_factor") == 1 and op.inputs[3].dims == (0,):
        yield Way([images, rows, rows], [images, rows, rows, rows, rows])


@rule_for("Sum Mean All Any Max Min Prod ArgMax ArgMin")
def _reduction(op: Op) -> Iterator[Way]:
    kind, rank = op.traced.type, op.inputs[0].rank
    keeps = not kind.startswith("Arg") and op.attribute("keep_dims")
    axes = op.axes(1, rank)
    for axis in range(rank):
        is_reduced = _is_broadcast(op, axis - rank) if axes is None else axis in axes
        if is_reduced is False and (keeps or axes is not None or not axis):
            dropped = 0 if keeps else sum(each < axis for each in set(axes or ()))
            yield Way([op.on(axis)], [op.on(axis - dropped)])
        elif is_reduced and kind == "Sum":
            yield Way([op.on(axis)], [PARTIAL])
        elif is_reduced and kind == "Mean" and op.inputs[0].dtype.is_floating:
            yield Way([op.on(axis)], [PARTIAL], functools.partial(_share_of_mean, keeps))
        elif is_reduced and kind in _COMBINING:
            run = functools.partial(_line_for_each_replica, _COMBINING[kind], keeps)
            yield Way([op.on(axis)], [PARTIAL], run, functools.partial(_COMBINING[kind], axis=0))


def _is_broadcast(op: Op, axis_from_end: int) -> bool | None:
    """A gradient sums over the axes along which an operand was broadcast, as its shape tells."""
    maker, shapes, place = op.inputs[1].origin or (None, [], 0)
    if not maker or maker.type != "BroadcastGradientArgs" or shapes[place].known is None:
        return None
    own = shapes[place].known.tolist()  # type: ignore[union-attr]
    length = own[axis_from_end] if -axis_from_end <= len(own) else 1
    return None if length == UNKNOWN else bool(length == 1)


def _share_of_mean(keeps: bool, replica: Replica, tensor: Any, axes: Any) -> Any:
    return tf.reduce_mean(tensor, axes, keeps) * (replica.rows / replica.batch_size)


def _line_for_each_replica(
    reduce: Any, keeps: bool, replica: Replica, tensor: Any, axes: Any
) -> Any:
    lines = Replica(replica.number, replica.replicas, replica.number, 1, replica.replicas)
    return lines.among_zeros(reduce(tensor, axes, keeps)[None], Split(0))


@rule_for("L2Loss")
def _sum_of_squares(op: Op) -> Iterator[Way]:
    return (Way([op.on(axis)], [PARTIAL]) for axis in range(op.inputs[0].rank))


@rule_for("MatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def _contraction(op: Op) -> Iterator[Way]:
    if any(each.shape is None for each in op.inputs):
        return
    if op.traced.type == "Einsum":
        given, result = op.attribute("equation").decode().split("->")
        terms = given.split(",")
    else:
        flags = ("transpose_a", "transpose_b") if op.traced.type == "MatMul" else ("adj_x", "adj_y")
        turned = zip(("ij", "jk"), map(op.attribute, flags), strict=True)
        terms, result = [f"...{term[::-1] if flag else term}" for term, flag in turned], "...ik"
    lengths = [
        x.rank - len(term) + 3 if "." in term else 0
        for x, term in zip(op.inputs, terms, strict=True)
    ]
    terms = [
        term.replace("...", string.digits[:n][::-1]) for term, n in zip(terms, lengths, strict=True)
    ]
    result = result.replace("...", string.digits[: max(lengths)][::-1])
    for label in dict.fromkeys("".join(terms)):
        if all(term.count(label) <= 1 for term in (*terms, result)):
            axes = [(x, term.find(label)) for x, term in zip(op.inputs, terms, strict=True)]
            inputs: list[Placement] = [
                REPLICATED if n < 0 or x.dims[n] == 1 else op.on(n) for x, n in axes
            ]
            yield Way(inputs, [op.on(result.index(label)) if label in result else PARTIAL])


@rule_for("UnsortedSegmentSum ScatterNd")
def _scatter(op: Op) -> Iterator[Way]:
    """If the result is larger than the entries, it costs less to gather those."""
    values, indices = op.inputs[:2][:: 1 if op.traced.type == "UnsortedSegmentSum" else -1]
    has_entries = indices.rank > (op.traced.type == "ScatterNd")
    sizes = [math.prod(n or 1 << 10 for n in shape) for shape in (op.output, values.dims)]
    if has_entries and sizes[0] < max(sizes[1], 1 << 18):
        yield Way([op.on(0), op.on(0)], [PARTIAL])


@rule_for("DenseBincount")
def _bincount(op: Op) -> Iterator[Way]:
    weights: Placement = REPLICATED if op.inputs[2].dims == (0,) else op.on(0)
    if op.inputs[0].rank == 2 and op.inputs[2].dims in ((0,), op.inputs[0].dims):
        yield Way([op.on(0), REPLICATED, weights], [op.on(0)])


@rule_for("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _noise(op: Op) -> Iterator[Way]:
    """Philox gives four numbers for each value of a counter, so a replica can skip to its rows."""
    shape, algorithm = op.inputs[0].constant, op.inputs[3].constant
    if shape is None or algorithm not in _PHILOX or op.attribute("dtype") != tf.float32:
        return
    counts, rest = divmod(int(shape.prod()), 4 * op.batch_size)
    draw = functools.partial(getattr(tf.raw_ops, op.traced.type), dtype=tf.float32)

    def run(replica: Replica, shape: Any, key: Any, counter: Any, algorithm: Any) -> Any:
        if graphs.is_for_xla():  # XLA lays the numbers out in another way.
            whole = draw(shape=shape, key=key, counter=counter, alg=algorithm)
            return replica.own_part(whole, Split(0))
        skipped = tf.cast(replica.first_row, tf.int64) * [counts, 0]
        counter = tf.bitcast(tf.bitcast(counter, tf.int64) + skipped, tf.uint64)
        return draw(shape=replica.local_shape(shape, 0), key=key, counter=counter, alg=algorithm)

    if shape.size and not rest and op.inputs[2].dims == (2,):
        yield Way([], [Split(0)], run)


@rule_for("LookupTableFindV2")
def _lookup(op: Op) -> Iterator[Way]:
    if op.inputs[2].shape == ():
        for axis in range(op.inputs[1].rank):
            yield Way([REPLICATED, op.on(axis)], [op.on(axis)])


@rule_for("ParseExampleV2")
def _parsing(op: Op) -> Iterator[Way]:
    """Any other feature is padded to the longest in the batch, or has no axis of rows."""
    is_dense = not (op.attribute("num_sparse") or op.attribute("ragged_value_types"))
    if is_dense and all(each.shape.is_fully_defined() for each in op.traced.outputs):
        yield Way([op.on(0)], op.all_outputs(op.on(0)))
