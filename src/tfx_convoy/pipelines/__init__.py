"""Builders for complete pipelines."""

from tfx_convoy.errors import require_extra

require_extra("tfx", "tfx", purpose="tfx_convoy.pipelines")

from tfx_convoy.pipelines.standard import standard_pipeline  # noqa: E402
from tfx_convoy.pipelines.thresholds import Threshold, eval_config  # noqa: E402

__all__ = ["Threshold", "eval_config", "standard_pipeline"]
