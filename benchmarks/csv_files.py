"""Times `init` on large CSV files beside pandas, and the conversion that precedes a night."""

import functools
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

TITLES = ("File", "init", "pandas.read_csv", "Ratio", "Peak memory", "CsvSpans")
_CHUNK = 100_000
# A child's peak memory counts from its parent's, so a small parent starts the command.
_TIMER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""
_PANDAS = """
import sys, time, pandas
started = time.perf_counter()
pandas.read_csv(sys.argv[1])
print(time.perf_counter() - started)
"""
_CONVERSION = """
import sys, time
from tfx_convoy.components.csv_spans.reading import DataOptions, Reader
from tfx_convoy.data.tables.options import CsvFormat
started = time.perf_counter()
options = DataOptions(spans=None, csv_format=CsvFormat())
Reader(sys.argv[1], options, lambda *task: list(map(*task))).read_into(sys.argv[2], str)
print(time.perf_counter() - started)
"""


class Shape(NamedTuple):
    title: str
    rows: int
    extra_numbers: int = 0
    categories: int = 50


SHAPES = (
    Shape("1,000,000 rows", 1_000_000),
    Shape("10,000,000 rows", 10_000_000),
    Shape("2,000 columns", 10_000, extra_numbers=1986),
    Shape("1,000,000 categories", 3_000_000, categories=1_000_000),
)


def _chunk(shape, start):
    rows = min(_CHUNK // (1 + shape.extra_numbers // 50), shape.rows - start)
    chance = np.random.default_rng(start)
    numbers = chance.normal(size=(6 + shape.extra_numbers, rows)).round(3)
    words = functools.partial(np.char.add, "kind ")
    return {
        "id": np.arange(start, start + rows),
        "day": np.datetime64("2024-01-01") + chance.integers(700, size=rows),
        "age": pa.array(chance.integers(18, 90, rows), mask=chance.random(rows) < 0.05),
        "fee": chance.lognormal(5, 1, rows).round(2),
        "product": words(chance.integers(shape.categories, size=rows).astype(str)),
        "plan": chance.choice(["free", "pro", "team"], rows),
        "city": chance.choice(["Zürich", "New York", "São Paulo", "Oslo"], rows),
        **{f"x{n}": column for n, column in enumerate(numbers)},
        "churned": np.where(numbers[0] + chance.normal(size=rows) > 1, "yes", "no"),
    }


def write(shape, file):
    with file.open("wb") as stream:
        done = 0
        while done < shape.rows:
            table = pa.table(_chunk(shape, done))
            pyarrow.csv.write_csv(table, stream, pyarrow.csv.WriteOptions(include_header=not done))
            done += len(table)


def _init(folder):
    """Return the command's seconds, with Python's start, and its peak memory in megabytes."""
    command = ["init", folder / "project", "--data", folder / "data", "--label", "churned"]
    words = [sys.executable, "-c", _TIMER, sys.executable, "-m", "tfx_convoy.cli", *command]
    return [*map(float, subprocess.check_output(words).split())]


def _seconds(program, *arguments):
    return float(
        subprocess.check_output(
            [sys.executable, "-c", program, *arguments], stderr=subprocess.DEVNULL
        )
    )


def rows(folder):
    for shape in SHAPES:
        (file := folder / "csv/data/table.csv").parent.mkdir(parents=True)
        write(shape, file)
        (ours, peak), theirs = _init(folder / "csv"), _seconds(_PANDAS, file)
        conversion = _seconds(_CONVERSION, file.parent, folder / "csv/examples")
        yield (
            f"{shape.title}, {file.stat().st_size / 1e6:,.0f} MB",
            f"{ours:.1f} s",
            f"{theirs:.1f} s",
            f"{ours / theirs:.1f}",
            f"{peak:.0f} MB",
            f"{conversion:.0f} s",
        )
        shutil.rmtree(folder / "csv")
