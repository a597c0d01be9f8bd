"""Injects the faults listed in $FAULT_PLAN/plan.json from inside a worker, in order, once each.

A fault is {"at": place, "rank": r, "do": action}, with "step" for the earliest step, "delay" for
seconds to let the worker run on first, and "always" to fire in every attempt.
"""

import contextlib
import errno
import json
import os
import re
import signal
import threading
import time
from pathlib import Path

import psutil

from tfx_convoy.storage import Store
from tfx_convoy.training.checkpoint.memory import Memory

FOLDER = Path(os.environ.get("FAULT_PLAN", "/nonexistent"))
PLAN = json.loads((FOLDER / "plan.json").read_text()) if FOLDER.exists() else []
RANK = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
LAST_RANK = (
    len(json.loads(os.environ.get("TF_CONFIG", "{}")).get("cluster", {}).get("worker", [0])) - 1
)
# The first attempt's port differs from the next one's, so this names the attempt on every rank.
ATTEMPT = json.dumps(json.loads(os.environ.get("TF_CONFIG", "{}")).get("cluster", os.getpid()))

WEIGHTS = []
"""A model puts some here, for "corrupt"."""


def reach(place, step=0, store=None):
    for index, fault in enumerate(PLAN):
        marker = FOLDER / f"fired-{index}"
        if marker.exists():
            if marker.read_text() in (ATTEMPT, "") and fault["do"] not in ("slow", "gate"):
                return  # this attempt is already doomed
            continue
        rank = LAST_RANK if fault.get("rank") == "last" else fault.get("rank", 0)
        if (fault["at"], rank) == (place, RANK) and step >= fault.get("step", 0):
            if not fault.get("always"):
                marker.write_text(ATTEMPT)
            if "delay" in fault:
                threading.Timer(fault["delay"], act, [fault, store]).start()
            else:
                act(fault, store)
        return


def stuck_in_user_code():
    time.sleep(3600)


def act(fault, store):
    agent = psutil.Process().parent()
    workers = [child for child in agent.children() if os.getpgid(child.pid) == child.pid]
    janitors = [child for child in workers if os.getsid(child.pid) == child.pid]
    if fault["do"] in ("freeze", "stick"):
        (FOLDER / "hung").write_text(str(os.getpid()))  # which starts the watchdog's clock
    match fault["do"].split():
        case ["kill"]:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["kill", "all" | "standby" as whom]:
            for victim in workers if whom == "all" else set(agent.children()) - set(workers):
                if victim.pid != os.getpid() and victim not in janitors:
                    victim.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        case ["freeze"]:
            os.kill(os.getpid(), signal.SIGSTOP)
        case ["stick"]:
            stuck_in_user_code()
        case ["slow"]:
            time.sleep(fault["seconds"])
        case ["raise"]:
            raise RuntimeError("the flaky service is down")
        case ["fail", code]:
            raise OSError(getattr(errno, code), os.strerror(getattr(errno, code)))
        case ["corrupt"]:
            WEIGHTS[0].assign(WEIGHTS[0].numpy() * 1.001)
        case ["gate"]:
            (FOLDER / "at-gate").touch()
            while not (FOLDER / "open").exists():
                time.sleep(0.02)
        case ["damage", how]:
            manifests = sorted(Path(store.root).glob("checkpoints/*/manifest.json"))
            if len(manifests) > 1:
                with contextlib.suppress(FileNotFoundError):  # an earlier fault's work
                    damage(manifests[-1].parent, how)
            agent.kill()  # and with it the state in memory, so that the checkpoints are needed
            time.sleep(1)
        case [name, whom]:
            target = {"worker": psutil.Process(), "agent": agent, "supervisor": agent.parent()}[
                whom
            ]
            target.send_signal(getattr(signal, name))
            time.sleep(0.3)


def damage(checkpoint, how):
    state, manifest = checkpoint / "state-0.safetensors", checkpoint / "manifest.json"
    content = bytearray(state.read_bytes())
    if how == "cut":
        state.write_bytes(content[: len(content) // 2])
    elif how == "flip":
        content[len(content) // 2] ^= 1
        state.write_bytes(content)
    else:
        {"lose-state": state, "lose-manifest": manifest}[how].unlink()


def _watch_storage():
    writer, read = Store.writer, Store.read_ranges
    places = {"part-00000": "pack", "variables.index": "export"}
    places |= {"saved_model.pb": "export-commit", "result.json": "result"}

    @contextlib.contextmanager
    def watched_writer(store, name):
        with writer(store, name) as stream:
            yield stream
            file = name.split("/")[-1]
            if checkpoint := re.match(r"checkpoints/step-(\d+)", name):
                reach(
                    "save" if file.endswith(".safetensors") else "commit", int(checkpoint[1]), store
                )
            else:
                reach(places.get(file))

    def watched_read(store, ranges):
        if ranges and ranges[0][0].endswith(".safetensors"):
            reach("restore")
        return read(store, ranges)

    def watched_recall(memory, *arguments):
        reach("restore")
        return recall(memory, *arguments)

    def watched_commit(memory, age, *notes):
        reach("keep", age[2])
        commit(memory, age, *notes)

    recall, commit = Memory.read, Memory.commit
    Memory.read, Memory.commit = watched_recall, watched_commit
    Store.writer, Store.read_ranges = watched_writer, watched_read


if PLAN:
    _watch_storage()
    reach("import")
