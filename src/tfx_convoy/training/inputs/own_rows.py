"""Decides whether a lane may read and prepare only its own rows of a module's batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_convoy.data.feed import Batching
from tfx_convoy.training import graphs
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.emitter import on_own_rows
from tfx_convoy.training.step.partition import markers


def for_own_rows(
    features: Features, slots: list[range], devices: Devices
) -> tuple[Callable[[Lane], Batching] | None, str | None]:
    """Return how each lane makes its rows of the batch, or else the reason why it cannot."""
    rows = slots[-1].stop
    if not all(isinstance(item, tf.io.FixedLenFeature) for item in features.spec.values()):
        return None, "a feature has no fixed length"
    if features.only_picks:
        return lambda _: features, None
    if devices.placement.shards:  # An op's last bits can depend on how many rows it is given.
        return None, None
    specs = {key: tf.TensorSpec([rows, *x.shape], x.dtype) for key, x in features.spec.items()}
    with markers.maps_of_rows():
        function = graphs.trace(features.for_training, specs)
    emit, obstacle = on_own_rows(function, [True] * len(specs), slots, devices)
    if not emit:
        return None, f"inputs_fn is not known to treat each row alone: {obstacle}"

    class OwnRows:
        spec, only_picks = features.spec, False

        def __init__(self, lane: Lane) -> None:
            self._lane = lane

        def for_training(self, parsed: dict[str, Any]) -> Any:
            assert emit
            outputs = emit(self._lane, graphs.tensors_in(parsed))
            return graphs.shaped_like(function.structured_outputs, outputs)

        def read(self, serialized: Any) -> dict[str, Any]:
            return features.read(serialized)

        def with_rows_told(self, batch: Any, rows: int) -> Any:
            return batch

    return OwnRows, None
