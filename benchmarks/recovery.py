"""What a kill costs, and whether that grows with the step or the data.

A kill's time runs from SIGKILL to the first report of a finished step, and the kills alternate
between the ranks. Goodput is the run's own count, since two runs' times would differ by as much as
the kills cost.
"""

import contextlib
import math
import os
import signal
import statistics
import time
from pathlib import Path

from benchmarks.contenders import Convoy, Script
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import newest_status

ENDLESS = 10**9


def _wait(job, condition, poll_seconds=0.05):
    """Return the condition's value, or None if the job ends first."""
    while job.is_running():
        if value := condition():
            return value
        time.sleep(poll_seconds)
    return None


def _sleep(job, seconds):
    until = time.monotonic() + seconds
    return _wait(job, lambda: time.monotonic() > until)


def _kill_to_next_step(job, rank):
    killed = time.time()
    os.kill(job.pids()[rank], signal.SIGKILL)
    _wait(job, lambda: job.last_start() > killed)
    started = job.last_start()
    return _wait(job, lambda: [t for t, _ in job.steps() if t > started], 0.2)[0] - killed


def kill_times(contender, data, folder, kills=5):
    """The seconds from each SIGKILL to the next step, and the steps a second before the first."""
    with contextlib.closing(contender(data, folder, ENDLESS)) as job:
        _wait(job, job.steps)
        _sleep(job, 8)
        (early, first), *_, (late, last) = job.steps()[2:]
        seconds = []
        for number in range(kills):
            seconds.append(_kill_to_next_step(job, rank=number % 2))
            _sleep(job, 1.5)
    return seconds, (last - first) / (late - early)


def run_time(contender, data, folder, steps, kill_every=math.inf):
    """The seconds from the command to its end, and the number of kills."""
    started, kills = time.monotonic(), 0
    with contextlib.closing(contender(data, folder, steps)) as job:
        while _sleep(job, kill_every):
            with contextlib.suppress(ProcessLookupError, IndexError):
                os.kill(job.pids()[kills % 2], signal.SIGKILL)
                kills += 1
    return time.monotonic() - started, kills


def resume_time(data, folder):
    """For a run that has trained before: its step, and the median seconds to recover there."""
    with contextlib.closing(Convoy(data, folder, ENDLESS)) as job:
        began = time.time()
        _wait(job, lambda: job.steps() and job.steps()[-1][0] > began, 0.2)
        seconds = [_kill_to_next_step(job, rank=1) for _ in range(3)]
        return job.events("restored")[-1]["step"], statistics.median(seconds)


def script_resume_times(data, folder, steps):
    """For each of these steps of one script, return the same as `resume_time`."""

    class Reporting(Script):
        steps = Convoy.steps

    with contextlib.closing(Reporting(data, folder, 10**7)) as job:
        for step in steps:
            _wait(job, lambda step=step: job.steps() and job.steps()[-1][1] >= step, 0.2)
            seconds = [_kill_to_next_step(job, rank=1) for _ in range(5)]
            yield job.events("restored")[-1]["step"], statistics.median(seconds)


def peak_worker_megabytes(data, folder, steps):
    """Through packing and `steps` steps."""
    with contextlib.closing(Convoy(data, folder, ENDLESS)) as job:
        _wait(job, lambda: job.steps() and job.steps()[-1][1] >= steps, 0.2)
        reports = [Path(f"/proc/{pid}/status").read_text() for pid in job.pids()]
    return max(int(report.split("VmHWM:")[1].split()[0]) for report in reports) / 1024


def time_between_calls(data, folder, seconds=60):
    """Its share of the time from one report to the next, and that time. No checkpoint is due."""
    flags = [f"--checkpoint-every-steps={ENDLESS}"]
    with contextlib.closing(Convoy(data, folder, ENDLESS, flags=flags)) as job:
        _wait(job, lambda: len(job.steps()) > 6, 0.5)
        began = newest_status(run := RunDirectory(str(folder)))
        _sleep(job, seconds)
        ended, calls = newest_status(run), job.events("progress")
    steady = [each["seconds"] for each in calls if began.step < each["step"] <= ended.step]
    in_calls = ended.rank_seconds[0].total - began.rank_seconds[0].total
    return 1 - in_calls / sum(steady), statistics.median(steady)
