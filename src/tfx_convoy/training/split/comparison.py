"""Compares a layer's call on all rows with its calls on parts of them, and names what differs."""

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.training import keras_internals

_TOLERANCES = {"float16": 2e-2, "bfloat16": 5e-2}
_TOLERANCE = 2e-4
_ROUNDING = float(np.finfo(np.float32).eps)  # of the target, which is a mean of the outputs


@dataclass
class LayerRun:
    """One call of a layer, on all rows or on some."""

    share: float = 1
    outputs: list[Any] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    changes: list[Any] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)
    weight_gradients: list[Any] = field(default_factory=list)
    """As the tape gives them, which for a table is as slices."""
    inner: list[tuple[keras.Layer, list[Any]]] = field(default_factory=list)
    exchanged: list[Any] = field(default_factory=list)


def difference(
    layer: keras.Layer, whole: LayerRun, runs: list[LayerRun], written: list[Any]
) -> str | None:
    halves = [_TOLERANCES.get(each.compute_dtype, 0) for each in keras_internals.layers_of(layer)]
    tolerance = max(_TOLERANCE, *halves)

    def differs(expected: Any, actual: Any, scale: float = 0) -> bool:
        expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
        if expected.shape != actual.shape:
            return True
        scale = max(scale, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        return not np.allclose(actual, expected, 0, tolerance * scale + 1e-12, equal_nan=True)

    def differ_joined(expected: Any, parts: list[Any]) -> bool:
        if not isinstance(expected, tf.Tensor) or expected.dtype == tf.string:
            return False
        if all(part.shape == expected.shape for part in parts):
            pairs = zip(parts, runs, strict=True)
            return differs(expected, sum(np.asarray(p, np.float64) * r.share for p, r in pairs))
        is_alike = all(part.shape[1:] == expected.shape[1:] for part in parts)
        return not is_alike or differs(expected, np.concatenate(parts))

    def differ_in_outputs(expected: list[Any], parts: list[list[Any]]) -> bool:
        if any(len(part) != len(expected) for part in parts):
            return True
        return any(differ_joined(x, [p[n] for p in parts]) for n, x in enumerate(expected))

    for output in (each for each in whole.outputs if each is not None):
        kind = output.dtype if isinstance(output, tf.Tensor) else tf.string
        if not (kind.is_floating or kind.is_integer or kind.is_bool):
            return f"{layer.name} has an output that is no dense tensor of real numbers"
    if differ_in_outputs(whole.outputs, [run.outputs for run in runs]):
        for (inner, expected), *parts in zip(whole.inner, *(r.inner for r in runs), strict=False):
            if differ_in_outputs(expected, [outputs for _, outputs in parts]):
                return f"what the layer {inner.name} gives for a row depends on the other rows"
        return f"what {layer.name} gives for a row depends on the other rows"
    if differ_in_outputs(whole.losses, [run.losses for run in runs]):
        return f"a loss that {layer.name} adds with add_loss is no mean over the rows"
    for variable, expected, *parts in zip(
        written, whole.changes, *(r.changes for r in runs), strict=True
    ):
        # Its own rounding hides changes below a millionth of its value.
        if differs(expected, sum(parts), 1e-2 * np.abs(np.float64(variable)).max(initial=0)):
            return f"the update of {variable.name.removesuffix(':0')} depends on the split"
    # A gradient that is truly 0 is all rounding, so each is held to the largest.
    scale = max((np.abs(np.float64(each)).max(initial=0) for each in whole.gradients), default=0)
    scale = max(scale, _ROUNDING / tolerance)  # Behind a saturated softmax, all of them are 0.
    for expected, *parts in zip(whole.gradients, *(run.gradients for run in runs), strict=True):
        if differs(expected, sum(np.float64(part) for part in parts), scale):
            return f"a gradient in {layer.name} depends on the split"
    return None
