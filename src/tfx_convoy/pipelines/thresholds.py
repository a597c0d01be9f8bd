"""What Evaluator demands of a model before it blesses it."""

import re
from collections.abc import Sequence
from typing import Annotated, Self

import tensorflow_model_analysis as tfma
import tf_keras
from pydantic import Field, model_validator

from tfx_convoy.config.options import Name, Problem
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError
from tfx_convoy.pipelines import guards
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE, TRANSFORM_SIGNATURE

_REPORTED: dict[Problem | None, list[str]] = {
    None: [],
    "binary": ["AUC", "BinaryAccuracy", "BinaryCrossentropy"],
    "multiclass": ["SparseCategoricalAccuracy", "SparseCategoricalCrossentropy"],
    "regression": ["RootMeanSquaredError", "MeanAbsoluteError"],
}
_BINARY = re.compile(r"AUC.*|Binary.*|(Precision|Recall|Sensitivity|Specificity)(At.*)?")
_MULTICLASS = re.compile(r"(Sparse)?(TopK)?Categorical(Accuracy|Crossentropy)")
_SHARE = re.compile(r"AUC.*|.*Accuracy|(Precision|Recall|Sensitivity|Specificity)(At.*)?")
_LOSS = re.compile(r".*(Error|Crossentropy)")


class Threshold(Settings):
    metric: Name
    """It is a class in `tfma.metrics` or Keras's metrics, such as "AUC"."""
    at_least: float | None = None
    at_most: float | None = None
    max_regression: Annotated[float, Field(ge=0)] | None = 0.0
    """It tells how much worse than the stable model it may be. None skips that comparison."""
    slice: Name | None = None
    """It is a feature. The threshold then holds for each of its values, and not for the whole."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # The bound says which way is better, and without one a first model is never blessed.
        if (self.at_least is None) == (self.at_most is None):
            raise InputError(
                f"the threshold on {self.metric} needs either at_least or at_most; "
                "a comparison alone could never bless a first model"
            )
        found = (getattr(module, self.metric, None) for module in (tfma.metrics, tf_keras.metrics))
        if not any(isinstance(candidate, type) for candidate in found):
            raise InputError(
                f"Evaluator has no metric {self.metric}; "
                "give a class name such as AUC, BinaryAccuracy or MeanSquaredError"
            )
        is_share = _SHARE.fullmatch(self.metric)
        if is_share and (self.at_least or 0) > 1:
            raise InputError(
                f"{self.metric} is at most 1, so at_least={self.at_least:g} could never bless a "
                "model; give a share such as 0.9"
            )
        if (is_share or _LOSS.fullmatch(self.metric)) and (self.at_most or 0) < 0:
            raise InputError(f"{self.metric} is never negative, so no model could be blessed")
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
    label_key: str,
    sample_weight_key: str | None = None,
    thresholds: Sequence[Threshold] = (),
    *,
    task: Problem | None = None,
    slices: Sequence[str] = (),
    transform: bool = True,
) -> tfma.EvalConfig:
    """Build one for raw examples.

    With `transform`, the model was exported with its Transform graph.
    """
    _check(thresholds, task, slices)
    names = dict.fromkeys([*(t.metric for t in thresholds), *_REPORTED[task], "ExampleCount"])
    metrics = {name: tfma.MetricConfig(class_name=name) for name in names}
    sliced = dict.fromkeys([*slices, *(t.slice for t in thresholds if t.slice)])

    # A plain threshold would hold for every slice, however few rows it has.
    def demand(metric: tfma.MetricConfig, threshold: object, feature: str | None) -> None:
        metric.per_slice_thresholds.add(slicing_specs=[_slicing(feature)], threshold=threshold)

    for threshold in thresholds:
        demand(metrics[threshold.metric], threshold.metric_config().threshold, threshold.slice)
    for feature in sliced:  # Evaluator would otherwise pass over a feature that is not in the data.
        demand(metrics["ExampleCount"], {"value_threshold": {"lower_bound": {"value": 0}}}, feature)
    guard = tfma.MetricConfig(class_name=_guard(thresholds, task).__name__, module=guards.__name__)
    demand(guard, {"value_threshold": {"upper_bound": {"value": 0}}}, None)

    model = tfma.ModelSpec(
        signature_name=DEFAULT_SIGNATURE,
        label_key=label_key,
        example_weight_key=sample_weight_key,
        preprocessing_function_names=[TRANSFORM_SIGNATURE] if transform else [],
    )
    return tfma.EvalConfig(
        model_specs=[model],
        slicing_specs=[_slicing(feature) for feature in (None, *sliced)],
        metrics_specs=[tfma.MetricsSpec(metrics=[*metrics.values(), guard])],
    )


def _slicing(feature: str | None) -> tfma.SlicingSpec:
    return tfma.SlicingSpec(feature_keys=[feature] if feature else [])


def _task_of(metric: str) -> Problem | None:
    if _BINARY.fullmatch(metric):
        return "binary"
    return "multiclass" if _MULTICLASS.fullmatch(metric) else None


def implied_task(thresholds: Sequence[Threshold]) -> Problem | None:
    """Return the task, where the metrics leave no doubt of what a model's outputs mean."""
    # Picking the largest output works on logits too.
    reading = [t.metric for t in thresholds if not t.metric.endswith("CategoricalAccuracy")]
    is_regression = thresholds and all(t.metric.endswith("Error") for t in thresholds)
    return next(filter(None, map(_task_of, reading)), "regression" if is_regression else None)


def _guard(thresholds: Sequence[Threshold], task: Problem | None) -> type:
    task = task or implied_task(thresholds)
    classes = {"binary": guards.NotProbabilities, "multiclass": guards.NotDistributions}
    return classes.get(task or "", guards.NotFinite)


def _check(thresholds: Sequence[Threshold], task: Problem | None, slices: Sequence[str]) -> None:
    if not (thresholds or task):
        raise InputError("without thresholds or a task no model is ever blessed; give either")
    if task not in _REPORTED:
        raise InputError(f"the task is {task!r}; give binary, multiclass or regression")
    if isinstance(slices, str):
        raise InputError(f"slices is {slices!r}; give a list of feature names")
    for one in thresholds:
        if task and _task_of(one.metric) not in (None, task):
            raise InputError(
                f"{one.metric} is for {_task_of(one.metric)} models, and the task is {task}; "
                f"use a metric such as {_REPORTED[task][0]}"
            )
        for other in thresholds:
            same = (one.metric, one.slice) == (other.metric, other.slice)
            least, most = one.at_least, other.at_most
            if same and least is not None and most is not None and least > most:
                raise InputError(
                    f"no model can have {one.metric} at least {least:g} and at most {most:g}; "
                    "mend one of the two"
                )
