"""TFX components, and the options that they take."""

from tfx_convoy.errors import require_extra

require_extra("tfx", "tfx", purpose="tfx_convoy.components")

from tfx_convoy.components.baseline.component import Baseline  # noqa: E402
from tfx_convoy.components.bulk_inferrer.component import BulkInferrer  # noqa: E402
from tfx_convoy.components.csv_spans.component import CsvSpans  # noqa: E402
from tfx_convoy.components.data_gate.component import DataGate  # noqa: E402
from tfx_convoy.components.evaluator.component import Evaluator  # noqa: E402
from tfx_convoy.components.judge.component import Judge  # noqa: E402
from tfx_convoy.components.pusher.component import Pusher  # noqa: E402
from tfx_convoy.components.schema_check.component import SchemaCheck  # noqa: E402
from tfx_convoy.components.serving_check.component import ServingCheck  # noqa: E402
from tfx_convoy.components.trainer.component import Trainer  # noqa: E402
from tfx_convoy.components.trainer.options import RunStorage  # noqa: E402
from tfx_convoy.components.tuner.component import Tuner  # noqa: E402
from tfx_convoy.config.clusters import Kubernetes, Manual, Ray, Resources, Slurm, Vertex  # noqa: E402
from tfx_convoy.config.options import Checkpoints, Diagnostics, Distribution, Packing, Recovery  # noqa: E402
from tfx_convoy.config.tuning import Tuning  # noqa: E402
from tfx_convoy.data.tables.options import CsvFormat, Spans  # noqa: E402
from tfx_convoy.gate.options import Gate  # noqa: E402
from tfx_convoy.serving.options import Demands, Promotion, Server  # noqa: E402
from tfx_convoy.serving.platforms.options import KServe, MlflowRegistry, VertexEndpoint  # noqa: E402

__all__ = [
    "Baseline",
    "BulkInferrer",
    "Checkpoints",
    "CsvFormat",
    "CsvSpans",
    "DataGate",
    "Demands",
    "Diagnostics",
    "Distribution",
    "Evaluator",
    "Gate",
    "Judge",
    "KServe",
    "Kubernetes",
    "Manual",
    "MlflowRegistry",
    "Packing",
    "Promotion",
    "Pusher",
    "Ray",
    "Recovery",
    "Resources",
    "RunStorage",
    "SchemaCheck",
    "Server",
    "ServingCheck",
    "Slurm",
    "Spans",
    "Trainer",
    "Tuner",
    "Tuning",
    "Vertex",
    "VertexEndpoint",
]
