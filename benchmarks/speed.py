"""Milliseconds a step, for each model and each way of training it."""

import contextlib
import functools
import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import keras

from benchmarks import peer_worker, workload
from benchmarks.contenders import Convoy, Peer, Script, Torch

LOSS_TOLERANCE = 0.1
CONTENDERS = {
    "tuned fit": functools.partial(Peer, kind="fit"),
    "hand-written loop": functools.partial(Peer, kind="loop"),
    "PyTorch DDP": Torch,
    "multi-worker": Convoy,
    "the same over sockets": functools.partial(Convoy, flags=["--no-shared-memory"]),
    "with a sliced update": functools.partial(Convoy, flags=["--update=sliced"]),
    "mpi": functools.partial(Convoy, flags=["--strategy", "mpi"]),
    "limit": functools.partial(Peer, kind="limit", pinned=True),
}
ON_ONE_WORKER = {
    "Keras 3 fit, 1 worker": functools.partial(Peer, kind="keras-fit", workers=1),
    "single": functools.partial(Convoy, workers=1),
}
MESH = ["--strategy", "keras-distribution", "--mesh", "batch=2,model=2"]
ON_THE_MESH = {
    "Keras 3 fit, same mesh": functools.partial(Peer, kind="mesh-fit", workers=1),
    "keras-distribution": functools.partial(Convoy, flags=MESH, workers=1),
}
OTHER_STEPS = {
    "multi-worker": Convoy,
    "with a loss function": functools.partial(Convoy, flags=["--custom-config", '{"own_loss": 1}']),
    "with a batch hook": functools.partial(Convoy, flags=["--custom-config", '{"batch_hook": 1}']),
}
ALONE, ON_TWO = "the script alone, on one core", "the script on 2 workers"
SCRIPTS = {
    ALONE: functools.partial(Script, workers=0),
    ON_TWO: Script,
    "multi-worker": Convoy,
    "limit": CONTENDERS["limit"],
}
IN_SHARDS = {
    "multi-worker": Convoy,
    **{f"{n} shards": functools.partial(Convoy, flags=[f"--shards={n}"]) for n in (2, 8, 32)},
}
IN_SLICES = {
    "multi-worker": Convoy,
    "with a sliced update": CONTENDERS["with a sliced update"],
}
PEERS = {"single": "Keras 3 fit, 1 worker", "keras-distribution": "Keras 3 fit, same mesh"}
# That also gives them our environment.
MAY_BE_PINNED = ("tuned fit", "hand-written loop", "Keras 3 fit, same mesh")


class Timing(NamedTuple):
    step_ms: float
    first_step_seconds: float
    peak_megabytes: float
    loss: float | None


def peak_megabytes(pids):
    with contextlib.suppress(OSError, IndexError, ValueError):
        reports = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
        return max(int(report.split("VmHWM:")[1].split()[0]) for report in reports) / 1024
    return 0


def steady_ms(reports, steps):
    steady = [report for report in reports if report[1] >= steps / 4]
    (early, first), (late, last) = steady[0], steady[-1]
    return 1000 * (late - early) / (last - first)


def time_run(contender, name, data, folder, steps=None):
    os.environ["WORKLOAD"], steps = name, steps or workload.WORKLOADS[name].steps
    started, peak = time.time(), 0
    with contextlib.closing(contender(data, folder, steps)) as job:
        while job.is_running():
            time.sleep(0.25)  # seldom, so as to leave the cores to the workers
            peak = max(peak, peak_megabytes(job.pids()))
        reports = job.steps()
    if (folder / "model.keras").exists():
        model = keras.models.load_model(
            folder / "model.keras", {"Positions": workload.positions_layer(keras)}, compile=False
        )
        loss = peer_worker.final_loss(model, data)
    else:
        loss = job.loss()
    return Timing(steady_ms(reports, steps), reports[0][0] - started, peak, loss)


def measure(name, folder, rounds, chosen=CONTENDERS, times_as_long=1):
    """The contenders take turns. A peer goes on with the quicker of its own defaults and ours."""
    data = workload.WORKLOADS[name].write_data(folder / name)
    contenders, timings = dict(chosen), {}
    steps = workload.WORKLOADS[name].steps * times_as_long
    for number in range(rounds):
        for title, contender in contenders.items():
            ways = [contender]
            if number == 0 and title in MAY_BE_PINNED:
                ways.append(functools.partial(contender, pinned=True))
            runs = [
                (time_run(way, name, data, folder / f"{name}-{title}-{number}-{index}", steps), way)
                for index, way in enumerate(ways)
            ]
            timing, contenders[title] = min(runs, key=lambda run: run[0].step_ms)
            timings.setdefault(title, []).append(timing)
    return timings


def spread(values, form=".3g"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(theirs, ours):
    """Round by round, since the machine's speed drifts."""
    return spread([a / b for a, b in zip(theirs, ours, strict=True)], ".2f")


def rows(name, timings, usual_peer="tuned fit"):
    """Also raises unless all that trained on the same batches have reached the same loss."""
    times = {title: [run.step_ms for run in runs] for title, runs in timings.items()}
    for title, runs in timings.items():
        peer = title if title in PEERS.values() else PEERS.get(title, usual_peer)
        loss, theirs = runs[0].loss, timings[peer][0].loss if peer in timings else None
        if loss and theirs and abs(loss / theirs - 1) > LOSS_TOLERANCE:
            raise RuntimeError(f"{title} ends at a loss of {loss}, {peer} at {theirs}")
        others = [peer, *["PyTorch DDP", "limit"] * (title in IN_SLICES)]
        others += ["limit", "multi-worker"] if title == ON_TWO else []
        ratios = [
            f"{ratio(times[n], times[title])}" + f" of {n}" * (n != peer)
            for n in others
            if n in times and n != title
        ]
        yield (
            name,
            title,
            spread(times[title]),
            "; ".join(ratios),
            f"{statistics.median(run.first_step_seconds for run in runs):.1f} s",
            f"{max(run.peak_megabytes for run in runs):.0f} MB",
            f"{loss:.3f}" if loss else "",
        )
