"""TFX components, and the options that they take."""

from tfx_convoy.core.errors import require_extra

require_extra("tfx", "tfx", purpose="tfx_convoy.components")

from tfx_convoy.components.trainer.component import Trainer  # noqa: E402
from tfx_convoy.components.trainer.options import RunStorage  # noqa: E402
from tfx_convoy.core.options import Checkpoints, Distribution, Recovery  # noqa: E402

__all__ = ["Checkpoints", "Distribution", "Recovery", "RunStorage", "Trainer"]
