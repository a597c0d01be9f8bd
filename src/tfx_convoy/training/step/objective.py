"""A loss of per-row terms, made independent of how the global batch is split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.step.devices import Devices

Batch = tuple[Any, Any, Any]
"""Inputs, labels, and sample weights or None."""


@dataclass
class _Pass:
    """The batch that is being traced."""

    training: bool
    rows: Any
    terms: list[Any]


class Objective:
    """A replica's loss counts by its share of the rows, which is right for a mean over rows.

    The compiled losses that are something else (sums, and means over a mask or over weights) are
    rescaled so that the same rule holds for them.
    """

    def __init__(self, model: keras.Model, devices: Devices, global_rows: int) -> None:
        self.terms: list[Any] = []
        """The name and weight of each compiled loss."""
        self._model = model
        self._devices = devices
        self._global_rows = global_rows
        keras_internals.wrap_compiled_losses(model, lambda _, *term: self.terms.append(term))()

    def share(self, rows: int) -> float:
        return rows / self._global_rows

    def training_loss(self, batch: Batch, rows: int) -> tuple[Any, Any]:
        """This replica's part of the global batch's loss, and its outputs."""

        def moments(layer: Any, own: Callable[[], Any], *given: Any) -> Any:
            is_shared = layer.synchronized and self._devices.replicas > 1
            return global_moments(self._total, *given) if is_shared else own()

        with keras_internals.moments_from(moments):
            outputs = keras_internals.call_model(self._model, batch[0], training=True)
        loss = self._loss(batch, outputs, _Pass(training=True, rows=rows, terms=[]))
        return loss * self.share(rows), outputs

    def _total(self, tensor: Any) -> Any:
        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def total(local: Any) -> tuple[Any, Any]:
            return self._devices.sum(local), self._devices.sum

        return total(tensor)

    def evaluate(self, batch: Batch, rows: Any) -> Any:
        """Update the model's metrics, and return a (total, count) row for each loss term.

        A last row holds the rest of the loss, such as regularizers.
        """
        rows = tf.cast(rows, tf.float64)
        this_pass = _Pass(training=False, rows=rows, terms=[])
        outputs = keras_internals.call_model(self._model, batch[0], training=False)
        loss = self._loss(batch, outputs, this_pass)
        self._model.compute_metrics(batch[0], batch[1], outputs, batch[2])
        rest = tf.cast(loss, tf.float64)
        for (value, _), (_, weight) in zip(this_pass.terms, self.terms, strict=True):
            rest -= value * weight
        return tf.convert_to_tensor([[x * n, n] for x, n in [*this_pass.terms, (rest, rows)]])

    def _loss(self, batch: Batch, outputs: Any, this_pass: _Pass) -> Any:
        inputs, labels, weights = batch
        undo = keras_internals.wrap_compiled_losses(
            self._model, lambda loss, *_: self._rescaled(loss, this_pass)
        )
        loss = keras_internals.compute_loss(
            self._model, inputs, labels, outputs, weights, training=this_pass.training
        )
        undo()
        return tf.reduce_mean(loss)

    def _rescaled(self, loss: keras.Loss, this_pass: _Pass) -> Any:
        def rescaled(labels: Any, outputs: Any, weights: Any = None) -> Any:
            value = loss(labels, outputs, weights)
            divisor = None
            if loss.reduction == "sum":
                value *= tf.cast(self._global_rows / this_pass.rows, value.dtype)
            else:
                divisor = _divisor(loss, labels, outputs, weights)
            if not this_pass.training:
                count = this_pass.rows if divisor is None else tf.cast(divisor, tf.float64)
                this_pass.terms.append((tf.cast(value, tf.float64), count))
            elif divisor is not None and self._devices.replicas > 1:
                part = tf.math.divide_no_nan(divisor, self._devices.sum(divisor))
                value *= tf.cast(part / self.share(this_pass.rows), value.dtype)
            return value

        return rescaled


def global_moments(
    total: Callable[[Any], Any], inputs: Any, mask: Any, axes: list[int]
) -> tuple[Any, Any]:
    """BatchNorm's mean and variance over all replicas, given a differentiable sum over them."""
    counted = tf.ones_like(inputs)
    if mask is not None:
        counted *= tf.cast(mask, inputs.dtype)[..., None]
    local = [tf.reduce_sum(x, axes, keepdims=True) for x in (inputs * counted, counted)]
    sums, count = tf.unstack(total(tf.stack(local)))
    mean = tf.math.divide_no_nan(sums, count)
    squares = tf.reduce_sum(tf.square(inputs - mean) * counted, axes, keepdims=True)
    variance = tf.math.divide_no_nan(total(squares), count)
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes)


def _divisor(loss: keras.Loss, labels: Any, outputs: Any, weights: Any) -> Any:
    """What Keras divided this mean by; None if that is in proportion to the rows."""
    converted = keras.tree.map_structure(
        lambda tensor: keras.ops.convert_to_tensor(tensor, loss.dtype), (labels, outputs)
    )
    values = loss.call(*converted)  # only its shape and mask are used, so it is never computed
    masks = [keras_internals.mask_of(tensor) for tensor in (outputs, values)]
    factors = [tf.cast(mask, tf.float32) for mask in masks if mask is not None]
    if loss.reduction == "mean_with_sample_weight" and weights is not None:
        factors.append(tf.cast(weights, tf.float32))
    if not (values.shape.rank and factors):
        return None
    rank = max(factor.shape.rank for factor in factors)
    product = 1.0
    for factor in factors:
        product *= factor[(..., *[None] * (rank - factor.shape.rank))]
    return tf.stop_gradient(tf.reduce_sum(product))
