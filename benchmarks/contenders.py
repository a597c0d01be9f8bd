"""tfx-convoy and its peers, behind one interface."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import workload
from tfx_convoy.agent.node import free_ports
from tfx_convoy.agent.standby import worker_defaults


def _whole_lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


def pinning(rank, workers):
    cores = sorted(os.sched_getaffinity(0))[rank::workers]
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


class Convoy:
    """Default settings throughout."""

    def __init__(self, data, folder, steps, workers=2, flags=()):
        self.folder = folder
        options = {
            "--module": Path(__file__).with_name("workload.py"),
            "--train": data,
            "--label-key": "y",
            "--run-dir": folder,
            "--steps": steps,
            "--global-batch-size": workload.chosen().batch * workers,
            "--workers": workers,
        }
        words = [str(word) for pair in options.items() for word in pair]
        command = [sys.executable, "-m", "tfx_convoy.cli", "train", *words, *flags]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def events(self, kind):
        logs = sorted(self.folder.glob("logs/*-events.jsonl"))
        lines = (line for log in logs for line in _whole_lines(log))
        return [json.loads(line) for line in lines if f'"kind": "{kind}"' in line]

    def steps(self):
        """(time, step) for each report of progress."""
        return [(event["time"], event["step"]) for event in self.events("progress")]

    def pids(self):
        return [pid for attempt in self.events("attempt")[-1:] for pid in attempt["pids"]]

    def last_start(self):
        return self.events("attempt")[-1]["time"]

    def is_running(self):
        if self._process.poll():
            raise RuntimeError(f"tfx-convoy failed; see {self.folder}")
        return self._process.returncode is None

    def close(self):
        self._process.kill()
        self._process.wait()


class Script(Convoy):
    """A script under `launch`, or with no workers under plain Python on one core."""

    def __init__(self, data, folder, steps, workers=2, script="fit_script.py", batch=None, core=0):
        folder.mkdir(parents=True)
        self.folder, script = folder / "run", Path(__file__).with_name(script)
        arguments = [data, folder, str(steps), *[str(batch)] * bool(batch)]
        launch = [
            "-m",
            "tfx_convoy.cli",
            "launch",
            "--run-dir",
            self.folder,
            f"--workers={workers}",
        ]
        command = [sys.executable, *(launch if workers else []), script, *["--"] * bool(workers)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if not workers:  # It gets a worker's core and settings, with which it runs faster.
            command, quiet["env"] = [*pinning(core, 2), *command], os.environ | worker_defaults(2)
        self._process = subprocess.Popen([*command, *arguments], **quiet)

    def steps(self):
        """By the script's own notes, which cover the same steps with and without workers."""
        pairs = (line.split() for line in _whole_lines(self.folder.with_name("steps")))
        return [(float(moment), int(step)) for moment, step in pairs]

    def pids(self):
        return super().pids() or [self._process.pid]


class Peer:
    """Its restart loop is as quick as one can be: it acts on the first exit, not on a timeout."""

    def __init__(self, data, folder, steps, kind="backup", workers=2, pinned=False):
        folder.mkdir()
        self.folder = folder
        self._kind, self._workers, self._pinned = kind, workers, pinned
        self._command = [
            sys.executable,
            "-m",
            "benchmarks.peer_worker",
            kind,
            data,
            folder,
            str(steps),
        ]
        self._start()

    def _start(self):
        self._started = time.time()
        cluster = {"worker": [f"127.0.0.1:{port}" for port in free_ports(self._workers)]}
        self._processes = []
        for rank in range(self._workers):
            task = {"type": "worker", "index": rank}
            environment = os.environ | {
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": task}),
                "TF_USE_LEGACY_KERAS": str(int(self._kind in ("backup", "fit"))),
                "GCE_METADATA_IP": "127.0.0.1:9",
                "KERAS_BACKEND": "jax" if self._kind == "mesh-fit" else "tensorflow",
            }
            if self._pinned:
                environment |= worker_defaults(self._workers)
            if self._kind == "mesh-fit":
                environment.pop("XLA_FLAGS", None)
            command = [*self._command, str(rank), str(self._workers)]
            if self._pinned:
                command = [*pinning(rank, self._workers), *command]
            with (self.folder / f"rank-{rank}.log").open("a") as log:
                process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            self._processes.append(process)

    def steps(self):
        pairs = (line.split() for line in _whole_lines(self.folder / "steps"))
        return [(float(moment), int(step)) for moment, step in pairs]

    def pids(self):
        return [process.pid for process in self._processes]

    def loss(self):
        return json.loads((self.folder / "loss").read_text())

    def last_start(self):
        return self._started

    def is_running(self):
        if (self.folder / "finished").exists():
            return False
        if any(process.poll() for process in self._processes):
            if self._kind != "backup" or not self.steps():
                raise RuntimeError(f"the peer failed; see {self.folder}")
            self.close()
            self._start()
        return True

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()


class Torch(Peer):
    """DistributedDataParallel, each worker pinned. With a `link`, each is at one of its ends."""

    def __init__(self, data, folder, steps, link=None):
        folder.mkdir()
        self.folder, self._kind, self._processes = folder, "torch", []
        chosen, name = workload.chosen(), os.environ["WORKLOAD"]
        settings = {
            "name": name,
            "data": f"{data}.npz",
            "folder": str(folder),
            "tables": {"taxi": workload.TAXI_TABLES, "ranker": workload.RANKER_TABLES}.get(
                name, {}
            ),
            "steps": steps,
            "steps_per_call": chosen.steps_per_call,
            "batch": chosen.batch,
            "workers": 2,
            "chief": f"{link.hosts[0] if link else '127.0.0.1'}:{free_ports(1)[0]}",
            "bucket_megabytes": 0.5 if link else None,  # as ours, or nothing would overlap
        }
        environment = os.environ | worker_defaults(2)
        environment["GLOO_SOCKET_IFNAME"] = link.device if link else "lo"
        worker = [Path(sys.prefix, "torch/bin/python"), Path(__file__).with_name("torch_worker.py")]
        for rank in range(2):
            command = [*(link.entering(rank) if link else []), *pinning(rank, 2), *worker]
            with (folder / f"rank-{rank}.log").open("a") as log:
                command.append(json.dumps(settings | {"rank": rank}))
                process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            self._processes.append(process)


class Linked(Convoy):
    """Two nodes, one at each end of a link."""

    def __init__(self, data, folder, steps, link, flags=()):
        super().__init__(data, folder, steps, flags=[*flags, "--launcher=manual", "--detach"])
        self._process.wait()
        join = [sys.executable, "-m", "tfx_convoy.cli", "join", folder]
        self._nodes = [
            subprocess.Popen(
                [*link.entering(n), *pinning(n, 2), *join, f"--node={n}", f"--host={host}"],
                stdout=subprocess.DEVNULL,
            )
            for n, host in enumerate(link.hosts)
        ]
        self._process = self._nodes[0]

    def close(self):
        for node in self._nodes:
            node.kill()
            node.wait()
