"""Turns TFMA's metrics into plain numbers with plain names."""

import math

import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.proto.metrics_for_slice_pb2 import MetricKey, SliceKey

from tfx_convoy.gate.options import GUARD_ADVICE

_WHOLE = "all rows"


def overall_metrics(uri: str) -> dict[str, float]:
    found = {
        name: value
        for (where, name, is_baseline), value in values_in(uri).items()
        if where == _WHOLE and not is_baseline and name not in GUARD_ADVICE and math.isfinite(value)
    }
    return dict(sorted(found.items(), key=lambda item: (item[0] == "example_count", item[0])))


def values_in(uri: str) -> dict[tuple[str, str, bool], float]:
    """Index the values by slice, by metric, and by whether they are the baseline's."""
    return {
        (
            slice_name(part.slice_key),
            metric_name(item.key),
            item.key.model_name == tfma.BASELINE_KEY,
        ): item.value.double_value.value
        for part in tfma.load_metrics(uri)
        for item in part.metric_keys_and_values
        if item.value.HasField("double_value") and not item.key.is_diff
    }


def metric_name(key: MetricKey) -> str:
    """Name it as Keras does if there are several outputs."""
    return "_".join(filter(None, [key.output_name, key.name]))


def slice_name(key: SliceKey) -> str:
    pairs = ((one.column, getattr(one, one.WhichOneof("kind"))) for one in key.single_slice_keys)
    texts = (f"{n}={v.decode(errors='replace') if isinstance(v, bytes) else v}" for n, v in pairs)
    return ", ".join(texts) or _WHOLE
