"""Programs whose input matters: one that decodes images, TFX's taxi module, and a late resume."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from ml_metadata import metadata_store, proto

from benchmarks import speed
from benchmarks.contenders import Script

IMAGES, IMAGE_BATCH, IMAGE_STEPS = 1280, 64, 200
TAXI_STEPS = 10_000


def write_images(folder):
    """They are 500 by 375, as is usual in ImageNet, and about as large."""
    random = np.random.default_rng(0)
    for number in range(IMAGES):
        coarse = tf.image.resize(random.uniform(0, 235, (24, 32, 3)), (375, 500), "bicubic")
        pixels = tf.saturate_cast(coarse + random.uniform(0, 20, (375, 500, 3)), tf.uint8)
        file = folder / str(number % 2) / f"{number}.jpg"
        tf.io.write_file(str(file), tf.io.encode_jpeg(pixels, quality=90))
    return folder


def _step_ms(data, folder, ways):
    """The scripts run at the same time, and the slowest counts."""
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(contextlib.closing(way(data, folder / str(number), IMAGE_STEPS)))
            for number, way in enumerate(ways)
        ]
        while sum(job.is_running() for job in jobs):
            time.sleep(0.25)
    return max(speed.steady_ms(job.steps(), IMAGE_STEPS) for job in jobs)


def image_rows(folder, rounds):
    script = functools.partial(Script, script="image_script.py", batch=IMAGE_BATCH)
    half = functools.partial(script, workers=0, batch=IMAGE_BATCH // 2)
    contenders = {
        speed.ALONE: [functools.partial(script, workers=0)],
        speed.ON_TWO: [script],
        "limit": [functools.partial(half, core=core) for core in (0, 1)],
    }
    data, times = write_images(folder / "images"), {title: [] for title in contenders}
    for number in range(rounds):
        for title, ways in contenders.items():
            times[title].append(_step_ms(data, folder / f"images-{title}-{number}", ways))
    for title, own in times.items():
        others = [speed.ALONE] * (title != speed.ALONE) + ["limit"] * (title == speed.ON_TWO)
        ratios = [speed.ratio(times[n], own) + " of limit" * (n == "limit") for n in others]
        yield "images", title, speed.spread(own), "; ".join(ratios), "", "", ""


def taxi_seconds(folder, rounds):
    """Return the seconds of each round's Trainer, ours and then TFX's, by ML Metadata's clock."""
    (place := folder / "taxi-module").mkdir()
    pipeline = Path(__file__).with_name("taxi_pipeline.py")
    subprocess.run(
        [sys.executable, "-m", "tfx_convoy.cli", "run", pipeline],
        cwd=place,
        env=os.environ | {"STEPS": str(TAXI_STEPS), "ROUNDS": str(rounds)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    config = proto.ConnectionConfig(sqlite={"filename_uri": str(place / "metadata.db")})
    store = metadata_store.MetadataStore(config)

    def seconds(node):
        context = store.get_context_by_type_and_name("node", f"taxi.{node}")
        (execution,) = store.get_executions_by_context(context.id)
        return (execution.last_update_time_since_epoch - execution.create_time_since_epoch) / 1000

    return [[seconds(f"{side}{n}") for n in range(rounds)] for side in ("ours", "stock")]
