"""The Trainer's example data, held to schema.pbtxt. Lower a `max` there to see the run stop.

tfx-convoy run components/schema_check/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import SchemaCheck

TRAINING = runpy.run_path(str(Path(__file__).parents[1] / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    example_gen, statistics_gen, *_ = TRAINING["training_components"]()
    curated = tfx.components.ImportSchemaGen(str(Path(__file__).with_name("schema.pbtxt")))
    check = SchemaCheck(
        statistics=statistics_gen.outputs["statistics"], schema=curated.outputs["schema"]
    )
    return TRAINING["pipeline_of"]([example_gen, statistics_gen, curated, check])
