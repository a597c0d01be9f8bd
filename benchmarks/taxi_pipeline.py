"""TFX's own taxi module on its trips. Our Trainer and TFX's take turns, for $ROUNDS rounds."""

import os
from pathlib import Path

from tfx import __path__ as tfx_folders
from tfx import v1 as tfx

from tfx_convoy.components import Distribution, Trainer

HOME, ROOT = Path(tfx_folders[0], "examples/chicago_taxi_pipeline"), Path.cwd()
MODULE = str(HOME / "taxi_utils_native_keras.py")


def create_pipeline():
    example_gen = tfx.components.CsvExampleGen(input_base=str(HOME / "data/simple"))
    examples = example_gen.outputs["examples"]
    statistics = tfx.components.StatisticsGen(examples=examples)
    schema_gen = tfx.components.SchemaGen(statistics.outputs["statistics"])
    schema = schema_gen.outputs["schema"]
    transform = tfx.components.Transform(
        examples, schema, module_file=MODULE, disable_statistics=True
    )
    given = {
        "module_file": MODULE,
        "examples": transform.outputs["transformed_examples"],
        "transform_graph": transform.outputs["transform_graph"],
        "schema": schema,
        "train_args": tfx.proto.TrainArgs(num_steps=int(os.environ["STEPS"])),
        "eval_args": tfx.proto.EvalArgs(num_steps=100),
    }
    nodes = [example_gen, statistics, schema_gen, transform]
    for number in range(int(os.environ["ROUNDS"])):
        for trainer in (
            Trainer(**given, distribution=Distribution(workers=2)).with_id(f"ours{number}"),
            tfx.components.Trainer(**given).with_id(f"stock{number}"),
        ):
            trainer.add_upstream_node(nodes[-1])
            nodes.append(trainer)
    return tfx.dsl.Pipeline(
        "taxi",
        f"{ROOT}/artifacts",
        components=nodes,
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            f"{ROOT}/metadata.db"
        ),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
