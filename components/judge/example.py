"""A canary that prices flats better than stable does, judged on a log of sales.

tfx-convoy run components/judge/example.py
"""

import random
from pathlib import Path

import tensorflow as tf
from tfx import v1 as tfx

from tfx_convoy.components import Judge

ROOT = Path("runs/judge-example").absolute()


def write_version(number: int, rate: float) -> None:
    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, "size")])
    def price(size: tf.Tensor) -> tf.Tensor:
        return rate * size

    tf.saved_model.save(tf.Module(), str(ROOT / f"serving/{number}"), price)


def create_pipeline() -> tfx.dsl.Pipeline:
    if not ROOT.exists():
        write_version(1, rate=2.8)
        write_version(2, rate=3.0)
        chance = random.Random(0)
        sizes = [chance.uniform(20, 200) for _ in range(1000)]
        lines = [f"{size:.1f},{3 * size + chance.gauss(0, 30):.0f}" for size in sizes]
        (ROOT / "sales.csv").write_text("\n".join(["size,price", *lines]))
    return tfx.dsl.Pipeline(
        pipeline_name="judge-example",
        pipeline_root=str(ROOT / "artifacts"),
        components=[Judge(ROOT / "serving", ROOT / "sales.csv", label_key="price")],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(
            str(ROOT / "metadata.db")
        ),
    )
