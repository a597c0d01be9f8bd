"""Packing at production size: the time to step 1 and the memory, from a cold and a warm cache."""

import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import Convoy
from benchmarks.speed import peak_megabytes

FILE_BYTES = 250_000_000
_ROW_BYTES = 28 * 28 * 4  # the cnn workload's


class Start(NamedTuple):
    seconds: float
    packing_seconds: float
    peak_megabytes: float


def write_parquet(folder, size):
    """Noise, which does not compress. No two files are alike, so the cache needs each."""
    folder.mkdir()
    rows = min(size, FILE_BYTES) // _ROW_BYTES
    for number in range(max(1, size // FILE_BYTES)):
        random = np.random.default_rng(number)
        x = pa.FixedSizeListArray.from_arrays(random.random(rows * 28 * 28, np.float32), 28 * 28)
        table = pa.table({"x": x, "y": random.integers(10, size=rows)})
        pq.write_table(table, folder / f"part-{number}.parquet", use_dictionary=False)
    return folder


def _with_children(pids):
    found = list(pids)
    for pid in pids:
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                found += listing.read_text().split()
    return found


def start(data, folder, cache):
    started, peak = time.time(), 0
    with contextlib.closing(Convoy(data, folder, 1, flags=["--cache-dir", cache])) as job:
        while job.is_running():
            time.sleep(0.25)
            peak = max(peak, peak_megabytes(_with_children(job.pids())))
        first_step = job.steps()[0][0]
        phases = {e["phase"]: e["time"] for e in reversed(job.events("phase"))}
    return Start(first_step - started, phases["restoring"] - phases["packing"], peak)


def measure(folder, size, rounds):
    """A first run, and the middle one of those that follow it."""
    os.environ["WORKLOAD"] = "cnn"
    folder.mkdir()
    data = write_parquet(folder / "data", size)
    first, *later = (start(data, folder / f"run-{n}", folder / "cache") for n in range(1 + rounds))
    shutil.rmtree(folder)
    return first, sorted(later)[rounds // 2]
