"""Feeds on threads, which exchange through shared memory as workers do."""

import contextlib
import os
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.collectives.shared_memory import SharedMemory
from tfx_convoy.training.inputs.batches import Cut
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.inputs.tf_data.source import DatasetSource
from tfx_convoy.training.inputs.tf_data.stages import Recorder

CORES = len(os.sched_getaffinity(0))


class Worker:
    def __init__(self, build, reducer=None, threads=1):
        self.reducer, self.notices, self.made = reducer or Alone(), [], []
        self.recorder = Recorder(0, CORES)
        with self.recorder.recording():
            self.dataset = build()
        agent = SimpleNamespace(
            reading=contextlib.nullcontext,
            notice=self.notices.append,
            count_input=lambda: self.made.append(1),
        )
        self.feed = Feed(DatasetSource(self.dataset, threads), self.reducer, agent, None, bool)

    def read(self, most):
        """Return the next whole batches, each as a list of arrays."""
        found = []
        while len(found) < most and (batches := self.feed.peek(1, most - len(found))):
            count = len(graphs.tensors_in(batches.spec))
            dealt = batches.dealt(
                self.reducer, Cut((range(0),) * self.reducer.size, (False,) * count)
            )
            columns = [*map(_parted, dealt[::2], dealt[1::2])]
            found += map(list, zip(*columns, strict=True))
            self.feed.advance(batches.left)
        return found

    def epochs(self, count, most):
        return [iter(self.feed) and self.read(most) for _ in range(count)]


def _parted(values, shapes):
    ends = np.cumsum(np.prod(shapes, 1))
    parts = np.split(values.numpy(), ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes.numpy(), strict=True)]


def on_workers(build, count, epochs=2, most=12, threads=1):
    """Return the workers, and the epochs that each has got."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as pool:
        reducers = (
            [SharedMemory(Path(folder), n, count) for n in range(count)] if count > 1 else [None]
        )
        workers = [Worker(build, reducer, threads) for reducer in reducers]
        got = [*pool.map(lambda worker: worker.epochs(epochs, most), workers)]
    for reducer in filter(None, reducers):  # A real worker has one, and closes it by ending.
        for descriptor in (reducer._bell, *reducer._peers_bells):
            os.close(descriptor)
    return workers, got


def plainly(dataset, epochs=2, most=12):
    def epoch():
        elements = (each for _, each in zip(range(most), dataset, strict=False))
        return [[*map(np.asarray, graphs.tensors_in(each))] for each in elements]

    return [epoch() for _ in range(epochs)]


def as_bytes(nested):
    """Make batches comparable, with their types and shapes."""

    def digest(array):
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return zlib.crc32(f"{array.dtype} {array.shape}".encode() + content)

    return tf.nest.map_structure(digest, nested)
