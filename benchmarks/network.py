"""Two network namespaces with a shaped link between them, and how much of an exchange is hidden."""

import functools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import speed, workload
from benchmarks.contenders import Linked, Peer, Torch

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
    limit, times, delays = functools.partial(Peer, kind="limit", pinned=True), {}, {}
    for number in range(rounds):
        alone = speed.time_run(limit, name, data, folder / f"{name}-alone-{number}").step_ms
        for gigabits in GIGABITS:
            delays[gigabits] = link.shape(gigabits)
            for title, way in ways.items():
                if title != "with bfloat16" or (gigabits == 1 and name != "mlp"):
                    place = folder / f"{name}-{gigabits}-{title}-{number}"
                    timing = speed.time_run(way, name, data, place)
                    times.setdefault((gigabits, title), []).append((timing.step_ms, alone))
    for (gigabits, title), pairs in times.items():
        step_ms, wire = [ms for ms, _ in pairs], wire_ms(name, gigabits)
        peer = [ms for ms, _ in times[gigabits, "PyTorch DDP"]]
        compute = statistics.median(alone for _, alone in pairs)
        hidden = statistics.median(1 - (ms - alone) / wire for ms, alone in pairs)
        is_shown = title == "multi-worker"
        yield (
            name,
            f"{gigabits} Gbit/s, {delays[gigabits]} ms",
            title,
            speed.spread(step_ms),
            speed.ratio(peer, step_ms),
            f"{compute:.3g} and {wire:.3g} ms" if is_shown else "",
            f"{max(0, hidden):.0%}" if is_shown else "",
        )
