"""The first phase of a step: a replica's loss and gradients."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.objective import Batch, Objective

_MANY_OPS = 500  # with fewer, fusing them saves less than the call into XLA costs
# Dense layers, norms, losses and metrics. On a CPU, XLA is far slower at convolutions, and it
# would pass over an index that is out of range, or an assertion, without a word.
_QUICKER_WITH_XLA = set(
    """
    Abs AddN AddV2 AssignAddVariableOp AssignVariableOp BiasAdd BiasAddGrad BroadcastGradientArgs
    BroadcastTo Cast ConcatOffset ConcatV2 Const DivNoNan DynamicStitch Elu EluGrad Equal Erf Exp
    ExpandDims Fill FloorDiv FloorMod Greater GreaterEqual Identity IdentityN LeakyRelu
    LeakyReluGrad Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot MatMul Maximum Mean
    Minimum Mul Neg NoOp OnesLike Pack Placeholder Pow Prod Range Rank ReadVariableOp RealDiv
    Reciprocal Relu ReluGrad Reshape Rsqrt RsqrtGrad Select SelectV2 Shape ShapeN Sigmoid
    SigmoidGrad Sign Size Slice Softmax SoftmaxCrossEntropyWithLogits Softplus
    SparseSoftmaxCrossEntropyWithLogits Sqrt SqrtGrad Square SquaredDifference Squeeze StopGradient
    StridedSlice Sub Sum Tanh TanhGrad Tile Transpose Unpack ZerosLike
    ArgMax Ceil Cumsum NotEqual Round UnsortedSegmentSum
    """.split()  # noqa: SIM905
)


class LocalGradients:
    """`compute(batch)` gives the loss and a gradient for each of `variables`.

    A table's gradient is a pair (row numbers, rows).
    """

    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        devices: Devices,
        batch_spec: Any,
        rows: int,
        notice: Callable[[str], None],
    ) -> None:
        self.batch_spec = batch_spec
        self.share = objective.share(rows)
        self.variables: list[keras.Variable] = []
        self.rows_used: list[int | None] = []
        """For each, how many it has: None if that varies, and 0 if it is no table."""
        self.dense_in_order: list[int] = []
        """The places of those that are no tables, as the backward pass comes to them."""
        self._model = model
        self._objective = objective
        self._rows = rows

        devices.restart_keys()
        self.compute = traced = graphs.trace(self.compute_in_line, batch_spec)
        self.statistics = graphs.possibly_written(traced, model.non_trainable_weights)
        """State that the forward pass updates, such as BatchNorm's."""
        self.metric_variables = graphs.possibly_written(traced, model.metrics_variables)
        ops = graphs.op_types(traced)
        if text := graphs.unrepeatable(ops):
            notice(text)
        self.must_compile = bool(model.jit_compile)
        self.exchanges = bool(devices.sums_traced)
        if model.jit_compile and self.exchanges:
            notice("jit_compile is off: XLA cannot hold the model's own exchanges between workers.")
            self.must_compile = False
        is_long = len(traced.graph.get_operations()) >= _MANY_OPS
        self.suits_xla = (
            is_long
            and ops <= _QUICKER_WITH_XLA
            and all(
                isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
                for spec in tf.nest.flatten(batch_spec)
                if spec is not None
            )
        )
        """Decided by the graph and never by timing, so that every run has the same bits."""

    def compute_in_line(self, batch: Batch) -> tuple[Any, list[Any]]:
        """Traced anew, into the caller's graph."""
        weights = self._model.trainable_weights
        with tf.GradientTape() as tape:
            loss, outputs = self._objective.training_loss(batch, self._rows)
            scaled = self._model.optimizer.scale_loss(loss)
        keras_internals.update_compiled_metrics(self._model, batch[1], outputs, batch[2])
        gradients: list[Any] = []
        self.variables, self.rows_used = [], []
        for weight, gradient in zip(weights, tape.gradient(scaled, weights), strict=True):
            if gradient is None:
                continue
            is_table = isinstance(gradient, tf.IndexedSlices)
            self.variables.append(weight)
            self.rows_used.append(gradient.indices.shape[0] if is_table else 0)
            gradients.append(
                (gradient.indices, gradient.values) if is_table else tf.convert_to_tensor(gradient)
            )
        if not gradients:
            raise InputError("the loss depends on no trainable weight; check model.compile's loss")
        made = {op: n for n, op in enumerate(tf.compat.v1.get_default_graph().get_operations())}
        dense = [place for place, each in enumerate(gradients) if not isinstance(each, tuple)]
        self.dense_in_order = sorted(dense, key=lambda place: made[gradients[place].op])
        return loss, gradients
