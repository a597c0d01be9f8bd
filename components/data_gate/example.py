"""A model is served, and then a day arrives on which the labels have lost their rows.

tfx-convoy run components/data_gate/example.py
"""

import random
from pathlib import Path

import tensorflow as tf
from tfx import v1 as tfx

from tfx_convoy.components import Baseline, CsvSpans, DataGate, Spans

ROOT = Path("runs/data-gate-example").absolute()


def write_days() -> None:
    (ROOT / "days").mkdir(parents=True)
    chance = random.Random(0)
    for day in (1, 2, 3):
        sizes = [chance.uniform(20, 200) for _ in range(300)]
        prices = [3 * size + chance.gauss(0, 30) for size in sizes]
        if day == 3:
            chance.shuffle(prices)
        lines = [f"{size:.1f},{price:.0f}" for size, price in zip(sizes, prices, strict=True)]
        (ROOT / f"days/{day}.csv").write_text("\n".join(["size,price", *lines]))


def serve_a_model() -> None:
    """It stands for one that an earlier night has pushed."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")])
    def price(examples: tf.Tensor) -> tf.Tensor:
        spec = {"size": tf.io.FixedLenFeature([1], tf.float32)}
        return 3 * tf.io.parse_example(examples, spec)["size"]

    tf.saved_model.save(tf.Module(), str(ROOT / "serving/1"), price)


def create_pipeline() -> tfx.dsl.Pipeline:
    if not ROOT.exists():
        write_days()
        serve_a_model()
    example_gen = CsvSpans(
        ROOT / "days",
        spans=Spans(pattern="{SPAN}.csv", newest=3),
        test_split=True,
        root=ROOT,
        serving_dir=ROOT / "serving",
    )
    baseline = Baseline(ROOT / "serving")
    data_gate = DataGate(
        example_gen.outputs["examples"],
        baseline.outputs["model"],
        task="regression",
        label_key="price",
    )
    return tfx.dsl.Pipeline(
        pipeline_name="data-gate-example",
        pipeline_root=str(ROOT / "artifacts"),
        components=[example_gen, baseline, data_gate],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            str(ROOT / "metadata.db")
        ),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
