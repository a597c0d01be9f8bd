"""What TLS costs two workers' sums, beside the same sums in the clear. Each has a core."""

import multiprocessing
import os
import time

import numpy as np

from benchmarks import speed
from tfx_convoy.agent.node import free_ports
from tfx_convoy.training.collectives import sockets

SIZES = {"4 kB": 4e3, "1 MB": 1e6, "30 MB": 3e7}
_CLEAR, _ENCRYPTED = "127.0.0.1", "127.0.0.2"  # Another address stands for another machine.


def _member(rank, addresses, results):
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    reducer, times = sockets.Sockets(sockets.connect_all(addresses, rank, b"secret")), []
    for size in SIZES.values():
        array, count = np.ones(int(size / 4), "float32"), int(min(5000, 6e8 / size))
        reducer.all_reduce(array)
        started = time.perf_counter()
        for _ in range(count):
            reducer.all_reduce(array)
        times.append(1000 * (time.perf_counter() - started) / count)
    results.put(times)


def _milliseconds(other_host):
    context, ports = multiprocessing.get_context("spawn"), free_ports(2)
    addresses, results = [f"{_CLEAR}:{ports[0]}", f"{other_host}:{ports[1]}"], context.Queue()
    members = [context.Process(target=_member, args=(n, addresses, results)) for n in range(2)]
    for member in members:
        member.start()
    times = np.max([results.get() for _ in members], axis=0)
    for member in members:
        member.join()
    return times


def rows(rounds):
    times = np.array(
        [[_milliseconds(host) for host in (_CLEAR, _ENCRYPTED)] for _ in range(rounds)]
    )
    for size, (clear, encrypted) in zip(SIZES, times.T.tolist(), strict=True):
        yield size, speed.spread(clear), speed.spread(encrypted), speed.ratio(encrypted, clear)
