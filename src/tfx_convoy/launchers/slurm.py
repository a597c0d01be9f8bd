"""Runs a batch job on Slurm, through its own commands."""

import contextlib
import math
import os
import re
import shlex
import subprocess
from pathlib import Path

from tfx_convoy import storage
from tfx_convoy.config.clusters import Slurm
from tfx_convoy.errors import InputError, UnsharedError
from tfx_convoy.launchers.platform import JobState, PassingError
from tfx_convoy.run import rundir
from tfx_convoy.run.launch import Launch

_COMMAND_SECONDS = 120
_PASSING = re.compile(
    "Socket timed out|Unable to contact|temporarily un|Connection (refused|reset)|Zero Bytes"
    "|backup controller in standby"
)
_ENDED = ("COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "PREEMPTED")
_CANCELLED = ("CANCELLED", "TIMEOUT", "DEADLINE")
_NEVER_STARTS = re.compile(
    "PartitionTimeLimit|PartitionConfig|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Assoc|QOS)Max\w+PerJob\w*"
)

# --gpus-per-task would bar a task from its neighbours' devices, which NCCL must reach.
_OWN_GPUS = (
    'IFS=,; all=($CUDA_VISIBLE_DEVICES); own=("${{all[@]:SLURM_LOCALID*{each}:{each}}}"); '
    '((${{#all[@]}} > {each})) && export CUDA_VISIBLE_DEVICES="${{own[*]}}"; exec "$@"'
)

# Slurm requeues after preemption and node failure, but not at the time limit or after a crash.
_LOOP = """
# Apart from the run, where a task's own exit status would hide behind those of its killed peers.
{check} || exit

# Shortly before the time limit: let the tasks save, then go back into the queue.
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'ending=1' TERM
out_of_time=0 ending=0 relaunches=0
while true; do
    started=$SECONDS
    {srun} &
    wait $!
    status=$?
    wait
    ((status == 0 || ending)) && exit $status
    ((out_of_time)) && exec scontrol requeue "$SLURM_JOB_ID"
    # Above 127 a task was killed or told to leave, and the run can go on.
    ((SECONDS - started > 600)) && relaunches=0
    ((status < 128 || ++relaunches > {most})) && exit $status
done
"""


class SlurmPlatform:
    def __init__(self, settings: Slurm) -> None:
        self._settings = settings

    def render(self, launch: Launch) -> str:
        command = " \\\n    ".join(map(shlex.quote, self._sbatch(launch)))
        return f"{command} <<'END_OF_SCRIPT'\n{self._script(launch)}END_OF_SCRIPT"

    def submit(self, launch: Launch) -> None:
        log = _log(launch)
        with storage.reporting("write", str(log)):
            log.parent.mkdir(parents=True, exist_ok=True)
        _slurm(*self._sbatch(launch), script=self._script(launch))

    def look(self, launch: Launch) -> JobState | None:
        fields = "--Format=State:|,exit_code:|,Reason:|,Partition:|"
        # Without --all, a job in a hidden partition would seem to be gone.
        asked = ("--noheader", "--all", "--states=all", f"--name={launch.name}", fields)
        if not (lines := _slurm("squeue", *asked)).strip():
            return None
        state, status, reason, partition = (field.strip() for field in lines.split("|")[:4])
        if state in _CANCELLED:
            return JobState("cancelled", state)
        if state in _ENDED:
            code = _exit_code(status)
            # Slurm fails a job whose log it cannot open, and has nowhere to say so.
            if (
                state == "FAILED"
                and storage.is_local(launch.job.run_dir)
                and not _log(launch).exists()
            ):
                code = UnsharedError.exit_code
            return JobState("ended", f"{state}, exit status {code}", code)
        nodes = self._settings.nodes(launch.job.distribution.workers)
        # This reason also stands for nodes that are down for now.
        is_too_large = reason == "PartitionNodeLimit" and not _admits(partition, nodes)
        if state == "PENDING" and (is_too_large or _NEVER_STARTS.fullmatch(reason)):
            return JobState("hopeless", f"{reason}; ask for less, or name another partition")
        return JobState("live", reason if state == "PENDING" and reason != "None" else "")

    def cancel(self, launch: Launch) -> None:
        _slurm("scancel", "--quiet", f"--name={launch.name}")

    def output(self, launch: Launch) -> str:
        with contextlib.suppress(OSError):
            return f"{_log(launch).read_text(errors='replace')}The whole log is {_log(launch)}"
        return f"There is no log at {_log(launch)}; submit from a folder that the nodes share."

    def _sbatch(self, launch: Launch) -> list[str]:
        """Pass options as arguments, since #SBATCH lines have quoting rules of their own."""
        settings, resources = self._settings, self._settings.resources
        workers, log = launch.job.distribution.workers, str(_log(launch))
        if "\\" in log:
            raise InputError(f"Slurm cannot write {log}; use a path with no backslash")
        if taken := [
            option for option in settings.native if option.startswith(("--job-name", "-J"))
        ]:
            raise InputError(f"the job is found again by its name; use --comment, not {taken[0]}")
        memory = resources.memory_gb and resources.memory_gb * 1024 * settings.workers_per_node
        count = resources.gpus and resources.gpus * settings.workers_per_node
        gpus = ":".join(map(str, filter(None, [resources.accelerator_type, count])))
        options = {
            "job-name": launch.name,
            "nodes": settings.nodes(workers),
            "ntasks": workers,
            "ntasks-per-node": settings.workers_per_node,
            "cpus-per-task": resources.cpus,
            "mem": memory and f"{math.ceil(memory)}M",
            "gpus-per-node": gpus,
            "time": resources.time_limit_minutes,
            "partition": settings.partition,
            "account": settings.account,
            "signal": f"B:USR1@{settings.warning_seconds}",
            "output": log.replace("%", "%%"),
            "open-mode": "append",
        }
        given = [f"--{name}={value}" for name, value in options.items() if value]
        return ["sbatch", "--parsable", "--requeue", *given, *settings.native]

    def _script(self, launch: Launch) -> str:
        settings, job = self._settings, launch.job
        srun = ["srun", "--export=ALL"]
        if cpus := settings.resources.cpus:  # Some versions of srun do not inherit this.
            srun.append(f"--cpus-per-task={cpus}")
        gpus = settings.resources.gpus
        task = ["bash", "-c", _OWN_GPUS.format(each=gpus), "task"] if gpus else []
        node = [*settings.native_srun, *task, *launch.command]
        check = shlex.join([*srun, "--kill-on-bad-exit=0", *node, "--check"])
        if job.distribution.strategy == "mpi":
            srun.append("--mpi=pmi2")
        command = shlex.join([*srun, "--kill-on-bad-exit=1", *node])
        lines = [
            # A login shell defines `module`.
            *(
                ["#!/bin/bash -l", "set -e", *settings.setup, "set +e"]
                if settings.setup
                else ["#!/bin/bash"]
            ),
            *(f"export {name}={shlex.quote(value)}" for name, value in settings.env.items()),
            _LOOP.format(check=check, srun=command, most=job.recovery.max_restarts + 1),
        ]
        return "\n".join(lines)


def _exit_code(shown: str) -> int | None:
    """From 23.02 squeue shows STATUS:SIGNAL, and before that the number that wait(2) gives."""
    if match := re.fullmatch(r"(\d+):\d+", shown):
        return int(match[1])
    return os.WEXITSTATUS(int(shown)) if shown.isdecimal() else None


def _admits(partitions: str, nodes: int) -> bool:
    """Tell whether one of them could run a job of this size, if all its nodes were up."""
    asked = ("--noheader", "--summarize", f"--partition={partitions}", "--format=%s|%D")
    for least, most, count in re.findall(r"(\d+)-?(\w*)\|(\d+)", _slurm("sinfo", *asked)):
        limit = int(most or least) if (most or least).isdecimal() else math.inf
        if int(least) <= nodes <= min(limit, int(count)):
            return True
    return False


def _log(launch: Launch) -> Path:
    run_dir = launch.job.run_dir
    folder = Path(run_dir, rundir.LOGS) if storage.is_local(run_dir) else Path.cwd()
    return folder / f"slurm-{launch.name}.log"


def _slurm(*command: str, script: str = "") -> str:
    filters = ("SQUEUE_", "SCANCEL_", "SINFO_")  # With these, the commands would miss the job.
    environment = {n: v for n, v in os.environ.items() if not n.startswith(filters)}
    try:
        result = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            env=environment,
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # Ctrl-C is for the supervisor
        )
    except FileNotFoundError:
        raise InputError(f"there is no {command[0]} here; run this on a Slurm login node") from None
    except subprocess.TimeoutExpired:
        raise PassingError(f"{command[0]} did not answer in {_COMMAND_SECONDS} s") from None
    if result.returncode:
        kind = PassingError if _PASSING.search(result.stderr) else InputError
        verdict = "is out of reach" if kind is PassingError else "refused the request"
        raise kind(f"Slurm {verdict}:\n{result.stderr.strip()}")
    return result.stdout
