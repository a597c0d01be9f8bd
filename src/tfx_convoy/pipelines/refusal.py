"""Puts Evaluator's verdict into words."""

import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.proto.validation_result_pb2 import ValidationFailure

from tfx_convoy.components.evaluator.results import metric_name, slice_name, values_in
from tfx_convoy.gate.options import GUARD_ADVICE
from tfx_convoy.gate.verdict import VERDICT, Verdict
from tfx_convoy.storage import Store

_ROWS_SHOWN = 30


def gate_lines(blessing_uri: str) -> str:
    verdict = Store(blessing_uri).read_document(VERDICT, Verdict)
    return "\n".join(f"  {line}" for line in verdict.lines()) if verdict else ""


def explain(uri: str) -> str:
    values, result = values_in(uri), tfma.load_validation_result(uri)
    rows = []
    advice: list[str] = []
    for part in result.metric_validations_per_slice:
        where = slice_name(part.slice_key)
        for failure in part.failures:
            name = metric_name(failure.metric_key)
            value, baseline = (values.get((where, name, model)) for model in (False, True))
            rows.append((name, _number(value), _demand(failure), _number(baseline), where))
            advice += filter(None, [GUARD_ADVICE.get(name), " ".join(failure.message.split())])
    for spec in result.missing_slices:
        advice.append(f"The data has no feature {', '.join(spec.feature_keys)} to slice by.")
    if result.missing_thresholds:
        advice.append("No threshold applies: a first model needs one on a value, not on a change.")
    if len(rows) > _ROWS_SHOWN:
        advice.append(f"{len(rows) - _ROWS_SHOWN} more rows are in {uri}.")
    table = [("metric", "value", "threshold", "baseline", "slice"), *sorted(rows)[:_ROWS_SHOWN]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table] if rows else []
    return "\n".join(f"  {line}" for line in [*lines, *dict.fromkeys(advice)] or [f"See {uri}."])


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _demand(failure: ValidationFailure) -> str:
    threshold = failure.metric_threshold
    if threshold.HasField("change_threshold"):
        change = threshold.change_threshold
        side = ">=" if change.direction == tfma.MetricDirection.HIGHER_IS_BETTER else "<="
        amounts = [f"{change.absolute.value:+g}"] if change.HasField("absolute") else []
        amounts += [f"{change.relative.value:+.3%}"] if change.HasField("relative") else []
        return " and ".join(f"{side} baseline {amount}" for amount in amounts)
    bounds, sides = threshold.value_threshold, {"lower_bound": ">=", "upper_bound": "<="}
    set_sides = (field for field in sides if bounds.HasField(field))
    return " and ".join(f"{sides[field]} {getattr(bounds, field).value:g}" for field in set_sides)
