"""Reads a threshold on a change by TFMA's intervals. TFMA's own check reads the point value."""

import tensorflow_model_analysis as tfma
from google.protobuf.message import Message
from tensorflow_model_analysis.proto.metrics_for_slice_pb2 import SliceKey
from tensorflow_model_analysis.proto.validation_result_pb2 import ValidationFailure


def failed_changes(uri: str) -> list[tuple[SliceKey, ValidationFailure]]:
    """List each with its slice, or none if the model has failed in another way too."""
    result = tfma.load_validation_result(uri)
    parts = result.metric_validations_per_slice
    failures = [(part.slice_key, each) for part in parts for each in part.failures]
    is_about_changes = all(each.metric_key.is_diff and not each.message for _, each in failures)
    return failures if is_about_changes and not result.missing_slices else []


def with_intervals(config: tfma.EvalConfig) -> tfma.EvalConfig:
    """Ask for confidence intervals, and drop every threshold on a change."""
    changed = tfma.EvalConfig()
    changed.CopyFrom(config)
    changed.options.compute_confidence_intervals.value = True
    intervals = changed.options.confidence_intervals
    intervals.method = intervals.JACKKNIFE
    _clear_changes(changed)
    return changed


def _clear_changes(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name == "change_threshold":
            message.ClearField(field.name)
        elif field.message_type:
            is_map = field.message_type.GetOptions().map_entry
            for each in value.values() if is_map else value if field.is_repeated else [value]:
                if hasattr(each, "ListFields"):
                    _clear_changes(each)


def are_chance(failures: list[tuple[SliceKey, ValidationFailure]], uri: str) -> bool:
    """Tell whether each change's interval, in the evaluation at `uri`, reaches what is allowed."""
    found = [
        (part.slice_key, each)
        for part in tfma.load_metrics(uri)
        for each in part.metric_keys_and_values
    ]
    for where, failure in failures:
        (metric,) = (each for at, each in found if at == where and each.key == failure.metric_key)
        threshold, interval = failure.metric_threshold.change_threshold, metric.confidence_interval
        if threshold.HasField("relative") or not metric.HasField("confidence_interval"):
            return False
        if threshold.direction == tfma.MetricDirection.HIGHER_IS_BETTER:
            reaches = interval.upper_bound.double_value.value >= threshold.absolute.value
        else:
            reaches = interval.lower_bound.double_value.value <= threshold.absolute.value
        if not reaches:
            return False
    return True
