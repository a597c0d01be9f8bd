"""Retries inside a task's container. From 2.17, Kubeflow retries only a Pod that was lost."""

import os
import signal
import sys
import time

from tfx_convoy.errors import InputError, NotBlessedError
from tfx_convoy.system import linux

RETRIES = "TFX_CONVOY_RETRIES"
_USED = "KFP_RETRY_INDEX"  # a backend that does not set it is old enough to retry by itself
_LONGEST_PAUSE_SECONDS = 300


def fork_for_each_try() -> None:
    """Returns in the process that is to do the work. Call it before any thread starts."""
    used = os.environ.get(_USED, "")
    left = int(os.environ.get(RETRIES, 0)) - int(used) if used.isdecimal() else 0
    parent = os.getpid()
    for number in range(left):
        if not (child := os.fork()):
            linux.die_with_parent(parent)
            return
        code, is_to_stop = _wait_for(child)
        if is_to_stop or code in (0, InputError.exit_code, NotBlessedError.exit_code):
            sys.exit(code if code >= 0 else 128 - code)
        pause = min(_LONGEST_PAUSE_SECONDS, 2 * 5**number)
        print(f"The task {linux.describe_exit(code)}. Trying again in {pause} s.", flush=True)
        time.sleep(pause)


def _wait_for(child: int) -> tuple[int, bool]:
    """Its exit code, and whether the Pod was told to stop meanwhile."""
    passed_on = []

    def pass_on(number: int, _: object) -> None:
        passed_on.append(number)
        os.kill(child, number)

    before = {number: signal.signal(number, pass_on) for number in linux.STOP_SIGNALS}
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for number, handler in before.items():
        signal.signal(number, handler)
    return code, bool(passed_on)
