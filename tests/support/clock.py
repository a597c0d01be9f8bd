"""The watchdog's clock in a run with planned hangs."""

import os
import time
from pathlib import Path

from tfx_convoy.system.linux import process_stat


class FaultClock:
    """Runs only while a planned hang lasts, so that no load can make a worker look hung."""

    def __init__(self, marker):
        self._marker = marker
        self._seconds, self._last = 0.0, time.monotonic()

    @classmethod
    def of_plan(cls):
        plan = Path(os.environ.get("FAULT_PLAN", "/nonexistent"), "plan.json")
        has_hangs = plan.exists() and any(f'"{a}"' in plan.read_text() for a in ("freeze", "stick"))
        return cls(plan.with_name("hung")) if has_hangs else None

    def __call__(self):
        now = time.monotonic()
        pid = self._marker.read_text() if self._marker.exists() else ""
        if pid and process_stat(int(pid)):
            self._seconds += now - self._last
        self._last = now
        return self._seconds
