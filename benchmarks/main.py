"""Prints the benchmark table. Name some of its parts to run only those."""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import read_status
from tfx_convoy.system.linux import enter_private_network

RECORDS = 100_000
GOODPUT_SECONDS = {60: 175, 10: 90}  # of training, by the seconds between kills
MODELS = ("mlp", "deep", "cnn", "taxi", "transformer", "ranker")
SCRIPT_MODELS = ("resnet", "positioned", "deep", "mlp")
SPEEDS = (*MODELS, "single", "scripts", "images", "mesh", "steps", "shards", "slices")
PARTS = (
    *SPEEDS,
    "default",
    "nights",
    "year",
    "network",
    "encryption",
    "csv",
    "input",
    "start",
    "packing",
    "tables",
    "clocks",
    "save",
    "keep",
    "memory",
    "kill",
    "resume",
    "run_fn",
    "goodput",
    "nodes",
)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def spread(seconds):
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def network_rows(folder, rounds):
    from benchmarks import network

    header("Model", "Link", "Trained by", "ms a step", "Ratio", "Waited, of the wire's time")
    with contextlib.closing(network.Link()) as link:
        for model in network.MODELS:
            for cells in network.rows(model, link, folder, rounds):
                row(*cells)


def encryption_rows(rounds):
    from benchmarks import encryption

    header("A sum of", "ms in the clear", "ms under TLS", "Ratio")
    for cells in encryption.rows(rounds):
        row(*cells)


def gate_rows(folder, parts):
    from benchmarks.nights import report

    if "nights" in parts:
        header("Table", *report.TITLES)
        for cells in report.simulated_rows(folder):
            row(*cells)
    if "year" in parts:
        header("Nights", "Pushed", "Held for data", "Refused", "A night", "The gates add")
        row(*report.year_cells(folder))


def input_rows(folder, rounds):
    from benchmarks import contenders, speed
    from tfx_convoy.agent.standby import worker_defaults

    cores = len(os.sched_getaffinity(0))
    command = [*contenders.pinning(0, cores), sys.executable, "-m", "benchmarks.reading", folder]
    lines = subprocess.check_output(
        [*command, str(rounds)], env=os.environ | worker_defaults(cores)
    )
    for title, ours, theirs in map(json.loads, lines.splitlines()):
        rates = (f"{statistics.median(side) / 1e3:.0f}" for side in (ours, theirs))
        figures = f"{next(rates)} thousand a second", f"tf.data: {next(rates)}"
        row(title, *figures, speed.ratio(ours, theirs))


def start_row(folder, rounds):
    from benchmarks import recovery, speed, workload
    from benchmarks.contenders import Convoy

    os.environ["WORKLOAD"] = "mlp"
    data, runs, imports = workload.chosen().write_data(folder / "few", 4000), [], []
    for number in range(rounds):
        runs.append(recovery.run_time(Convoy, data, folder / f"start-{number}", 10)[0])
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-c", "import tensorflow, keras"], capture_output=True, check=True
        )
        imports.append(time.monotonic() - started)
    figures = spread(runs), f"the import: {spread(imports)}", speed.ratio(runs, imports)
    row("A run of 10 steps, with its export", *figures)


def clocks_row(folder, data):
    from benchmarks.contenders import Peer

    with contextlib.closing(Peer(data, folder / "clocks", 1, "clocks", 1, pinned=True)) as job:
        while job.is_running():
            time.sleep(0.5)
    pairs = json.loads((job.folder / "pairs").read_text())
    timed, bare = (f"{statistics.median(side) * 1e3:.1f} ms" for side in zip(*pairs, strict=True))
    ratio = statistics.median(with_clocks / without for with_clocks, without in pairs)
    row("100 lone mlp steps, timed", timed, f"untimed: {bare}", f"{ratio:.3f}")


def save_rows(folder):
    from benchmarks import saving

    save = saving.measure(folder / "save")
    title, stall = f"Stall of a {save.size / 1e6:.0f} MB save", f"{save.stall * 1e3:.0f} ms"
    for name, seconds in (("the same, synchronous", save.whole), ("stock's save", save.stock)):
        row(title, stall, f"{name}: {seconds * 1e3:.0f} ms", f"{save.stall / seconds:.2f}")
    row("Extra memory for saving", f"{save.copies:.2f} copies of the state", "", "")


def memory_row(folder, data):
    from benchmarks import recovery, workload

    large = workload.WORKLOADS["mlp"].write_data(folder / "large", 10 * RECORDS)
    steps = 11 * RECORDS // (2 * workload.WORKLOADS["mlp"].batch)
    less, more = (
        recovery.peak_worker_megabytes(files, folder / f"memory-{files.name}", steps)
        for files in (data, large)
    )
    title = f"A worker's peak memory, {10 * RECORDS:,} records"
    row(title, f"{more:.0f} MB", f"{RECORDS:,}: {less:.0f} MB", f"{more / less:.2f}")


def packing_rows(folder, rounds):
    from benchmarks import packing

    (_, tiny), (one, again), (ten, last) = (
        packing.measure(folder / f"packing-{size}", size, rounds) for size in (10**6, 10**9, 10**10)
    )
    for title, field, unit in (
        ("Packing 10 GB", "packing_seconds", "s"),
        ("Peak memory for that", "peak_megabytes", "MB"),
    ):
        more, less = getattr(ten, field), getattr(one, field)
        row(title, f"{more:.0f} {unit}", f"1 GB: {less:.0f} {unit}", f"{more / less:.1f}")
    for size, run in (("1 GB", again), ("10 GB", last)):
        times = f"{run.seconds:.1f} s", f"1 MB: {tiny.seconds:.1f} s"
        row(f"Step 1 of a second run, {size}", *times, f"{run.seconds / tiny.seconds:.2f}")


def table_rows(folder, rounds):
    from benchmarks import speed, workload

    def step_ms(contender, optimizer, rows, steps):
        os.environ["TABLE_ROWS"] = str(rows)
        if not (data := folder / f"ids-{rows}").exists():
            workload.WORKLOADS[optimizer].write_data(data)
        place = Path(tempfile.mkdtemp(dir=folder))
        timing = speed.time_run(contender, optimizer, data, place / "run", steps)
        shutil.rmtree(place)
        return timing.step_ms

    for title, contender, optimizer, steps in (
        ("Adagrad", "multi-worker", "Adagrad", 3000),
        ("LazyAdam", "multi-worker", "LazyAdam", 3000),
        ("Adagrad, 1 worker", "single", "Adagrad", 3000),
        ("Adagrad in Keras's fit", "Keras 3 fit, 1 worker", "Adagrad", 100),
    ):
        chosen = (speed.CONTENDERS | speed.ON_ONE_WORKER)[contender]
        pairs = [
            [step_ms(chosen, optimizer, n, steps) for n in (10**6, 10**4)] for _ in range(rounds)
        ]
        large, small = map(statistics.median, zip(*pairs, strict=True))
        figures = f"{large:.2f} ms", f"10,000: {small:.2f} ms", f"{large / small:.1f}"
        row(f"A step with 1,000,000 rows, {title}", *figures)


def keep_row(folder):
    from benchmarks import recovery, workload

    os.environ["WORKLOAD"] = "wide"
    data = workload.chosen().write_data(folder / "wide")
    share, call = recovery.time_between_calls(data, folder / "keep")
    row("Time between calls, 100 MB of weights", f"{share:.1%}", f"a call: {call:.1f} s", "")


def kill_rows(folder, data, *, goodput):
    from benchmarks import recovery, workload
    from benchmarks.contenders import Convoy, Peer

    ours, speed = recovery.kill_times(Convoy, data, folder / "kill-ours")
    stock, _ = recovery.kill_times(Peer, data, folder / "kill-stock")
    ratio = statistics.median(stock) / statistics.median(ours)
    row("Kill to next step", spread(ours), f"stock: {spread(stock)}", f"{ratio:.1f}")
    for name in ("deep", "cnn", "taxi"):
        os.environ["WORKLOAD"] = name
        files = workload.chosen().write_data(folder / f"kill-data-{name}", 4000)
        seconds, _ = recovery.kill_times(Convoy, files, folder / f"kill-{name}")
        row(f"The same, {name}", spread(seconds), "", "")
    os.environ["WORKLOAD"] = "mlp"
    if not goodput:
        return

    for every, seconds in GOODPUT_SECONDS.items():
        place = folder / f"killed-{every}"
        took, kills = recovery.run_time(Convoy, data, place, int(speed * seconds), every)
        counted = read_status(RunDirectory(str(place))).goodput
        row(
            f"Goodput, a kill every {every} s",
            f"{counted:.1%}",
            f"{kills} kills in {took:.0f} s",
            "",
        )

    recovery.run_time(Convoy, data, folder / "short", 100)
    (early, first), (late, last) = (
        recovery.resume_time(data, folder / name) for name in ("short", "killed-60")
    )
    other = f"at step {early:,}: {first:.1f} s"
    row(f"Resume at step {late:,}", f"{last:.1f} s", other, f"{last / first:.2f}")


def resume_row(folder, data):
    from benchmarks import recovery

    (early, first), (late, last) = recovery.script_resume_times(
        data, folder / "resume", (100, 100_000)
    )
    figures = f"{last:.1f} s", f"at step {early:,}: {first:.1f} s", f"{last / first:.2f}"
    row(f"A script's resume at step {late:,}", *figures)


def node_rows(folder):
    from tests.support import fleet
    from tests.support.servers import object_store

    with object_store("s3", folder) as bucket:
        few, many = (fleet.measure(count, bucket, folder / f"nodes-{count}") for count in (2, 64))
    times = [
        f"{x.median:.2f} s ({min(x.seconds):.2f} to {max(x.seconds):.2f})" for x in (many, few)
    ]
    row("A restart of 64 nodes", times[0], f"2: {times[1]}", f"{many.median / few.median:.1f}")
    for title, field in (("in all", "requests"), ("in a restart", "requests_in_a_restart")):
        more, less = getattr(many, field), getattr(few, field)
        row(f"Their requests {title}", f"{more:g}", f"2: {less:g}", f"{more / less:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="of the speed runs")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="TITLE",
        help="of a row, or a script's model",
    )
    arguments = parser.parse_args()
    parts = arguments.parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    with contextlib.suppress(OSError):  # the stock workers listen on every interface
        enter_private_network()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    from benchmarks import (
        programs,
        speed,
        workload,
    )  # imports TensorFlow, whose threads would bar the namespace

    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        models = [model for model in MODELS if model in parts]
        if {*SPEEDS} & {*parts}:
            header("Model", "Trained by", "ms a step", "Ratio", "First step", "Peak memory", "Loss")
        chosen = {k: v for k, v in speed.CONTENDERS.items() if k not in arguments.without}
        for model in models:
            for cells in speed.rows(model, speed.measure(model, folder, arguments.rounds, chosen)):
                row(*cells)
        for model in SCRIPT_MODELS if "scripts" in parts else ():
            if model not in arguments.without:
                (place := folder / f"scripts-{model}").mkdir()
                timings = speed.measure(model, place, arguments.rounds, speed.SCRIPTS)
                for cells in speed.rows(model, timings, speed.ALONE):
                    row(*cells)
        for cells in programs.image_rows(folder, arguments.rounds) if "images" in parts else ():
            row(*cells)
        for part, contenders, names, times_as_long in (
            # One worker is close to fit, and a run of under a second varies by more than that.
            ("single", speed.ON_ONE_WORKER, ("mlp", "deep", "cnn", "taxi"), 10),
            ("mesh", speed.ON_THE_MESH, ("mlp", "deep"), 1),
            ("steps", speed.OTHER_STEPS, ("mlp", "cnn"), 1),
            ("shards", speed.IN_SHARDS, ("mlp", "cnn"), 1),
            ("slices", speed.IN_SLICES, ("wide",), 1),
        ):
            for model in names if part in parts else ():
                (place := folder / f"{part}-{model}").mkdir()
                timings = speed.measure(model, place, arguments.rounds, contenders, times_as_long)
                for cells in speed.rows(model, timings, "multi-worker"):
                    row(*cells)
        if "default" in parts:
            from benchmarks import default_model

            header("Table", "Kind", "init's model", "Boosted trees", "Ratio", "Pushed", "Time")
            for cells in default_model.rows(folder):
                row(*cells)
        if "csv" in parts:
            from benchmarks import csv_files

            header(*csv_files.TITLES)
            for cells in csv_files.rows(folder):
                row(*cells)
        if {"nights", "year"} & {*parts}:
            gate_rows(folder, parts)
        if "network" in parts:
            network_rows(folder, arguments.rounds)
        if "encryption" in parts:
            encryption_rows(arguments.rounds)
        if set(parts) <= {*SPEEDS, "network", "encryption", "default", "nights", "year", "csv"}:
            return
        header("Measure", "tfx-convoy", "Compared with", "Ratio")
        if "input" in parts:
            input_rows(folder, arguments.rounds)
        if "start" in parts:
            start_row(folder, arguments.rounds)
        if "packing" in parts:
            packing_rows(folder, arguments.rounds)
        if "tables" in parts:
            table_rows(folder, arguments.rounds)
        if "keep" in parts:
            keep_row(folder)
        os.environ["WORKLOAD"] = "mlp"
        data = workload.WORKLOADS["mlp"].write_data(folder / "data", RECORDS)
        if "clocks" in parts:
            clocks_row(folder, data)
        if "save" in parts:
            save_rows(folder)
        if "memory" in parts:
            memory_row(folder, data)
        if "resume" in parts:
            resume_row(folder, data)
        if "run_fn" in parts:
            ours, stock = programs.taxi_seconds(folder, arguments.rounds)
            figures = spread(ours), f"TFX's Trainer: {spread(stock)}", speed.ratio(stock, ours)
            row(f"TFX's taxi module, {programs.TAXI_STEPS:,} steps", *figures)
        if "nodes" in parts:
            node_rows(folder)
        if "kill" in parts or "goodput" in parts:
            kill_rows(folder, data, goodput="goodput" in parts)


if __name__ == "__main__":
    main()
