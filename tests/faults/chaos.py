"""Seeded random faults. `make chaos` runs 100 of them; CI runs a few, from test_chaos.py."""

import argparse
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.data import write_table
from tests.support.runs import CLI, Run

FAULTS_PER_RUN = 4
STEPS = 400  # faults stay well short of it, so that each finds a step left to strike in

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
    "step": (1, 8, [*KILLS, *KILLS, *HANGS, *HANGS, *STOPS, *OUTSIDE, "raise"]),
    "save": (1, 3, [*KILLS, "freeze", *STORAGE, *DAMAGE]),
    "commit": (1, 2, [*KILLS, *STORAGE, *DAMAGE]),
    "restore": (1, 2, [*KILLS, "freeze", "SIGTERM worker"]),
    "evaluate": (2, 1, [*KILLS, *HANGS, "SIGTERM worker"]),
    "export": (3, 1, [*KILLS, "freeze", *STORAGE]),
    "export-commit": (3, 1, [*KILLS, "SIGKILL supervisor"]),
}
CHIEF_ONLY = ("save", "commit", "export", "export-commit")


def draw_faults(seed):
    chance = random.Random(seed)
    places = chance.choices(list(PLACES), [p[1] for p in PLACES.values()], k=FAULTS_PER_RUN)
    places.sort(key=lambda place: PLACES[place][0])
    steps = sorted(chance.randrange(65, 240) for _ in places)
    faults = []
    for place, step in zip(places, steps, strict=True):
        if place == "restore" and not any("step" in fault for fault in faults):
            place = "step"  # there is nothing to restore yet
        fault = {"at": place, "do": chance.choice(PLACES[place][2])}
        fault["rank"] = 0 if place in CHIEF_ONLY else chance.randrange(2)
        if place in ("step", "save", "commit"):
            fault["step"] = step
        if place == "step" and fault["do"] in [*KILLS, "freeze"]:
            fault["delay"] = round(chance.uniform(0, 0.03), 3)  # to land anywhere in a step
        faults.append(fault)
    return faults


def survive(folder, data, seed):
    """Run the same command until it finishes, as a scheduler would, and return the run."""
    every = random.Random(seed).choice([7, 20])
    options = {"steps": STEPS, "checkpoint_every_steps": every, "hang_timeout": 4}
    run = Run(folder, data, draw_faults(seed), keep_checkpoints=6, **options)
    for _ in range(FAULTS_PER_RUN + 1):
        command = [*CLI, *run.arguments()]
        if not subprocess.run(command, env=run.environment, capture_output=True).returncode:
            break
    return run


def verdict(run, expected_bits):
    """None if the run met all its faults and ended with the expected model."""
    status = run.status()
    if status["state"] != "finished":
        return f"{status['state']}: {status['error']}"
    if run.faults_fired() != FAULTS_PER_RUN:
        return f"only {run.faults_fired()} faults struck"
    return None if run.model_bits() == expected_bits else "another model"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    data = write_table(folder)
    reference = Run(folder / "undisturbed", data, steps=STEPS)
    reference.train()

    def attempt(seed):
        problem = verdict(survive(folder / str(seed), data, seed), reference.model_bits())
        plan = ", ".join(f"{fault['do']} at {fault['at']}" for fault in draw_faults(seed))
        print(f"seed {seed}: {problem or 'bit-identical'} after {plan}", flush=True)
        return problem is None

    runs = -(-arguments.faults // FAULTS_PER_RUN)
    with ThreadPoolExecutor(2) as pool:
        good = sum(pool.map(attempt, range(arguments.first_seed, arguments.first_seed + runs)))
    print(f"{runs * FAULTS_PER_RUN} faults; {good} of {runs} runs ended bit-identical ({folder})")
    sys.exit(good != runs)


if __name__ == "__main__":
    main()
