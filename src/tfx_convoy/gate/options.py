"""The settings of the model gate."""

from typing import Annotated

from pydantic import Field

from tfx_convoy.config.options import Name, Problem
from tfx_convoy.documents import Settings

TOLERANCE = 0.03
GUARD_ADVICE = {
    "not_finite": "Some outputs are NaN or infinite.",
    "not_probabilities": "Some outputs lie outside 0 to 1. If they are logits, end the model "
    "with a sigmoid or a softmax: the metrics would misread them.",
    "not_distributions": "Some rows' outputs are not probabilities that add up to 1. If they are "
    "logits, end the model with a softmax: the metrics would misread them.",
}
"""Each of the metrics in `pipelines/guards.py` has a name here, and what a failure means."""


class Gate(Settings):
    """How a new model is compared with the served one."""

    tolerance: Annotated[float, Field(ge=0)] | None = TOLERANCE
    """It is the share of the loss by which it may be worse. None turns the comparison off."""


class Target(Settings):
    """What a model predicts. The names are among Transform's outputs, or else in the examples."""

    task: Problem
    label_key: Name
    sample_weight_key: Name | None = None
