"""Evaluator's results in words: its metrics, and a table of why it refused a model."""

from typing import Any

import tensorflow_model_analysis as tfma

from tfx_convoy.gate.verdict import VERDICT, Verdict
from tfx_convoy.pipelines import guards
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.storage import Store

_WHOLE = "all rows"
_ROWS_SHOWN = 30


def overall_metrics(uri: str) -> Metrics:
    found = {
        name: value
        for (where, name, is_baseline), value in _values(uri).items()
        if where == _WHOLE and not is_baseline and name not in guards.ADVICE
    }
    return dict(sorted(found.items(), key=lambda item: (item[0] == "example_count", item[0])))


def gate_lines(blessing_uri: str) -> str:
    verdict = Store(blessing_uri).read_document(VERDICT, Verdict)
    return "\n".join(f"  {line}" for line in verdict.lines()) if verdict else ""


def explain(uri: str) -> str:
    values, result = _values(uri), tfma.load_validation_result(uri)
    rows = []
    advice: list[str] = []
    for part in result.metric_validations_per_slice:
        where = _slice_name(part.slice_key)
        for failure in part.failures:
            name = _metric_name(failure.metric_key)
            value, baseline = (values.get((where, name, model)) for model in (False, True))
            rows.append((name, _number(value), _demand(failure), _number(baseline), where))
            advice += filter(None, [guards.ADVICE.get(name), " ".join(failure.message.split())])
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


def _values(uri: str) -> dict[tuple[str, str, bool], float]:
    """By slice, metric, and whether it is the baseline's."""
    return {
        (
            _slice_name(part.slice_key),
            _metric_name(item.key),
            item.key.model_name == tfma.BASELINE_KEY,
        ): item.value.double_value.value
        for part in tfma.load_metrics(uri)
        for item in part.metric_keys_and_values
        if item.value.HasField("double_value") and not item.key.is_diff
    }


def _metric_name(key: Any) -> str:
    """With several outputs, as Keras names it."""
    return "_".join(filter(None, [key.output_name, key.name]))


def _slice_name(key: Any) -> str:
    pairs = ((one.column, getattr(one, one.WhichOneof("kind"))) for one in key.single_slice_keys)
    texts = (f"{n}={v.decode(errors='replace') if isinstance(v, bytes) else v}" for n, v in pairs)
    return ", ".join(texts) or _WHOLE


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.4g}"


def _demand(failure: Any) -> str:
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
