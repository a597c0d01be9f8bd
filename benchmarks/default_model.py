"""The model that `init` writes, through its whole pipeline, against untuned boosted trees.

It takes at most 30,000 rows of a table. Our side is given only the label, the task, and that
titanic's tickets are text.
"""

import ast
import re
import subprocess
import sys
import time

import pandas as pd

from benchmarks import public_tables
from tfx_convoy.errors import NotBlessedError

CLI = [sys.executable, "-m", "tfx_convoy.cli"]


def convoy(folder, *arguments):
    ended = subprocess.run([*CLI, *arguments], cwd=folder, capture_output=True, text=True)
    if ended.returncode not in (0, NotBlessedError.exit_code):
        raise RuntimeError(ended.stdout + ended.stderr)
    return ended.stdout


def our_error(table, folder):
    """With the commands that a user types, and no setting of ours but the task."""
    known, held_out = table.split()
    (folder / "data").mkdir(parents=True)
    known.to_csv(folder / "data/rows.csv", index=False)
    held_out.drop(columns=table.label).to_csv(folder / "held-out.csv", index=False)
    given = "--data", "data", "--label", table.label, "--task", table.task, *table.flags
    convoy(folder, "init", "own", *given)
    (folder / "run.log").write_text(convoy(folder, "run", "own/pipeline.py"))
    (model,) = folder.glob("own/runs/artifacts/Trainer/model/*")
    convoy(folder, "predict", model, "held-out.csv", "--output", "scores.parquet")
    listed = re.search(r"^CLASSES = (\[.*?\])", (folder / "own/model.py").read_text(), re.S | re.M)
    classes = listed and ast.literal_eval(listed[1])
    answers = pd.read_parquet(folder / "scores.parquet").to_numpy()
    return public_tables.error(table, held_out[table.label], answers, classes)


def rows(folder, names=public_tables.TABLES):
    for name in names:
        table, started = public_tables.TABLES[name], time.monotonic()
        ours = our_error(table, folder / name)
        seconds = time.monotonic() - started
        theirs = public_tables.boosted_trees_error(table)
        kind = f"{table.task}: {table.traits}"
        pushed = "yes" if any((folder / name).glob("own/runs/serving/[0-9]*")) else "no"
        errors = f"{ours:.4g}", f"{theirs:.4g}", f"{ours / theirs:.3f}"
        yield name, kind, *errors, pushed, f"{seconds:.0f} s"
