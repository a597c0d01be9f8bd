"""The two ways of running the workload on two workers, behind one interface."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workload import GLOBAL_BATCH
from tfx_convoy.agent.gang import free_addresses


def _whole_lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


class Convoy:
    """Default settings throughout."""

    def __init__(self, data, folder, steps):
        self.folder = folder
        options = {
            "--module": Path(__file__).with_name("workload.py"),
            "--train": data,
            "--label-key": "y",
            "--run-dir": folder,
            "--steps": steps,
            "--global-batch-size": GLOBAL_BATCH,
            "--workers": 2,
        }
        words = [str(word) for pair in options.items() for word in pair]
        command = [sys.executable, "-m", "tfx_convoy.cli", "train", *words]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def events(self, kind):
        logs = sorted(self.folder.glob("logs/*-events.jsonl"))
        lines = (line for log in logs for line in _whole_lines(log))
        return [json.loads(line) for line in lines if f'"kind": "{kind}"' in line]

    def steps(self):
        """(time, step) for each report of progress."""
        return [(event["time"], event["step"]) for event in self.events("progress")]

    def pids(self):
        return self.events("attempt")[-1]["pids"]

    def last_start(self):
        return self.events("attempt")[-1]["time"]

    def is_running(self):
        if self._process.poll():
            raise RuntimeError(f"tfx-convoy failed; see {self.folder}")
        return self._process.returncode is None

    def close(self):
        self._process.kill()
        self._process.wait()


class Stock:
    """Its restart loop is as quick as one can be: it acts on the first exit, not on a timeout."""

    def __init__(self, data, folder, steps):
        folder.mkdir()
        self.folder = folder
        self._command = [sys.executable, "-m", "benchmarks.stock_worker", data, folder, str(steps)]
        self._start()

    def _start(self):
        self._started = time.time()
        cluster = {"worker": free_addresses(2)}
        self._processes = []
        for rank in range(2):
            task = {"type": "worker", "index": rank}
            environment = os.environ | {
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": task}),
                "TF_USE_LEGACY_KERAS": "1",
                "GCE_METADATA_IP": "127.0.0.1:9",
            }
            with (self.folder / f"rank-{rank}.log").open("a") as log:
                process = subprocess.Popen(self._command, env=environment, stdout=log, stderr=log)
            self._processes.append(process)

    def steps(self):
        pairs = (line.split() for line in _whole_lines(self.folder / "steps"))
        return [(float(moment), int(step)) for moment, step in pairs]

    def pids(self):
        return [process.pid for process in self._processes]

    def last_start(self):
        return self._started

    def is_running(self):
        if (self.folder / "finished").exists():
            return False
        if any(process.poll() for process in self._processes):
            if not self.steps():
                raise RuntimeError(f"the stock run failed; see {self.folder}")
            self.close()
            self._start()
        return True

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
