"""Submits a job to any platform, or finds it there again, and follows it to its end."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfx_convoy.config import secrecy
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, InputError, StorageError, UnsharedError
from tfx_convoy.launchers.base import SubmittedJob
from tfx_convoy.launchers.platform import JobState, PassingError, platform_for
from tfx_convoy.run import admission, identity
from tfx_convoy.run import launch as files
from tfx_convoy.run.events import Failure
from tfx_convoy.run.launch import Launch, read_launch
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import FINAL_STATES, Status, newest_status
from tfx_convoy.storage.lease import EXPIRY_SECONDS

_RETRY_PAUSES = (0.5, 1, 2, 4, 8)
# The first holds near the start and the end, and the second in a long job.
_LOOK_SECONDS = (0.3, 15.0)
_LAST_WORD_SECONDS = 5.0
_LEAVE_SECONDS = 60.0  # The nodes have this long to go, once the chief has had its last word.
_LEAVE_SHORT_SECONDS = 10.0  # This holds where some may never have come.
_OUTPUT_LINES = 20
_SETTINGS = (
    "steps",
    "epochs",
    "eval_steps",
    "distribution",
    "checkpoints",
    "recovery",
    "cluster",
    "diagnostics",
)

T = TypeVar("T")


def _retried(call: Callable[[], T]) -> T:
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(PassingError):
            return call()
        time.sleep(pause)
    return call()


class ClusterJob:
    """The status comes from the run directory. The platform says only whether the job lives."""

    def __init__(self, launch: Launch) -> None:
        assert launch.job.cluster
        self.launch = launch
        self._cluster = launch.job.cluster
        self._platform = platform_for(self._cluster)
        self._run = RunDirectory(launch.job.run_dir)
        self._title = f"{launch.name} on {self._cluster.title}"
        self._status = Status(total_steps=launch.job.steps)
        self._state = JobState("live")
        self._renewed = -math.inf
        self._notices: dict[str, None] = {}
        self._is_to_stop = self._is_to_be_killed = self._has_started = self._is_over = False

    def __str__(self) -> str:
        return self._title

    def start(self) -> None:
        tries = itertools.count()

        def submit_unless_there() -> None:
            # The answer to an earlier try may have been lost after the platform took the job.
            if not (next(tries) and self._platform.look(self.launch)):
                self._platform.submit(self.launch)

        # Wrong settings must leave no open record, which the next command would ask about.
        self._platform.render(self.launch)
        _retried(lambda: self._platform.look(self.launch))
        self.launch.record()
        if self._cluster.kind == "manual":
            self._tell(self._platform.render(self.launch))
            return
        try:
            _retried(submit_unless_there)
        except InputError as error:
            refusal = Status(total_steps=None, state="failed", failure=Failure.of(error))
            self.launch.folder.write(files.END, refusal.to_bytes())
            raise
        self._tell(f"Submitted {self}.")

    def reattach(self) -> bool:
        """Return False if the job has ended."""
        present = self.launch.files()
        self._is_to_stop = files.STOP in present
        try:
            state = files.END not in present and _retried(lambda: self._platform.look(self.launch))
        except ConvoyError as error:
            raise type(error)(
                f"{error}\nSo nothing says whether {self} still runs. If you know that it does "
                f"not, delete {self.launch.folder.root}."
            ) from None
        self._tell(f"Reattached to {self}.")
        return bool(state and state.phase in ("live", "hopeless"))

    @property
    def is_stopping(self) -> bool:
        return self._is_to_stop

    @property
    def news(self) -> list[str]:
        return list(self._notices)

    def stop(self) -> None:
        self._is_to_stop = True

    def kill(self) -> None:
        self._is_to_stop = self._is_to_be_killed = True

    def describe_end(self) -> str:
        try:
            output = self._platform.output(self.launch).strip().splitlines()[-_OUTPUT_LINES:]
        except ConvoyError as error:
            output = [f"(its output is out of reach: {error})"]
        return "\n".join([f"{self} has ended: {self._state.detail}", *output])

    def follow(self) -> Iterator[Status]:
        started = looked = last_open = time.monotonic()
        last_active = -math.inf
        shortest, longest = _LOOK_SECONDS
        to_leave = (
            _LEAVE_SHORT_SECONDS if self.launch.job.distribution.min_workers else _LEAVE_SECONDS
        )
        while self._state.phase == "live":
            yield self._shown()
            time.sleep(0.1 if self._run.is_on_disk else 1)
            self._read()
            now = time.monotonic()
            if not self._is_over:
                last_open = now
            if self._is_over or self._is_running():
                last_active = now
            # A job that is not running has nothing to save, and nobody to read the wish to stop.
            is_idle = now - last_active > _LAST_WORD_SECONDS
            if (
                self._is_to_be_killed
                or (self._is_to_stop and is_idle)
                or now - last_open > to_leave
            ):
                self._cancel()
                self._state = JobState("cancelled", "asked to stop")
            elif now - looked > (shortest if self._is_over else min(longest, (now - started) / 20)):
                self._look(now - started)
                looked = time.monotonic() + shortest
        self._read()
        yield self._outcome()

    def _is_running(self) -> bool:
        is_fresh = time.monotonic() - self._renewed < EXPIRY_SECONDS
        return is_fresh and not self._status.has_ended()

    def _tell(self, notice: str) -> None:
        self._notices[notice] = None

    def _cancel(self) -> None:
        try:
            _retried(lambda: self._platform.cancel(self.launch))
        except ConvoyError as error:
            self._tell(f"{self} may still be there, so cancel it by hand: {error}")

    def _read(self) -> None:
        try:
            present = self.launch.files()
            if self._is_to_stop and files.STOP not in present:
                self.launch.folder.write(files.STOP, b"")
            self._is_to_stop |= files.STOP in present
            if files.END in present and (
                end := self.launch.folder.read_document(files.END, Status)
            ):
                self._status, self._is_over = end, True
            elif (status := newest_status(self._run)) and status.launch == self.launch.name:
                if status != self._status:
                    self._renewed = time.monotonic()
                self._status, self._has_started = status, True
        except StorageError as error:
            self._tell(f"The job goes on, but its progress is out of sight: {error}")

    def _look(self, waited: float) -> None:
        try:
            state = self._platform.look(self.launch) or JobState("cancelled", "it was deleted")
        except ConvoyError as error:
            self._tell(f"The job goes on, but its state is out of sight: {error}")
            return
        limit = self._cluster.queue_timeout_seconds
        if state.phase == "live" and not self._has_started and limit and waited > limit:
            reason = f": {state.detail}" if state.detail else ""
            state = JobState("hopeless", f"it has not started in {limit:g} s{reason}")
        # What has run once, such as an image, may well do so again.
        if state.phase == "hopeless" and self._has_started and not self._is_over:
            state = state._replace(phase="live")
        if state.phase == "hopeless":
            self._cancel()
        elif state.phase == "live" and state.detail and not self._is_over:
            self._tell(f"Waiting for {self._cluster.title}: {state.detail}")
        self._state = state

    def _shown(self) -> Status:
        status = self._status.model_copy(
            update={"notices": [*self._notices, *self._status.notices]}
        )
        if not self._is_over and self._has_started and not self._is_running():
            status.state = "recovering"
        return status

    def _outcome(self) -> Status:
        """The outcome is final unless a new submission may help."""
        status, state = self._shown(), self._state
        if self._is_over:
            return status
        status.failure = None
        if state.phase == "hopeless":
            raise InputError(f"{self} cannot run, and was cancelled: {state.detail}")
        if state.phase == "cancelled" or self._is_to_stop:
            status.state, status.failure = "stopped", Failure(message=f"{self}: {state.detail}")
        elif state.exit_code == UnsharedError.exit_code:
            raise InputError(
                f"the nodes of {self} do not see the run directory {self._run.root}; put it on a "
                "file system that they mount at the same path, or on an object store"
            )
        elif not self._has_started or state.exit_code in (
            ConvoyError.exit_code,
            InputError.exit_code,
        ):
            raise ConvoyError(self.describe_end())
        elif status.state not in FINAL_STATES:
            status.state = "recovering"
        return status


class _FinishedJob:
    def __init__(self, status: Status) -> None:
        self._status = status
        self.news = status.notices

    def follow(self) -> Iterator[Status]:
        yield self._status

    def stop(self) -> None: ...

    def kill(self) -> None: ...

    def describe_end(self) -> str:
        return "it had already finished"


def live_job(run_dir: str) -> ClusterJob | None:
    launch = read_launch(run_dir)
    job = ClusterJob(launch) if launch else None
    return job if job and job.reattach() else None


class ClusterLauncher:
    def render(self, job: JobSpec) -> str:
        assert job.cluster
        _refuse_secrets(job)
        return platform_for(job.cluster).render(Launch.following(job))

    def submit(self, job: JobSpec) -> SubmittedJob:
        _refuse_secrets(job)
        run = RunDirectory(job.run_dir)
        earlier = live_job(job.run_dir)
        if earlier and not earlier.is_stopping:
            _check_same(run, earlier, job)
            return earlier
        for _ in earlier.follow() if earlier else ():
            pass
        previous, is_done, _ = admission.review(run, job)
        if is_done:
            return _FinishedJob(previous)
        submitted = ClusterJob(Launch.following(job))
        submitted.start()
        return submitted


def _refuse_secrets(job: JobSpec) -> None:
    """The nodes read the whole job from the run directory, so none of it can be concealed."""
    assert job.cluster
    settings = job.cluster.model_dump(mode="json", exclude={"secret_env"})
    program = job.recipe or job.run_fn
    given = [settings, job.packing.beam_args, program and program.custom_config]
    for name in secrecy.secrets_in([*given, job.script and job.script.arguments]):
        how = "write {env:NAME} in its place" if job.script else "read it from os.environ"
        raise InputError(
            f"a job for {job.cluster.title} is stored, and {name} looks like a secret; have "
            f"secret_env give it to the nodes as a variable, and {how}"
        )


def _check_same(run: RunDirectory, running: ClusterJob, job: JobSpec) -> None:
    theirs = running.launch.job
    changes = [name for name in _SETTINGS if getattr(theirs, name) != getattr(job, name)]
    changes += [change.partition(":")[0] for change in identity.differences(run, theirs, job)]
    if changes:
        raise InputError(
            f"{run.root} is in use by {running}, which differs in: {', '.join(changes)}; "
            "wait for it, or stop it with tfx-convoy cancel"
        )
