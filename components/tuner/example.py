"""A search of four trials, whose best values go to a Trainer.

tfx-convoy run components/tuner/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import Trainer, Tuner

HERE = Path(__file__).parent
TRAINING = runpy.run_path(str(HERE.parent / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    example_gen, statistics_gen, schema_gen, _ = TRAINING["training_components"]()
    training = {
        "examples": example_gen.outputs["examples"],
        "schema": schema_gen.outputs["schema"],
        "module_file": HERE / "model.py",
        "steps": 300,
        "label_key": "product",
        "global_batch_size": 32,
    }
    tuner = Tuner(**training, trials=4, objective="mae", parallel=2)
    best = tuner.outputs["best_hyperparameters"]
    trainer = Trainer(**training, hyperparameters=best).with_id("TunedTrainer")
    return TRAINING["pipeline_of"]([example_gen, statistics_gen, schema_gen, tuner, trainer])
