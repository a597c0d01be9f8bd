"""What Evaluator demands of a model before it blesses it."""

from collections.abc import Sequence
from typing import Annotated, Self

import tensorflow_model_analysis as tfma
import tf_keras
from pydantic import Field, model_validator

from tfx_convoy.core.errors import InputError
from tfx_convoy.core.options import Name
from tfx_convoy.core.records import Settings


class Threshold(Settings):
    metric: Name
    """A class in `tfma.metrics` or Keras's metrics, such as "AUC"."""
    at_least: float | None = None
    at_most: float | None = None
    max_regression: Annotated[float, Field(ge=0)] | None = 0.0
    """How much worse than the last blessed model it may be. None skips that comparison."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # The bound says which way is better, and without one a first model is never blessed.
        if (self.at_least is None) == (self.at_most is None):
            raise InputError(f"the threshold on {self.metric} needs either at_least or at_most")
        found = (getattr(module, self.metric, None) for module in (tfma.metrics, tf_keras.metrics))
        if not any(isinstance(candidate, type) for candidate in found):
            raise InputError(
                f"Evaluator has no metric {self.metric}; "
                "give a class name such as AUC, BinaryAccuracy or MeanSquaredError"
            )
        return self

    def metric_config(self) -> tfma.MetricConfig:
        config = tfma.MetricConfig(class_name=self.metric)
        value, change = config.threshold.value_threshold, config.threshold.change_threshold
        if self.at_least is not None:
            value.lower_bound.value = self.at_least
            direction, sign = tfma.MetricDirection.HIGHER_IS_BETTER, -1
        else:
            value.upper_bound.value = self.at_most
            direction, sign = tfma.MetricDirection.LOWER_IS_BETTER, 1
        if self.max_regression is not None:
            change.direction = direction
            change.absolute.value = sign * self.max_regression
        return config


def eval_config(
    label_key: str, sample_weight_key: str | None, thresholds: Sequence[Threshold]
) -> tfma.EvalConfig:
    """For raw examples and a model that was exported with its Transform graph."""
    if not thresholds:
        raise InputError("without thresholds no model is ever blessed; give at least one")
    model = tfma.ModelSpec(
        signature_name="serving_default",
        label_key=label_key,
        example_weight_key=sample_weight_key,
        preprocessing_function_names=["transform_features"],
    )
    metrics = [threshold.metric_config() for threshold in thresholds]
    return tfma.EvalConfig(
        model_specs=[model],
        slicing_specs=[tfma.SlicingSpec()],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics)],
    )
