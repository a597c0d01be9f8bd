"""Seeded random faults. `make chaos` runs 100 of them; CI runs a few, from test_chaos.py."""

import argparse
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import forks
from tests.support.data import write_table
from tests.support.nodes import Nodes
from tests.support.runs import CLI, MODELS, Launch, Run, call, wait_for
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import newest_status

FAULTS_PER_RUN = 10
STEPS = 400  # faults stay well short of it, so that each finds a step left to strike in
SHARDS = 3

KILLS = ["kill", "kill", "kill all"]
HANGS = ["freeze", "stick"]
STOPS = ["SIGTERM worker", "SIGTERM supervisor", "SIGINT supervisor"]
OUTSIDE = ["SIGKILL supervisor", "SIGKILL agent", "kill standby"]
STORAGE = ["fail ENOSPC", "fail EIO"]
DAMAGE = [f"damage {how}" for how in ("cut", "flip", "lose-state", "lose-manifest")]

# place: (its stage in a run, how often it is drawn, what can happen there)
PLACES = {
    "import": (0, 1, [*KILLS, "freeze", *STOPS]),
    "build": (0, 1, [*KILLS, "freeze", *OUTSIDE]),
    "pack": (1, 2, [*KILLS, *STORAGE, "SIGKILL agent"]),
    "step": (2, 12, [*KILLS, *KILLS, *HANGS, *STOPS, *OUTSIDE, "raise", "corrupt"]),
    "keep": (2, 2, KILLS),
    "save": (2, 4, [*KILLS, "freeze", *STORAGE, *DAMAGE]),
    "commit": (2, 3, [*KILLS, *STORAGE, *DAMAGE]),
    "restore": (2, 2, [*KILLS, "freeze", "SIGTERM worker"]),
    "evaluate": (3, 2, [*KILLS, *HANGS, "SIGTERM worker"]),
    "export": (4, 2, [*KILLS, "freeze", *STORAGE]),
    "export-commit": (4, 1, [*KILLS, "SIGKILL supervisor"]),
}
PROGRAM, PROGRAMS = MODELS / "fragile_program.py", ("script", "run_fn")
ONLY_FOR_MODULES = ("pack", "export", "export-commit")
CHIEF_ONLY = ("pack", "keep", "save", "commit", "export", "export-commit")
# On a cluster there is no supervisor to strike, and a full disk ends the job.
ON_NODES = {
    "SIGTERM supervisor": "SIGTERM agent",
    "SIGINT supervisor": "SIGTERM agent",
    "SIGKILL supervisor": "SIGKILL agent",
    "fail ENOSPC": "fail EIO",
    "corrupt": "SIGKILL agent",  # a lone worker has nobody to compare with
}


def kind_of(seed):
    """A module on two local workers, with shards, or on nodes that come and go; or a program."""
    return ("plain", "shards", "nodes", "script", "run_fn", "script")[seed % 6]


def new_run(folder, data, kind, faults=(), **options):
    if kind == "script":
        return Launch(folder, PROGRAM, folder / "run/model", faults=faults, **options)
    if kind == "run_fn":
        options |= {"module": PROGRAM, "label_key": None, "global_batch_size": None}
        options |= {"no_legacy_keras": True}
    return Run(folder, data, faults, steps=STEPS, **options)


def draw_faults(seed, count=FAULTS_PER_RUN):
    chance, is_on_nodes = random.Random(seed), kind_of(seed) == "nodes"
    absent = ONLY_FOR_MODULES if kind_of(seed) in PROGRAMS else ()
    weights = [0 if place in absent else each[1] for place, each in PLACES.items()]
    places = chance.choices(list(PLACES), weights, k=count)
    places.sort(key=lambda place: PLACES[place][0])
    steps = sorted(chance.sample(range(65, 300, 20), count))
    faults = []
    for place, step in zip(places, steps, strict=True):
        if place == "restore" and not any("step" in fault for fault in faults):
            place = "step"  # there is nothing to restore yet
        action = chance.choice(PLACES[place][2])
        if action == "raise" and any(fault["do"] == "raise" for fault in faults):
            action = "kill"  # the same error twice counts as the model's
        fault = {"at": place, "do": ON_NODES.get(action, action) if is_on_nodes else action}
        fault["rank"] = 0 if place in CHIEF_ONLY else chance.randrange(2)
        if not PLACES[place][0] and "pack" in places:
            fault["rank"] = 0  # or it might pack everything while another rank is struck
        if is_on_nodes and fault["rank"]:
            fault["rank"] = "last"  # of however many there are
        if place in ("step", "keep", "save", "commit"):
            fault["step"] = step
        if place == "step" and fault["do"] in [*KILLS, "freeze"]:
            fault["delay"] = round(chance.uniform(0, 0.01), 3)  # to land anywhere in a step
        faults.append(fault)
    return faults


def survive(folder, data, seed, count=FAULTS_PER_RUN):
    """Start again whatever ends before the run has finished, as a scheduler would."""
    chance, kind = random.Random(seed), kind_of(seed)
    options = {"checkpoint_every_steps": chance.choice([7, 20]), "hang_timeout": 4}
    options |= {"keep_checkpoints": 12, "max_restarts": 2 * count}
    run = new_run(folder, data, kind, draw_faults(seed, count), **options)
    if kind == "nodes":
        _on_nodes(run, chance)
        return run
    for _ in range(count + 1):
        arguments = run.arguments(shards=SHARDS if kind == "shards" else None)
        if not call([*CLI, *map(str, arguments)], env=run.environment)[0]:
            break
    return run


def _on_nodes(run, chance):
    """A node that has ended is back after up to five seconds."""
    run.train(launcher="manual", shards=SHARDS, min_workers=1, node_grace=0.5, detach=True)
    pauses = {}

    def is_over():
        for number, node in list(nodes.processes.items()):
            if node.poll() in (0, 1, 2):
                return True
            if node.poll() is not None:
                pauses[number] = pauses.get(number, chance.randrange(250)) - 1
                if pauses[number] < 0:
                    del pauses[number]
                    nodes.start(number)
        return False

    with Nodes(run) as nodes:
        nodes.start(0, 1)
        wait_for(is_over, 600)


def final_state(run):
    if (result := run.dir / "model/result.npy").exists():
        return result.read_bytes()
    return run.model_bits(), [values.tobytes() for _, values in run.last_state()]


def verdict(run, expected, count=FAULTS_PER_RUN):
    """None if the run met all its faults, and ended with the expected model and state."""
    status = newest_status(RunDirectory(str(run.dir)))
    if status.state != "finished":
        return f"{status.state}: {status.failure and status.failure.message}"
    if final_state(run) != expected:
        return "another model"
    return None if run.faults_fired() == count else f"only {run.faults_fired()} faults struck"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=3, help="runs")
    parser.add_argument("--fresh", action="store_true", help="import TensorFlow in each start")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    servers = None if arguments.fresh else forks.share_servers()
    subprocess.Popen = forks.Popen
    data, expected = write_table(folder), {}
    for kind in ("plain", "shards", *PROGRAMS):
        options = {"shards": SHARDS, "workers": 1} if kind == "shards" else {}
        (reference := new_run(folder / kind, data, kind, **options)).train(fresh=True)
        expected[kind] = final_state(reference)
    expected["nodes"] = expected["shards"]

    def attempt(seed):
        try:
            problem = verdict(survive(folder / str(seed), data, seed), expected[kind_of(seed)])
        except (AssertionError, subprocess.TimeoutExpired) as error:
            problem = f"it has not ended ({error})"
        plan = ", ".join(f"{fault['do']} at {fault['at']}" for fault in draw_faults(seed))
        print(
            f"seed {seed}, {kind_of(seed)}: {problem or 'bit-identical'} after {plan}", flush=True
        )
        return problem is None

    runs = -(-arguments.faults // FAULTS_PER_RUN)
    with ThreadPoolExecutor(arguments.at_once) as pool:
        good = sum(pool.map(attempt, range(arguments.first_seed, arguments.first_seed + runs)))
    print(f"{runs * FAULTS_PER_RUN} faults; {good} of {runs} runs ended bit-identical ({folder})")
    del servers
    sys.exit(good != runs)


if __name__ == "__main__":
    main()
