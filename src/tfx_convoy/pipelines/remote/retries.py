"""Retries inside a task's container. From 2.17, Kubeflow retries only a Pod that was lost."""

import contextlib
import os
import signal
import sys
import time

from tfx_convoy.errors import InputError, NotBlessedError, StorageError
from tfx_convoy.storage import Store
from tfx_convoy.system import linux

RETRIES = "TFX_CONVOY_RETRIES"
_USED = "KFP_RETRY_INDEX"  # A backend that does not set it is old enough to retry by itself.
_LASTING = InputError.exit_code, NotBlessedError.exit_code
_LONGEST_PAUSE_SECONDS = 300


def fork_for_each_try(mark: str | None) -> None:
    """Return in the process that is to do the work. Call it before any thread starts.

    Kubeflow 2.16.1 counts its Pods, but retries a failed task as well. So a task that has had all
    its tries leaves the file `mark`, and a further Pod of the same run then ends at once.
    """
    if not (used := os.environ.get(_USED, "")).isdecimal():
        return
    parent, tries = os.getpid(), max(1, int(os.environ.get(RETRIES, 0)) - int(used) + 1)
    for number in range(tries):
        if not (child := os.fork()):
            linux.die_with_parent(parent)
            if mark:
                _heed(Store(mark), is_first_pod=used == "0")
            return
        code, is_to_stop = _wait_for(child)
        if is_to_stop or not code or code in _LASTING or number == tries - 1:
            if mark and code and not is_to_stop:
                with contextlib.suppress(StorageError):
                    Store(mark).write("", b"")
            sys.exit(code if code >= 0 else 128 - code)
        pause = min(_LONGEST_PAUSE_SECONDS, 2 * 5**number)
        print(f"The task {linux.describe_exit(code)}. Trying again in {pause} s.", flush=True)
        time.sleep(pause)


def _heed(mark: Store, *, is_first_pod: bool) -> None:
    """A person who retries the run starts at the first Pod again, and gets all the tries."""
    with contextlib.suppress(StorageError):
        if not mark.exists(""):
            return
        if is_first_pod:
            mark.delete_file("")
            return
        print("The task has had all its tries; see the log of its first Pod.", flush=True)
        sys.exit(InputError.exit_code)


def _wait_for(child: int) -> tuple[int, bool]:
    """Return its exit code, and whether the Pod was told to stop meanwhile."""
    passed_on = []

    def pass_on(number: int, _: object) -> None:
        passed_on.append(number)
        os.kill(child, number)

    before = {number: signal.signal(number, pass_on) for number in linux.STOP_SIGNALS}
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for number, handler in before.items():
        signal.signal(number, handler)
    return code, bool(passed_on)
