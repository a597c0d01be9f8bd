"""Decides whether a lane may read and prepare only its own rows of a module's batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfx_convoy.data.feed import Batching
from tfx_convoy.training import graphs
from tfx_convoy.training.model.features import Features
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Lane
from tfx_convoy.training.step.emitter import Emitter, Options, Stages
from tfx_convoy.training.step.partition import markers
from tfx_convoy.training.step.partition.placements import Split
from tfx_convoy.training.step.partition.plan import WHOLE_INPUT
from tfx_convoy.training.step.partition.planning import partition


def for_own_rows(
    features: Features, step: Step
) -> tuple[Callable[[Lane], Batching] | None, str | None]:
    """Return how each lane makes its rows of the batch, or else the reason why it cannot."""
    rows, devices = step.traced.rows, step.devices
    if not all(isinstance(item, tf.io.FixedLenFeature) for item in features.spec.values()):
        return None, "a feature has no fixed length"
    if features.only_picks:
        return lambda _: features, None
    if devices.placement.shards:  # An op's last bits can depend on how many rows it is given.
        return None, None
    specs = {key: tf.TensorSpec([rows, *x.shape], x.dtype) for key, x in features.spec.items()}
    with markers.maps_of_rows():
        function = graphs.trace(features.for_training, specs)
    if not all(x.shape.rank and x.shape[0] == rows for x in function.outputs):
        return None, "inputs_fn returns a tensor that is not known to have a row for each record"
    plan = partition(function, [True] * len(specs), rows, devices.replicas, "all", result=Split(0))
    if plan.exchanges or any(plan.of_kind(WHOLE_INPUT)):
        cause = f"its op {plan.unsplit[0]}" if plan.unsplit else "it"
        return None, f"inputs_fn is not known to treat each row alone: {cause} takes all rows"
    stages = Stages(plan, devices, Options())

    class OwnRows:
        spec, only_picks = features.spec, False

        def __init__(self, lane: Lane) -> None:
            self._lane = lane

        def for_training(self, parsed: dict[str, Any]) -> Any:
            emitter = Emitter(devices, step.slots, self._lane, self._lane.start)
            inputs = [*graphs.tensors_in(parsed), *function.captured_inputs]
            outputs = emitter.emit(stages, inputs, first_row=None, in_turn=False)
            return graphs.shaped_like(function.structured_outputs, outputs)

        def parse_for_training(self, serialized: Any) -> Any:
            return self.for_training(features.read(serialized))

    return OwnRows, None
