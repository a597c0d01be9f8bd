"""A year of a seasonal table, month by month, with the commands that a user types."""

import re
import shutil
import subprocess
import time
from typing import NamedTuple

import pandas as pd

from benchmarks import public_tables
from benchmarks.default_model import CLI, convoy
from benchmarks.nights.tables import by_period

_TIMED = 3
_GATES = re.compile(r"^(?:CsvSpans|DataGate|Evaluator) +done in ([\d.]+) s$", re.M)


class Night(NamedTuple):
    status: int
    seconds: float
    in_gates: float
    """In the components that hold the gates."""
    output: str


def months():
    rows = public_tables.weather().drop(columns="humid")
    moments = pd.to_datetime(rows[["month", "day", "hour"]].assign(year=2013))
    table = rows.drop(columns=["month", "day", "hour"]).assign(time=moments)
    return by_period(table, moments, "M", "2013-01-01")


def run(folder, file="own/pipeline.py"):
    started = time.monotonic()
    ended = subprocess.run([*CLI, "run", file], cwd=folder, capture_output=True, text=True)
    seconds, in_gates = time.monotonic() - started, sum(map(float, _GATES.findall(ended.stdout)))
    return Night(ended.returncode, seconds, in_gates, ended.stdout + ended.stderr)


def with_the_stock_gate(folder):
    """The next night with no task, so that TFMA alone compares the models. It leaves no trace."""
    shutil.copytree(folder / "own", folder / "kept")
    text = re.sub(r"task=.*", "task=None,", (folder / "own/pipeline.py").read_text())
    threshold = 'Threshold(metric="CosineSimilarity", at_least=-1, max_regression=2)'
    (folder / "own/stock.py").write_text(text.replace("=THRESHOLDS", f"=[{threshold}]"))
    night = run(folder, "own/stock.py")
    shutil.rmtree(folder / "own")
    (folder / "kept").rename(folder / "own")
    return night


def nights(spans, label, folder):
    """Yield each night, and for the last few its peer too."""
    (folder / "data").mkdir(parents=True)
    for number, (name, rows) in enumerate(spans):
        rows.to_csv(folder / f"data/{name}.csv", index=False)
        if not number:
            given = "--data", "data", "--label", label, "--spans", "{YYYY}-{MM}-{DD}.csv"
            convoy(folder, "init", "own", *given)
        peer = with_the_stock_gate(folder) if number >= len(spans) - _TIMED else None
        yield run(folder), peer
