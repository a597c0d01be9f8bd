"""The settings of the model gate."""

from typing import Annotated

from pydantic import Field

from tfx_convoy.config.options import Name, Problem
from tfx_convoy.documents import Settings

TOLERANCE = 0.03


class Gate(Settings):
    """How a new model is compared with the served one."""

    tolerance: Annotated[float, Field(ge=0)] | None = TOLERANCE
    """It is the share of the loss by which it may be worse. None turns the comparison off."""


class Target(Settings):
    """What a model predicts. The names are among Transform's outputs, or else in the examples."""

    task: Problem
    label_key: Name
    sample_weight_key: Name | None = None
