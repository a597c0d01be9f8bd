"""Lets the agent drive the process that has TensorFlow imported and forks the workers."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tfx_convoy.config.script import literal_settings
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.storage import reporting
from tfx_convoy.system import mpi_launch
from tfx_convoy.system.linux import describe_exit
from tfx_convoy.system.scratch import Scratch
from tfx_convoy.system.threads import SHARE_OF_CORES

_POLL_SECONDS = 0.1
_FORK_SECONDS = 5.0
_LOG_LINES_SHOWN = 15


class StandbyError(Exception):
    """The standby died or stopped answering."""


def open_log(path: Path) -> int:
    with reporting("write", str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def worker_defaults(workers: int, threads: int | None = None) -> dict[str, str]:
    """Return what the user's own environment may override."""
    threads = threads or max(1, len(os.sched_getaffinity(0)) // workers)
    return {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "OMP_NUM_THREADS": str(threads),
        # Or malloc would return each step's large tensors to the kernel, and fault them in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        # It speeds up convolutions, and is the default on only some CPUs.
        "TF_ENABLE_ONEDNN_OPTS": "1",
        # A launching thread for each GPU; with one, the order of its ops is fixed.
        "TF_GPU_THREAD_MODE": "gpu_private",
        "TF_GPU_THREAD_COUNT": "1",
        # Every restart compiles the optimizer's update, and the older emitters do that sooner.
        "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false",
    }


def worker_environment(job: JobSpec, scratch_folder: str | None = None) -> dict[str, str]:
    fixed = {
        "KERAS_BACKEND": "tensorflow",
        # Importing TFX sets it to 1, and children inherit that.
        "TF_USE_LEGACY_KERAS": "1" if job.run_fn and job.run_fn.legacy_keras else "0",
        "PYTHONHASHSEED": "0",  # A vocabulary built from a set must be the same on every rank.
        "PYTHONUNBUFFERED": "1",
    }
    # A container sees all of its machine's cores, however few it may use.
    threads = job.cluster.resources.cpus if job.cluster else None
    share = threads or len(os.sched_getaffinity(0)) // len(job.ranks_of(0))
    fixed[SHARE_OF_CORES] = str(max(1, int(share)))
    if job.distribution.shards:  # An op's result depends on how many threads share it.
        threads = 1
    defaults = worker_defaults(len(job.ranks_of(0)), threads)
    if scratch_folder and not {"'", '"', "\\"} & set(scratch_folder):
        # So that a restart need not compile again.
        defaults["TF_XLA_FLAGS"] = (
            f"--tf_xla_persistent_cache_directory='{scratch_folder}/compiled' "
            "--tf_xla_persistent_cache_device_types=CPU"
        )
    if job.distribution.is_on_mesh:
        # JAX has an XLA of its own, which ends the process at an unknown flag.
        del defaults["XLA_FLAGS"]
        if job.distribution.deterministic_ops:
            users = os.environ.get("XLA_FLAGS", "")
            fixed["XLA_FLAGS"] = f"{users} --xla_gpu_deterministic_ops=true".lstrip()
    if job.script:
        fixed |= literal_settings(job.module, os.environ) | job.script.environment
    return defaults | dict(os.environ) | fixed


class Standby:
    def __init__(
        self, job: JobSpec, log: Path, scratch: Scratch, memory: list[int], *, private_network: bool
    ) -> None:
        self._log = log
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.settimeout(_POLL_SECONDS)
        options = ["--private-network"] if private_network else []
        options += ["--mesh"] if job.distribution.is_on_mesh else []
        command = [sys.executable, "-P", "-m", "tfx_convoy.training.process.standby"]
        worker = "training.frontends.module.worker"
        worker = "components.trainer.run_fn_worker" if job.run_fn else worker
        worker = "training.frontends.program.script_worker" if job.script else worker
        with theirs, open(open_log(log), "ab") as output:
            self._process = subprocess.Popen(
                [
                    *command,
                    str(os.getpid()),
                    str(theirs.fileno()),
                    f"tfx_convoy.{worker}",
                    *options,
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[
                    theirs.fileno(),
                    scratch.hold,
                    *memory,
                    *(mpi_launch.launcher_descriptors() if job.has_external_ranks else ()),
                ],
                env=worker_environment(job, scratch.folder),
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self, timeout: float, tick: Callable[[], None]) -> str:
        """Return why the kernel refused a private network, or "" if it did not."""
        return self._reply(timeout, tick).removeprefix("ready")

    def fork(self, channel: socket.socket, log: Path) -> int:
        """Start a worker, which becomes this process's child, and return its pid."""
        with open(open_log(log), "ab") as output:
            try:
                socket.send_fds(self._control, [b"fork"], [channel.fileno(), output.fileno()])
            except OSError:
                raise self._died() from None
        return int(self._reply(_FORK_SECONDS, lambda: None))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()

    def _reply(self, timeout: float, tick: Callable[[], None]) -> str:
        for _ in range(int(timeout / _POLL_SECONDS) + 1):
            try:
                reply = self._control.recv(4096)
            except TimeoutError:
                tick()
                continue
            except OSError:
                reply = b""
            if not reply:
                raise self._died()
            return reply.decode()
        self._process.kill()
        self._process.wait()
        raise StandbyError(f"the standby process did not answer in {timeout:g} s; see {self._log}")

    def _died(self) -> StandbyError:
        ending = describe_exit(self._process.wait())
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        details = lines if self._process.returncode > 0 else []
        return StandbyError("\n".join([f"the standby process {ending}", *details]))
