"""Runs a job to its end, for the CLI and the Trainer alike."""

import contextlib
import importlib.util
import signal
import threading
from collections.abc import Callable, Iterator

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, StoppedError, require_extra
from tfx_convoy.launchers.base import Launcher, SubmittedJob
from tfx_convoy.launchers.cluster import ClusterLauncher
from tfx_convoy.launchers.local import LocalLauncher
from tfx_convoy.run.status import FINAL_STATES, Status
from tfx_convoy.supervisor.display import Display
from tfx_convoy.system import tpu
from tfx_convoy.system.linux import STOP_SIGNALS


def launcher_for(job: JobSpec) -> Launcher:
    return ClusterLauncher() if job.cluster else LocalLauncher()


def supervise(job: JobSpec, launcher: Launcher | None = None, *, show_paths: bool = True) -> Status:
    """Return the finished run's status, or raise the `ConvoyError` that ended it.

    SIGTERM or Ctrl-C makes the workers save and stop; a second Ctrl-C does not wait for that.
    """
    job = _on_tpu_if_there(job)
    if (extra := job.distribution.traits.extra) and not job.cluster:
        require_extra(*extra, purpose=f"strategy {job.distribution.strategy}")
    launcher = launcher or launcher_for(job)
    submitted: SubmittedJob | None = None
    stopping = False

    def on_signal(number: int) -> None:
        nonlocal stopping
        if submitted and stopping and number == signal.SIGINT:
            submitted.kill()
        elif submitted:
            submitted.stop()
        stopping = True

    status = Status(total_steps=job.steps)
    deaths = 0
    with _catching_stop_signals(on_signal), Display(job) as display:
        while not stopping:
            newest_before = status.saved[-1:]
            submitted = launcher.submit(job)
            if stopping:
                submitted.stop()
            for status in submitted.follow():
                display.show(status, stopping=stopping)
            if stopping or status.state in FINAL_STATES:
                break
            deaths = deaths + 1 if status.saved[-1:] == newest_before else 1
            if deaths > job.recovery.max_restarts or job.has_external_ranks:
                raise ConvoyError(submitted.describe_end())

    if status.state == "finished":
        display.summarize(status, show_paths=show_paths)
        return status
    if status.state == "failed":
        assert status.failure
        raise status.failure.as_error()
    raise _stopped(job, status)


def _on_tpu_if_there(job: JobSpec) -> JobSpec:
    """The back end is chosen before any worker starts, so `auto` is settled here."""
    distribution = job.distribution
    is_free = distribution.strategy == "auto" and distribution.workers == 1 and distribution.xla
    if job.cluster or not (is_free and job.recipe and tpu.has_chips()):
        return job
    if not importlib.util.find_spec("libtpu"):
        return job
    return job.model_copy(
        update={"distribution": distribution.model_copy(update={"strategy": "tpu"})}
    )


def _stopped(job: JobSpec, status: Status) -> StoppedError:
    cause = f" ({status.failure.message})" if status.failure else ""
    if status.saved:
        where = f"at step {status.step}{cause}; step {status.saved[-1].step} is saved"
    elif not job.recipe:
        where = f"early{cause}; what the program has saved is kept"
    else:
        where = f"early{cause}; this command saved nothing"
    return StoppedError(f"stopped {where} in {job.run_dir}. Run the same command again to resume.")


@contextlib.contextmanager
def _catching_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = STOP_SIGNALS if in_main_thread else ()
    before = {n: signal.signal(n, lambda number, _: handle(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
