"""How long a save of 100 MB holds up training, and the memory that it takes.

The stall is the median of 9 saves of a model and its Adam state. When synchronous, ours includes
hashing and `fsync`, and stock's `CheckpointManager.save` does neither. The extra memory is the rise
in peak resident memory over those saves, divided by the state's size.
"""

import ctypes
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import keras
import tensorflow as tf

from tfx_convoy.config.options import Checkpoints, Recipe
from tfx_convoy.config.placement import Placement
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.collectives.reducer import Alone
from tfx_convoy.training.model.plain_data import encode
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.state import RunState

SAVES = 9


def _bytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure(folder):
    """On idle cores, where a synchronous save is at its quickest."""
    model = keras.Sequential([keras.Input((1024,)), *(keras.layers.Dense(1024) for _ in range(8))])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    state = RunState(
        model,
        Recipe(label_key="y", global_batch_size=1),
        Devices(Placement(), 0, Alone()),
        Survey(),
    )
    variables = state.variables
    size = sum(variable.numpy().nbytes for variable in variables)

    ctypes.CDLL(None).malloc_trim(0)  # or the copy would partly hide in memory freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _bytes("VmRSS")
    saver = Checkpointer(state, RunDirectory(str(folder), 1), Checkpoints(), lambda _: None)
    stalls, wholes, stocks = [], [], []
    for step in range(SAVES):
        started = time.perf_counter()
        saver.save(step, encode([]))
        stalls.append(time.perf_counter() - started)
        saver.wait()
        wholes.append(time.perf_counter() - started)
    copies = (_bytes("VmHWM") - before) / size

    # What BackupAndRestore calls.
    checkpoint = tf.train.Checkpoint(state=[variable.value for variable in variables])
    manager = tf.train.CheckpointManager(checkpoint, folder / "stock", max_to_keep=1)
    for _ in range(SAVES):
        started = time.perf_counter()
        manager.save()
        stocks.append(time.perf_counter() - started)
    stall, whole, stock = map(statistics.median, (stalls, wholes, stocks))
    return SimpleNamespace(size=size, stall=stall, whole=whole, stock=stock, copies=copies)
