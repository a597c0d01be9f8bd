"""Prints the benchmark table. Name some of its parts to run only those."""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import read_status
from tfx_convoy.system.linux import enter_private_network

RECORDS = 100_000
GOODPUT_SECONDS = 175
MODELS = ("mlp", "deep", "cnn", "taxi")
PARTS = (*MODELS, "mesh", "steps", "clocks", "save", "memory", "kill", "goodput", "nodes")


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*titles):
    print()
    row(*titles)
    row(*["---"] * len(titles))


def spread(seconds):
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def clocks_row(folder, data):
    from benchmarks.contenders import Peer

    with contextlib.closing(Peer(data, folder / "clocks", 1, "clocks", 1, pinned=True)) as job:
        while job.is_running():
            time.sleep(0.5)
    pairs = json.loads((job.folder / "pairs").read_text())
    timed, bare = (f"{statistics.median(side) * 1e3:.1f} ms" for side in zip(*pairs, strict=True))
    ratio = statistics.median(with_clocks / without for with_clocks, without in pairs)
    row("100 lone mlp steps, timed", timed, f"untimed: {bare}", f"{ratio:.3f}", "< 1.02")


def save_rows(folder):
    from benchmarks import saving

    save = saving.measure(folder / "save")
    title, stall = f"Stall of a {save.size / 1e6:.0f} MB save", f"{save.stall * 1e3:.0f} ms"
    for name, seconds, target in (
        ("the same, synchronous", save.whole, "≤ 0.2"),
        ("stock's save", save.stock, ""),
    ):
        row(title, stall, f"{name}: {seconds * 1e3:.0f} ms", f"{save.stall / seconds:.2f}", target)
    row("Extra memory for saving", f"{save.copies:.2f} copies of the state", "", "", "one copy")


def memory_row(folder, data):
    from benchmarks import recovery, workload

    large = workload.WORKLOADS["mlp"].write_data(folder / "large", 10 * RECORDS)
    steps = 11 * RECORDS // (2 * workload.WORKLOADS["mlp"].batch)
    less, more = (
        recovery.peak_worker_megabytes(files, folder / f"memory-{files.name}", steps)
        for files in (data, large)
    )
    title = f"A worker's peak memory, {10 * RECORDS:,} records"
    row(title, f"{more:.0f} MB", f"{RECORDS:,}: {less:.0f} MB", f"{more / less:.2f}", "< 1.2")


def kill_rows(folder, data, *, goodput):
    from benchmarks import recovery
    from benchmarks.contenders import Convoy, Peer

    ours, our_speed = recovery.kill_times(Convoy, data, folder / "kill-ours")
    stock, stock_speed = recovery.kill_times(Peer, data, folder / "kill-stock")
    ratio = statistics.median(stock) / statistics.median(ours)
    row("Kill to next step", spread(ours), f"stock: {spread(stock)}", f"{ratio:.1f}", "≥ 4")
    if not goodput:
        return

    shares = []
    for contender, speed in ((Convoy, our_speed), (Peer, stock_speed)):
        steps, name = int(speed * GOODPUT_SECONDS), contender.__name__
        calm, _ = recovery.run_time(contender, data, folder / name, steps, disturbed=False)
        rough, kills = recovery.run_time(
            contender, data, folder / f"{name}-killed", steps, disturbed=True
        )
        shares.append(f"{calm / rough:.0%} ({calm:.0f} s ÷ {rough:.0f} s, {kills} kills)")
    row("Goodput, a kill every 60 s", shares[0], f"stock: {shares[1]}", "", "≥ 90%")
    counted = read_status(RunDirectory(str(folder / "Convoy-killed"))).goodput
    row("The same, by the run's own count", f"{counted:.0%}", "", "", "≥ 90%")

    recovery.run_time(Convoy, data, folder / "short", 100, disturbed=False)
    (early, first), (late, last) = (
        recovery.resume_time(data, folder / name) for name in ("short", "Convoy")
    )
    other = f"at step {early:,}: {first:.1f} s"
    row(f"Resume at step {late:,}", f"{last:.1f} s", other, f"{last / first:.2f}", "about 1")


def node_rows(folder):
    from tests.support import fleet
    from tests.support.servers import object_store

    with object_store("s3", folder) as bucket:
        few, many = (fleet.measure(count, bucket, folder / f"nodes-{count}") for count in (2, 64))
    times = [
        f"{x.median:.2f} s ({min(x.seconds):.2f} to {max(x.seconds):.2f})" for x in (many, few)
    ]
    row(
        "A restart of 64 nodes",
        times[0],
        f"2: {times[1]}",
        f"{many.median / few.median:.1f}",
        "≤ 3",
    )
    for title, field in (("in all", "requests"), ("in a restart", "requests_in_a_restart")):
        more, less = getattr(many, field), getattr(few, field)
        row(f"Their requests {title}", f"{more:g}", f"2: {less:g}", f"{more / less:.1f}", "≤ 32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS), default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="of the speed runs")
    arguments = parser.parse_args()
    parts = arguments.parts
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}")
    with contextlib.suppress(OSError):  # the stock workers listen on every interface
        enter_private_network()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    from benchmarks import (
        speed,
        workload,
    )  # imports TensorFlow, whose threads would bar the namespace

    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        folder = Path(name)
        models = [model for model in MODELS if model in parts]
        if models or {"mesh", "steps"} & {*parts}:
            header("Model", "Trained by", "ms a step", "Ratio", "First step", "Peak memory", "Loss")
        for model in models:
            for cells in speed.rows(model, speed.measure(model, folder, arguments.rounds)):
                row(*cells)
        for model in ("mlp", "deep") if "mesh" in parts else ():
            (place := folder / f"mesh-{model}").mkdir()
            timings = speed.measure(model, place, arguments.rounds, speed.ON_THE_MESH)
            for cells in speed.rows(model, timings):
                row(*cells)
        for model in ("mlp", "cnn") if "steps" in parts else ():
            (place := folder / f"steps-{model}").mkdir()
            timings = speed.measure(model, place, arguments.rounds, speed.OTHER_STEPS)
            for cells in speed.rows(model, timings, "multi-worker"):
                row(*cells)
        if set(parts) <= {*MODELS, "mesh", "steps"}:
            return
        os.environ["WORKLOAD"] = "mlp"
        header("Measure", "tfx-convoy", "Compared with", "Ratio", "Target")
        data = workload.WORKLOADS["mlp"].write_data(folder / "data", RECORDS)
        if "clocks" in parts:
            clocks_row(folder, data)
        if "save" in parts:
            save_rows(folder)
        if "memory" in parts:
            memory_row(folder, data)
        if "nodes" in parts:
            node_rows(folder)
        if "kill" in parts or "goodput" in parts:
            kill_rows(folder, data, goodput="goodput" in parts)


if __name__ == "__main__":
    main()
