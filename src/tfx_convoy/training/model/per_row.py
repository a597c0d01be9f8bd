"""Which losses and metrics are known to add up over the rows. Nothing else is taken to."""

from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals

_MEANS_OF_ELEMENTS = """
    binary_crossentropy binary_focal_crossentropy hinge huber log_cosh mean_absolute_error
    mean_absolute_percentage_error mean_squared_error mean_squared_logarithmic_error poisson
    squared_hinge
""".split()  # noqa: SIM905
_ALONG_AN_AXIS = """
    categorical_crossentropy categorical_focal_crossentropy categorical_generalized_cross_entropy
    categorical_hinge cosine_similarity ctc kl_divergence sparse_categorical_crossentropy
    sparse_categorical_focal_crossentropy
""".split()  # noqa: SIM905
_METRIC_FUNCTIONS = """
    accuracy binary_accuracy categorical_accuracy concordance_correlation pearson_correlation
    sparse_categorical_accuracy sparse_top_k_categorical_accuracy top_k_categorical_accuracy
""".split()  # noqa: SIM905
_COUNTERS = """
    AUC BinaryIoU F1Score FBetaScore FalseNegatives FalsePositives IoU MeanIoU OneHotIoU
    OneHotMeanIoU Precision PrecisionAtRecall R2Score Recall RecallAtPrecision RootMeanSquaredError
    SensitivityAtSpecificity SpecificityAtSensitivity TrueNegatives TruePositives
""".split()  # noqa: SIM905


def _keras_name(thing: Any) -> str | None:
    """None for a function or a class of anyone else's, a subclass included."""
    is_keras = getattr(thing, "__module__", "").startswith("keras.")
    return getattr(thing, "__name__", None) if is_keras else None


def _is_along_rows(settings: dict[str, Any], outputs: Any) -> bool:
    axis = settings.get("axis", -1)
    return not isinstance(axis, int) or axis % outputs.shape.rank == 0


def loss_adds_up(loss: keras.Loss, labels: Any, outputs: Any, weights: Any) -> bool:
    """Whether it is a mean or a sum of one term for each row, or for each position in a row."""
    name = _keras_name(type(loss)) and _keras_name(getattr(loss, "fn", None))
    is_dense = all(isinstance(each, tf.Tensor) for each in (labels, outputs))
    if name not in (*_MEANS_OF_ELEMENTS, *_ALONG_AN_AXIS) or loss.reduction in (None, "none"):
        return False
    if not (is_dense and outputs.shape.rank and outputs.shape.is_fully_defined()):
        return False
    if _is_along_rows(loss.get_config(), outputs):  # as it is for outputs of shape [rows]
        is_plain = weights is None and keras_internals.mask_of(outputs) is None
        is_flat = outputs.shape.rank == labels.shape.rank == 1
        return name in _MEANS_OF_ELEMENTS and is_plain and is_flat and loss.reduction != "sum"
    values = loss.call(*(keras.ops.cast(each, loss.dtype) for each in (labels, outputs)))
    # A weight for each row would otherwise be spread along the last axis.
    is_aligned = weights is None or weights.shape.rank >= values.shape.rank
    return bool(is_aligned and values.shape[:1] == outputs.shape[:1])


def metric_adds_up(metric: keras.Metric, outputs: list[Any]) -> bool:
    """Whether the sum of the replicas' states is the state for all their rows."""
    if not _keras_name(type(metric)):
        return False
    if not isinstance(metric, keras.metrics.MeanMetricWrapper):
        return type(metric).__name__ in _COUNTERS
    function, settings = keras_internals.function_of(metric)
    name = _keras_name(function)
    if name == "binary_accuracy":  # which has a value for each element
        return True
    is_known = name in (*_MEANS_OF_ELEMENTS, *_ALONG_AN_AXIS, *_METRIC_FUNCTIONS)
    return is_known and not any(_is_along_rows(settings, each) for each in outputs)
