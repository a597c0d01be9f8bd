"""Two network namespaces with a shaped link between them, and how much of an exchange is hidden."""

import functools
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import speed, workload
from benchmarks.contenders import Linked, Torch
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import read_status

MODELS = ("mlp", "cnn", "transformer")
GIGABITS = (1, 10)
_TOOLS = Path(sys.prefix, "servers/slurm")  # iproute2 is fetched with it


class Link:
    hosts, device = ("10.9.0.1", "10.9.0.2"), "cable"

    def __init__(self):
        self._ends = [subprocess.Popen(["unshare", "--net", "sleep", "inf"]) for _ in self.hosts]
        own = os.readlink("/proc/self/ns/net")
        while any(os.readlink(f"/proc/{end.pid}/ns/net") == own for end in self._ends):
            time.sleep(0.01)
        self._run(0, f"ip link add cable type veth peer name cable netns {self._ends[1].pid}")
        for end, host in enumerate(self.hosts):
            self._run(end, f"ip address add {host}/24 dev cable")
            self._run(end, "ip link set cable up")
            self._run(end, "ip link set lo up")

    def entering(self, end):
        return ["nsenter", f"--net=/proc/{self._ends[end].pid}/ns/net"]

    def shape(self, gigabits):
        """Return the round trip's added milliseconds: none, where the kernel has no netem."""
        shaping = "tc qdisc replace dev cable root"
        try:
            for end in range(2):
                self._run(end, f"{shaping} netem delay 0.1ms rate {gigabits}gbit limit 100000")
            return 0.2
        except subprocess.CalledProcessError:
            for end in range(2):
                self._run(end, f"{shaping} tbf rate {gigabits}gbit burst 128kb latency 100ms")
            return 0

    def close(self):
        for end in self._ends:
            end.kill()
            end.wait()

    def _run(self, end, command):
        folders = {
            "PATH": [*_TOOLS.glob("**/*bin"), os.environ["PATH"]],
            "LD_LIBRARY_PATH": _TOOLS.glob("**/lib/*-gnu"),
        }
        environment = os.environ | {key: ":".join(map(str, some)) for key, some in folders.items()}
        words = [*self.entering(end), *command.split()]
        subprocess.run(words, env=environment, check=True, capture_output=True)


def wire_ms(name, gigabits):
    """Between two workers, each gradient crosses the link once in each direction."""
    import keras

    return workload.WORKLOADS[name].build(keras)[0].count_params() * 32 / gigabits / 1e6


def rows(name, link, folder, rounds):
    data = workload.WORKLOADS[name].write_data(folder / f"linked-{name}")
    ours = functools.partial(Linked, link=link)
    ways = {
        "PyTorch DDP": functools.partial(Torch, link=link),
        "multi-worker": ours,
        "with bfloat16": functools.partial(ours, flags=["--compression=bfloat16"]),
    }
    times, waits, delays = {}, {}, {}
    for number, gigabits in itertools.product(range(rounds), GIGABITS):
        delays[gigabits] = link.shape(gigabits)
        for title, way in ways.items():
            if title != "with bfloat16" or (gigabits == 1 and name != "mlp"):
                place = folder / f"{name}-{gigabits}-{title}-{number}"
                step_ms = speed.time_run(way, name, data, place).step_ms
                times.setdefault((gigabits, title), []).append(step_ms)
                if way is ours:
                    waits.setdefault(gigabits, []).append(step_ms * waiting_share(place))
    for (gigabits, title), step_ms in times.items():
        waiting = f"{speed.spread(waits[gigabits])} of {wire_ms(name, gigabits):.3g} ms"
        yield (
            name,
            f"{gigabits} Gbit/s, {delays[gigabits]} ms",
            title,
            speed.spread(step_ms),
            "" if title == "PyTorch DDP" else speed.ratio(times[gigabits, "PyTorch DDP"], step_ms),
            waiting if title == "multi-worker" else "",
        )


def waiting_share(folder):
    """Of the slower worker's steps, since the quicker one also waits for its peer."""
    ranks = read_status(RunDirectory(str(folder))).rank_seconds
    return min(each.exchange / each.total for each in ranks)
