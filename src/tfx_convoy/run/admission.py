"""Decides whether a job may use its run directory, and claims the directory for it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, InputError, SupersededError
from tfx_convoy.run import deletion, identity, rundir, schedule
from tfx_convoy.run.build import Build
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import SEARCH
from tfx_convoy.run.status import WARNING, Restart, Status, newest_status, status_of_term
from tfx_convoy.storage.lease import EXPIRY_SECONDS, RENEW_SECONDS, Lease, await_end

_REPLACED_BY_A_RUN = (
    rundir.JOB,
    rundir.RESULT,
    rundir.DATA,
    rundir.SPLIT_CHECKS,
    rundir.CHECKPOINTS,
    rundir.FITS,
    rundir.BUILD,
    rundir.MODEL,
    rundir.KERAS_FILE,
    rundir.BESIDE_MODEL,
)


class Review(NamedTuple):
    previous: Status
    """It has the checkpoints to resume from."""
    is_done: bool
    continued: JobSpec | None
    """It is the stored job, unless the new one takes its place."""


def review(run: RunDirectory, job: JobSpec, launch_name: str | None = None) -> Review:
    """Raise unless the job may carry on from what the directory holds. Changes nothing."""
    if not run.terms(".claim"):
        _check_unused(run)
    previous = newest_status(run) or Status(total_steps=job.steps)
    saved = previous.saved = rundir.oldest_first([*previous.saved, *run.checkpoints()])
    old_job = run.read_document(rundir.JOB, JobSpec)
    has_progress = bool(saved) or run.exists(rundir.RESULT)
    has_progress |= bool(run.fit_ends())
    if old_job and old_job.run_fn:
        has_progress |= bool(run.kept_by_run_fn())
    changes = identity.differences(run, old_job, job) if old_job else []
    if has_progress:
        _check_same_run(run, old_job, changes)
    if previous.state == "finished" and run.finished_result(job):
        at_step = f" at step {previous.step}" if previous.step else ""
        notice = f"This run had already finished{at_step}."
        is_this_launch = launch_name is not None and previous.launch == launch_name
        if is_this_launch or not (reason := _reason_to_run_again(run, job)):
            previous.notices = [notice, *previous.warnings]
            return Review(previous, is_done=True, continued=old_job)
        previous.notices = [f"{notice} {reason}"]
        if not job.recipe:  # A program's steps count from the top again.
            previous.step, previous.saved = 0, []
    else:
        previous.notices = []
    if run.exists(rundir.CLEANED) and job.recipe:
        raise InputError(
            f"tfx-convoy clean has freed the checkpoints in {run.root}; use a new run directory, "
            "where --base-model can start from this one's model"
        )
    last_step = schedule.known_last_step(job, run) if saved and job.recipe else None
    if last_step and saved[-1].step > last_step:
        raise InputError(schedule.overshoot(run, saved[-1].step, last_step))
    return Review(previous, is_done=False, continued=None if changes else old_job)


def _reason_to_run_again(run: RunDirectory, job: JobSpec) -> str | None:
    if job.script:  # Only the script knows what its data is.
        return "The script runs again, but a fit that is the same as before is not trained again."
    build = run.read_document(rundir.BUILD, Build, replaceable=True)
    if changed := build and build.changed_files():
        return f"But {changed[0]}, which the module has read, has changed since."
    return None


def admit(
    job: JobSpec,
    tell: Callable[[str], None],
    raise_if_stopped: Callable[[], None],
    launch_name: str | None = None,
) -> tuple[RunDirectory | None, Status]:
    """Return the claimed directory and its first status, or None if the job is already done.

    A job that is refused changes nothing. Where any node may lead, all but one are superseded.
    """
    run = RunDirectory(job.run_dir)
    is_election = bool(job.distribution.min_workers)
    last_term = _wait_until_free(run, tell, raise_if_stopped, launch_name, is_election=is_election)
    previous, is_done, continued = review(run, job, launch_name)
    if is_done:
        return None, previous
    status = _carry_over(previous, job, launch_name)
    if not (claimed := _claim(run, last_term + 1, status)):
        raise _has_chief() if is_election else _in_use(run, status_of_term(run, last_term + 1))
    if job.recipe and last_term and not continued:
        deletion.delete_earlier_inputs(claimed)
    if previous.state == "finished" and claimed.finished_result(job):  # It is in doubt now.
        claimed.delete_file(rundir.RESULT)
        claimed.delete_file(rundir.CLEANED)
    if claimed.is_linked(rundir.CHECKPOINTS):
        status.notices.append(
            f"{WARNING}{claimed.url(rundir.CHECKPOINTS)} is a link. Nothing is deleted through "
            "one, so all checkpoints stay. Link the whole run directory instead."
        )
    stored = job.concealed().model_copy(update={"mix_keys": (continued or job).mix_keys})
    claimed.write(rundir.JOB, stored.to_bytes())
    return claimed, status


def _wait_until_free(
    run: RunDirectory,
    tell: Callable[[str], None],
    raise_if_stopped: Callable[[], None],
    launch_name: str | None,
    *,
    is_election: bool,
) -> int:
    """Return the last term once its owner is gone; refuse if it shows a sign of life.

    A platform may start a node's replacement before the node has left, so that one is waited for.
    """

    def newest() -> Lease[Status]:
        term = max(run.terms(".claim"), default=0)
        status = status_of_term(run, term) if term else None
        return Lease(term, status, status is not None and status.has_ended())

    def on_renewal(status: Status | None) -> None:
        is_ours = launch_name and status and status.launch == launch_name
        if is_election and (is_ours or not status):
            raise _has_chief()
        if not is_ours:
            raise _in_use(run, status)

    def on_wait(silence: float) -> None:
        if silence > 2 * RENEW_SECONDS:
            tell(f"The last run here is silent; taking over within {EXPIRY_SECONDS:.0f} s.")
        raise_if_stopped()

    # The nodes of this launch have already missed its chief for their grace time.
    last = newest().note if is_election else None
    is_missed = last and last.launch == launch_name
    return await_end(newest, on_renewal, on_wait, 3 * RENEW_SECONDS if is_missed else None)


def _has_chief() -> SupersededError:
    return SupersededError("another node leads this job")


def _in_use(run: RunDirectory, status: Status | None) -> InputError:
    owner = f" (process {status.owner.pid} on {status.owner.host})" if status else ""
    return InputError(
        f"{run.root} is in use by another run{owner}; "
        "wait for it, stop it, or use another run directory"
    )


def _check_unused(run: RunDirectory) -> None:
    if run.exists(SEARCH):
        raise InputError(f"{run.root} holds a search; name a new or empty folder")
    if run.is_local and run.exists("") and not run.exists("."):
        raise InputError(f"the run directory {run.root} is a file; name a folder")
    taken = [name for name in run.children("") if name in _REPLACED_BY_A_RUN]
    if not run.is_local:  # A hierarchical bucket may have kept a deleted run's empty folders.
        taken = [name for name in taken if run.files(name) or not run.is_folder(name)]
    if taken:
        raise InputError(
            f"{run.root} is not a run directory, and a run would replace its "
            f"{', '.join(taken)}; name a new or empty folder"
        )


def _check_same_run(run: RunDirectory, old_job: JobSpec | None, changes: list[str]) -> None:
    if old_job is None:
        raise InputError(
            f"{run.url(rundir.JOB)} is missing, so nothing shows that the checkpoints there "
            "belong to this job; restore it, or use a new run directory"
        )
    if changes:
        raise InputError(
            "\n  ".join([f"{run.root} holds a run that was made differently:", *changes])
            + "\nGo back to the earlier values, or use a new run directory."
        )


def _carry_over(previous: Status, job: JobSpec, launch_name: str | None) -> Status:
    restarts = list(previous.restart_log)
    is_relaunch = launch_name is not None and previous.launch == launch_name
    is_fault = previous.state != "stopped"
    if previous.state != "finished" and (previous.step or previous.saved or is_relaunch):
        cause = previous.failure.message if previous.failure else "the agent or its machine died"
        restarts.append(Restart(cause=cause.splitlines()[0], step=previous.step))
    return Status(
        total_steps=job.steps or (None if job.recipe else previous.total_steps),
        loop="model_fn" if job.recipe else "fit" if previous.loop == "fit" else None,
        global_batch_size=job.global_batch_size or previous.global_batch_size,
        step=previous.step,
        loss=previous.loss,
        metrics=previous.metrics,
        training_metrics=previous.training_metrics,
        examples_per_second=previous.examples_per_second,
        elapsed_seconds=previous.elapsed_seconds,
        lost_seconds=previous.lost_seconds,
        seconds=previous.seconds,
        rank_seconds=previous.rank_seconds,
        restart_log=restarts,
        saved=previous.saved,
        notices=previous.notices,
        launch=launch_name,
        faults_in_a_row=previous.faults_in_a_row + is_fault if is_relaunch and restarts else 0,
    )


def _claim(run: RunDirectory, term: int, status: Status) -> RunDirectory | None:
    if not run.create(rundir.claim_file(term)):
        return None
    claimed = RunDirectory(run.root, term)
    try:
        claimed.write(rundir.status_file(term), status.to_bytes())
    except ConvoyError:
        # A claim with no status would make the next run wait for it to expire.
        with contextlib.suppress(ConvoyError):
            claimed.delete_file(rundir.claim_file(term))
        raise
    return claimed
