"""The Trainer's example, with its model held to a threshold and to the last pushed one.

tfx-convoy run components/evaluator/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import Baseline, Evaluator
from tfx_convoy.pipelines import Threshold, eval_config

TRAINING = runpy.run_path(str(Path(__file__).parents[1] / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    example_gen, *_, trainer = training = TRAINING["training_components"]()
    baseline = Baseline(serving_dir=TRAINING["ROOT"] / "products")
    threshold = Threshold(metric="MeanAbsoluteError", at_most=0.05, max_regression=0.01)
    evaluator = Evaluator(
        examples=example_gen.outputs["examples"],
        model=trainer.outputs["model"],
        baseline_model=baseline.outputs["model"],
        eval_config=eval_config("product", thresholds=[threshold], transform=False),
    )
    return TRAINING["pipeline_of"]([*training, baseline, evaluator])
