"""Writes what the installed release leaves behind into `released/NAME`, for all later ones to open.

    unshare -rmun sh -c 'mount -t tmpfs none /srv && python -m tests.promises.record NAME'

It works in /srv/example, so that no stored path tells of the machine.
"""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

from tfx_convoy.system.linux import enter_private_network

HERE = Path(__file__).parent
PLACE = Path("/srv/example")
PROGRAMS = ["model.py", "script.py", "searched.py"]
RUNS = {"run": [], "mesh-run": ["--strategy", "keras-distribution", "--mesh", "model=2"]}


def train_command(folder, name):
    """`folder` has the data, and the run directory of that name."""
    paths = ["--module", folder / "model.py", "--run-dir", folder / name]
    paths += ["--train", folder / "train.gz", "--eval", folder / "eval.gz"]
    options = "--label-key label --steps 40 --global-batch-size 8 --workers 2 --seed 3"
    options += " --eval-every-steps 10 --keep-checkpoints 1 --audit-steps 1-5"
    return ["train", *map(str, paths), *options.split(), *RUNS.get(name, [])]


def launch_command(folder):
    paths = [folder / "script.py", "--run-dir", folder / "script-run"]
    return ["launch", *map(str, paths), "--workers", "2", "--", "--rate", "0.05", "weights.json"]


def tune_command(folder):
    paths = ["--module", folder / "searched.py", "--run-dir", folder / "search"]
    paths += ["--train", folder / "train.gz", "--eval", folder / "eval.gz"]
    options = "--label-key label --steps 30 --global-batch-size 8 --trials 3 --objective loss"
    return ["tune", *map(str, paths), *options.split()]


def archive(folder, file):
    """For folders of many files, whose times matter. Logs would tell of the machine."""

    def wanted(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        is_noise = entry.name.endswith((".log", "__pycache__")) or "tfevents" in entry.name
        return None if is_noise else entry

    with tarfile.open(file, "w:xz") as packed:
        packed.add(folder, folder.name, filter=wanted)


def later_losses(run_dir):
    """Each evaluation's after the stop, the exported model's last."""
    events = map(json.loads, (run_dir / "logs/term-2-events.jsonl").read_text().splitlines())
    return [event["metrics"]["loss"] for event in events if event["kind"] == "evaluated"]


def main():
    enter_private_network()
    from tests.promises.surface import surface
    from tests.support.data import customers, example, make_rows, write_records
    from tests.support.runs import STOPPED, cli
    from tests.support.serving import dummy_model, push

    kept = HERE / "released" / sys.argv[1]
    PLACE.mkdir()
    for name in PROGRAMS:
        shutil.copy(HERE / name, PLACE)
    for split, count in (("train", 40), ("eval", 12)):
        rows = [example(x=row["x"], label=row["label"]) for row in make_rows(count, count)]
        write_records(PLACE / f"{split}.gz", rows)

    unwanted = shutil.ignore_patterns("*.log", "tensorboard", "__pycache__")
    for name in RUNS:
        cli(*train_command(PLACE, name), expect=STOPPED, env=os.environ | {"PREEMPT": "1"})
        shutil.copytree(PLACE / name, kept / name, ignore=unwanted)
        (kept / f"{name}-status.json").write_text(cli("status", PLACE / name, "--json"))
        (kept / f"{name}-audit.txt").write_text(cli("audit", PLACE / name))
        cli(*train_command(PLACE, name), *([] if RUNS[name] else ["--workers", "1"]))
        (kept / f"{name}-losses.json").write_text(json.dumps(later_losses(PLACE / name)))
    shutil.copy(PLACE / "run/result.json", kept)
    shutil.copy(PLACE / "run/model/assets.extra/tfx_convoy_training.json", kept)
    for split in ("train", "eval"):
        shutil.copy(PLACE / f"{split}.gz", kept)

    preempted = os.environ | {"PREEMPT": "1"}
    cli(*launch_command(PLACE), expect=STOPPED, env=preempted, cwd=PLACE)
    shutil.copytree(PLACE / "script-run", kept / "script-run", ignore=unwanted)
    (kept / "script-run-status.json").write_text(cli("status", PLACE / "script-run", "--json"))
    cli(*launch_command(PLACE), cwd=PLACE)
    shutil.copy(PLACE / "weights.json", kept / "script-run-weights.json")

    cli(*tune_command(PLACE), expect=STOPPED, env=preempted)
    archive(PLACE / "search", kept / "search.tar.xz")
    cli(*tune_command(PLACE))
    (kept / "search-status.json").write_text(cli("status", PLACE / "search", "--json"))

    cluster = ["--launcher", "manual", "--set", "python=python3", "--detach"]
    cli(*train_command(PLACE, "submitted"), *cluster)
    shutil.copytree(PLACE / "submitted", kept / "submitted")

    for number in range(2):
        push(dummy_model(PLACE / f"model-{number}", bytes([number])), PLACE / "serving")
    shutil.copytree(PLACE / "serving", kept / "serving")
    (kept / "versions.json").write_text(cli("versions", PLACE / "serving", "--json"))

    (PLACE / "data").mkdir()
    (PLACE / "data/1.csv").write_text(customers())
    cli("init", "churn", "--data", "data", "--label", "churned", "--spans", "{SPAN}.csv", cwd=PLACE)
    where = ["--image", "example.invalid/i", "--root", "gs://b/r", "--param", "data_dir=gs://b/d"]
    output = ["--target", "kubeflow", "--output", kept / "pipeline.yaml"]
    cli("compile", "churn/pipeline.py", *where, *output, cwd=PLACE)
    cli("run", "pipeline.py", cwd=PLACE / "churn")
    archive(PLACE / "churn", kept / "churn.tar.xz")
    (kept / "surface.json").write_text(json.dumps(surface(), indent=0) + "\n")


if __name__ == "__main__":
    main()
