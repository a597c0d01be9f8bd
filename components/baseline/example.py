"""A warm start from the model that the Pusher's example has pushed, if it has run.

tfx-convoy run components/pusher/example.py
tfx-convoy run components/baseline/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import Baseline, Trainer

TRAINING = runpy.run_path(str(Path(__file__).parents[1] / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    example_gen, statistics_gen, schema_gen, _ = TRAINING["training_components"]()
    baseline = Baseline(serving_dir=TRAINING["ROOT"] / "products")
    trainer = Trainer(
        examples=example_gen.outputs["examples"],
        schema=schema_gen.outputs["schema"],
        base_model=baseline.outputs["model"],
        module_file=TRAINING["HERE"] / "model.py",
        steps=20,
        custom_config={"units": 32},
        label_key="product",
        global_batch_size=32,
    ).with_id("FineTuner")
    return TRAINING["pipeline_of"]([example_gen, statistics_gen, schema_gen, baseline, trainer])
