"""The threads that read a worker's data: how many there may be, and whether they have run."""

import contextlib
import os
import threading
import time
from pathlib import Path

_OF_TENSORFLOW = ("tf_data_", "tf_Compute")
SHARE_OF_CORES = "TFX_CONVOY_CORES"
READER = "convoy_reader"
"""It is the start of the names of our own."""
_TIMERS = ("tf_data_model", "tf_data_metrics")  # They wake by the clock.


def of_a_worker() -> int:
    """Count the cores that this worker may keep busy. With shards its ops use only one."""
    cores = len(os.sched_getaffinity(0))
    return max(1, min(cores, int(os.environ.get(SHARE_OF_CORES, cores))))


def input_nanoseconds() -> int:
    """Return the processor time of all that may read. It stands still while they wait."""
    total, ours = 0, {x.native_id for x in threading.enumerate() if x.name.startswith(READER)}
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # It has just ended.
            name = Path(f"/proc/self/task/{thread}/comm").read_text()
            is_tensorflows = name.startswith(_OF_TENSORFLOW) and not name.startswith(_TIMERS)
            if is_tensorflows or thread == os.getpid() or thread in ours:
                # This is the id that pthread_getcpuclockid gives.
                total += time.clock_gettime_ns(~thread << 3 | 6)
    return total
