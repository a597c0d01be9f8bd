"""Runs a job to its end, for the CLI and the Trainer alike."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, StoppedError, require_extra
from tfx_convoy.launchers.base import Launcher, SubmittedJob
from tfx_convoy.launchers.cluster import ClusterLauncher
from tfx_convoy.launchers.local import LocalLauncher
from tfx_convoy.run.status import FINAL_STATES, Status
from tfx_convoy.supervisor import terminal
from tfx_convoy.supervisor.display import Display
from tfx_convoy.system import tpu
from tfx_convoy.system.linux import STOP_SIGNALS
from tfx_convoy.system.releases import require_supported_releases
from tfx_convoy.tracking.tracker import Tracker


def launcher_for(job: JobSpec) -> Launcher:
    return ClusterLauncher() if job.cluster else LocalLauncher()


def supervise(job: JobSpec, launcher: Launcher | None = None, *, show_paths: bool = True) -> Status:
    """Return the finished run's status, or raise the `ConvoyError` that ended it.

    SIGTERM or Ctrl-C makes the workers save and stop; a second Ctrl-C does not wait for that.
    """
    supervision = Supervision(job, launcher)
    with catching_stop_signals(supervision.on_signal), Display(supervision.job) as display:
        status = supervision.run(
            lambda status: display.show(status, stopping=supervision.is_stopping),
            terminal.console().print,
        )
    display.summarize(status, show_paths=show_paths)
    return status


class Supervision:
    """It supervises one job. It prints nothing, and may run on any thread."""

    def __init__(self, job: JobSpec, launcher: Launcher | None = None) -> None:
        self.job = job = _on_tpu_if_there(job)
        if not job.cluster:
            require_supported_releases()
            if extra := job.distribution.traits.extra:
                require_extra(*extra, purpose=f"strategy {job.distribution.strategy}")
        self.is_stopping = False
        self._launcher = launcher or launcher_for(job)
        self._submitted: SubmittedJob | None = None

    def on_signal(self, number: int) -> None:
        if self._submitted and self.is_stopping and number == signal.SIGINT:
            self._submitted.kill()
        elif self._submitted:
            self._submitted.stop()
        self.is_stopping = True

    def run(self, show: Callable[[Status], None], say: Callable[[str], None]) -> Status:
        job, status, deaths = self.job, Status(total_steps=self.job.steps), 0
        with contextlib.closing(Tracker(job.run_dir, say)) as tracker:
            while not self.is_stopping:
                newest_before = status.saved[-1:]
                self._submitted = submitted = self._launcher.submit(job)
                if self.is_stopping:
                    submitted.stop()
                for status in submitted.follow():
                    show(status)
                    if (
                        status.workers or status.state == "finished"
                    ):  # The run directory is then this job's.
                        tracker.start()
                if self.is_stopping or status.state in FINAL_STATES:
                    break
                deaths = deaths + 1 if status.saved[-1:] == newest_before else 1
                if deaths > job.recovery.max_restarts or job.has_external_ranks:
                    raise ConvoyError(submitted.describe_end())
        if status.state == "finished":
            return status
        if status.state == "failed":
            assert status.failure
            raise status.failure.as_error()
        raise _stopped(job, status)


def _on_tpu_if_there(job: JobSpec) -> JobSpec:
    """The back end is chosen before any worker starts, so `auto` is settled here."""
    distribution = job.distribution
    is_free = distribution.strategy == "auto" and distribution.workers == 1 and distribution.xla
    if job.cluster or not (is_free and job.recipe and tpu.is_usable()):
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
def catching_stop_signals(handle: Callable[[int], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = STOP_SIGNALS if in_main_thread else ()
    before = {n: signal.signal(n, lambda number, _: handle(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
