"""Tells whether the threads that read a program's data have run."""

import contextlib
import os
import time
from pathlib import Path

_OF_TENSORFLOW = ("tf_data_", "tf_Compute")
_TIMERS = ("tf_data_model", "tf_data_metrics")  # which wake by the clock


def input_nanoseconds() -> int:
    """The processor time of the main thread and tf.data's. It stands still while they wait."""
    total = 0
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(OSError):  # it has just ended
            name = Path(f"/proc/self/task/{thread}/comm").read_text()
            is_tensorflows = name.startswith(_OF_TENSORFLOW) and not name.startswith(_TIMERS)
            if is_tensorflows or thread == os.getpid():
                total += time.clock_gettime_ns(~thread << 3 | 6)  # as pthread_getcpuclockid gives
    return total
