"""Evaluator metrics that notice outputs which the other metrics would misread.

Their module and class names are stored in compiled pipelines, so they must not move.
"""

import tensorflow as tf
import tf_keras

_SLACK = 1e-2  # It is enough for a softmax in bfloat16.


class NotFinite(tf_keras.metrics.Mean):  # type: ignore[misc]
    """The share of the rows whose output is unfit."""

    def __init__(self, name: str = "not_finite", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> tf.Tensor:
        rows = tf.reshape(tf.cast(y_pred, tf.float32), [tf.shape(y_pred)[0], -1])
        return super().update_state(tf.cast(~self._is_fit(rows), tf.float32))

    def _is_fit(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(tf.math.is_finite(rows), 1)


class NotProbabilities(NotFinite):
    def __init__(self, name: str = "not_probabilities", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def _is_fit(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all((rows >= 0) & (rows <= 1 + 1e-6), 1)


class NotDistributions(NotProbabilities):
    def __init__(self, name: str = "not_distributions", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def _is_fit(self, rows: tf.Tensor) -> tf.Tensor:
        return super()._is_fit(rows) & (tf.abs(tf.reduce_sum(rows, 1) - 1) <= _SLACK)
