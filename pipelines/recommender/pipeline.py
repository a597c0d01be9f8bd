"""Which films should a user see next? Retrieval finds candidates, and a ranker orders them.

    tfx-convoy run pipelines/recommender/pipeline.py

The data is generated; see generate.py. recommend.py asks the pushed models.
"""

from pathlib import Path
from typing import Any

import tensorflow_model_analysis as tfma
from generate import write_views
from tfx import v1 as tfx

from tfx_convoy.components import (
    Baseline,
    CsvSpans,
    Distribution,
    Evaluator,
    Promotion,
    Pusher,
    ServingCheck,
    Trainer,
)
from tfx_convoy.pipelines import Threshold

ROOT = Path("runs/recommender").absolute()
HEADS = {"liked": "liked", "hours": "hours"}  # each output's label
THRESHOLDS = {
    "liked": Threshold(metric="AUC", at_least=0.85, max_regression=0.01),
    "hours": Threshold(metric="MeanAbsoluteError", at_most=0.2, max_regression=0.01),
}


def trained_and_pushed(name: str, examples: Any, **options: Any) -> list[Any]:
    """The Trainer comes first. With labels, Evaluator must bless the model too."""
    folder = str(ROOT / "serving" / name)
    trainer = Trainer(
        examples=examples,
        module_file=Path(__file__).with_name(f"{name}.py"),
        global_batch_size=256,
        distribution=Distribution(workers=2),
        **options,
    )
    model = trainer.outputs["model"]
    check = ServingCheck(model=model, examples=examples, serving_dir=folder)
    components, blessing = [trainer, check], None
    if "label_key" in options:
        baseline = Baseline(folder)
        evaluator = Evaluator(examples, model, baseline.outputs["model"], eval_config=for_heads())
        components += [baseline, evaluator]
        blessing = evaluator.outputs["blessing"]
    pusher = Pusher(
        model=model,
        model_blessing=blessing,
        infra_blessing=check.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": folder}),
        promotion=Promotion(model_name=name, config_file=str(ROOT / "serving/models.config")),
    )
    return [each.with_id(f"{type(each).__name__}_{name}") for each in [*components, pusher]]


def for_heads() -> tfma.EvalConfig:
    return tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(signature_name="serving_default", label_keys=HEADS)],
        metrics_specs=[
            tfma.MetricsSpec(output_names=[head], metrics=[threshold.metric_config()])
            for head, threshold in THRESHOLDS.items()
        ],
    )


def create_pipeline() -> tfx.dsl.Pipeline:
    if not (data := ROOT / "data").exists():  # writing it again would count as new data
        write_views(data)
    views = CsvSpans(data)
    examples = views.outputs["examples"]
    return tfx.dsl.Pipeline(
        pipeline_name="recommender",
        pipeline_root=str(ROOT / "artifacts"),
        components=[
            views,
            *trained_and_pushed("retrieval", examples, epochs=6),
            *trained_and_pushed("ranker", examples, epochs=6, label_key=HEADS),
        ],
        enable_cache=True,
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            str(ROOT / "metadata.db")
        ),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
