"""A pipeline around one of TFX's own example modules, with a Trainer for each way of running it."""

import json
import os
from pathlib import Path

import tensorflow_model_analysis as tfma
from tfx import v1 as tfx

from tfx_convoy.components import (
    Checkpoints,
    Distribution,
    Evaluator,
    Pusher,
    RunStorage,
    ServingCheck,
    Trainer,
)

GIVEN = json.loads(os.environ["EXAMPLE"])
ROOT = Path.cwd()
DISTRIBUTIONS = {"one": Distribution(), "tpu": Distribution(strategy="tpu", devices_per_worker=4)}


def branch(name, examples, schema, transform):
    trainer = Trainer(
        module_file=GIVEN["module"],
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        schema=schema,
        train_args=tfx.proto.TrainArgs(num_steps=600),
        eval_args=tfx.proto.EvalArgs(num_steps=20),
        distribution=DISTRIBUTIONS.get(name, Distribution(workers=2)),
        checkpoints=Checkpoints(every_steps=100),
        run_storage=RunStorage(after_success="keep"),
        legacy_keras=GIVEN["legacy_keras"],
    ).with_id(name)
    model = trainer.outputs["model"]
    check = ServingCheck(model=model, examples=examples, label_key=GIVEN["raw_label"])
    bound = {"value_threshold": {"lower_bound": {"value": 0.7}}}
    metric = tfma.MetricConfig(class_name=GIVEN["metric"], threshold=bound)
    config = tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(signature_name="serving_default", **GIVEN["model_spec"])],
        metrics_specs=[tfma.MetricsSpec(metrics=[metric])],
        slicing_specs=[tfma.SlicingSpec()],
    )
    evaluator = Evaluator(examples=examples, model=model, eval_config=config)
    pusher = Pusher(
        model=model,
        model_blessing=evaluator.outputs["blessing"],
        infra_blessing=check.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": f"{ROOT}/{name}"}),
    )
    return [trainer, *(x.with_id(f"{type(x).__name__}_{name}") for x in (check, evaluator, pusher))]


def create_pipeline():
    is_csv = any(Path(GIVEN["data"]).glob("*.csv"))
    source = tfx.components.CsvExampleGen if is_csv else tfx.components.ImportExampleGen
    examples = (example_gen := source(input_base=GIVEN["data"])).outputs["examples"]
    statistics = tfx.components.StatisticsGen(examples=examples)
    schema_gen = tfx.components.SchemaGen(statistics.outputs["statistics"])
    schema = schema_gen.outputs["schema"]
    transform = tfx.components.Transform(
        examples, schema, module_file=GIVEN["module"], disable_statistics=True
    )
    branches = [
        part for name in GIVEN["runs"] for part in branch(name, examples, schema, transform)
    ]
    return tfx.dsl.Pipeline(
        "example",
        f"{ROOT}/artifacts",
        components=[example_gen, statistics, schema_gen, transform, *branches],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            f"{ROOT}/metadata.db"
        ),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
