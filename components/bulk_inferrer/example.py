"""Scores a CSV file with the model of the Trainer's example.

tfx-convoy run components/bulk_inferrer/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import BulkInferrer

TRAINING = runpy.run_path(str(Path(__file__).parents[1] / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    rows = TRAINING["ROOT"] / "to-score/orders.csv"
    if not rows.exists():
        rows.parent.mkdir(parents=True, exist_ok=True)
        rows.write_text("order,a,b\n001,0.5,0.8\n002,-0.5,0.4\n")
    *_, trainer = training = TRAINING["training_components"]()
    inferrer = BulkInferrer(model=trainer.outputs["model"], data=rows.parent, keys=["order"])
    return TRAINING["pipeline_of"]([*training, inferrer])
