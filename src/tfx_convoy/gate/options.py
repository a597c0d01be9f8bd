"""The settings of the model gate."""

from typing import Annotated

from pydantic import Field

from tfx_convoy.documents import Settings


class Gate(Settings):
    """How a new model is compared with the served one."""

    tolerance: Annotated[float, Field(ge=0)] | None = 0.03
    """The share of the loss by which it may be worse. None turns the comparison off."""
