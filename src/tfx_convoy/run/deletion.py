"""Deletes from a run directory what a run has written, and leaves what people have put there.

It lists the names that we write in each folder. Files whose names a program chooses are in a
ledger, a result or a push's record.
"""

from tfx_convoy.errors import InputError
from tfx_convoy.run import ledger, rundir
from tfx_convoy.run.rundir import IN_CHECKPOINT, IN_PACK, RunDirectory
from tfx_convoy.storage import HIDDEN

_CHECKPOINT = rf"step-\d+-term-\d+-attempt-\d+/({IN_CHECKPOINT})"
_FIT_END = rf"\d{{6,}}/{rundir.CHECKPOINTS}/{_CHECKPOINT}"
_PATTERNS = {
    rundir.CHECKPOINTS: _CHECKPOINT,
    rundir.FITS: (
        rf"{_FIT_END}|\d{{6,}}/(reading\.json|data-has-state)|(files|made)/[0-9a-f]{{32}}"
        r"|(start|machine)\.json"
    ),
    rundir.SET_ASIDE: f"{rundir.CHECKPOINTS}/{_CHECKPOINT}|{rundir.FITS}/{_FIT_END}",
    rundir.DATA: (
        rf"preview\.json|(train|eval)/\d{{5,}}/({IN_PACK})|beam-[0-9a-f]{{8}}/[0-9a-f]{{40}}"
    ),
    rundir.SPLIT_CHECKS: r"(\d+|fit-[0-9a-f-]+)\.json",
    rundir.HANDOVER: rf"term-\d+-attempt-\d+/({IN_CHECKPOINT})",
    rundir.LOGS: r"(term-\d+|launch-\d+|slurm-convoy)-[\w-]+\.(log|jsonl)(\.from-\d+)?",
    rundir.LAUNCHES: r"\d{6,}/(claim|stop|(launch|chief|end)\.json)",
    rundir.TERMS: r"\d{6,}\.(json|claim)",
    HIDDEN: r"lock/\d+|ledger\.json",
}
"""We write these names, in each folder."""
_FOR_TRAINING = (rundir.CHECKPOINTS, rundir.FITS, rundir.SET_ASIDE, rundir.DATA)
_AT_THE_TOP = (rundir.BUILD, rundir.TRACKING, rundir.PUBLISHED, rundir.CLEANED, rundir.JOB)


def delete_own(run: RunDirectory, folder: str) -> None:
    run.delete_like(folder, _PATTERNS[folder])


def training_files(run: RunDirectory) -> set[str]:
    """Return those that only more training would need."""
    found = {name for name in ledger.written_files(run) if name.startswith(f"{rundir.WORK}/")}
    for folder in _FOR_TRAINING:
        found |= {f"{folder}/{name}" for name in run.files_like(folder, _PATTERNS[folder])}
    return {name for name in found if not run.is_linked(name)}


def delete_earlier_inputs(run: RunDirectory) -> None:
    """Delete what a job with no progress has made of its data and code, for another job's sake."""
    for folder in (rundir.DATA, rundir.SPLIT_CHECKS):
        delete_own(run, folder)
        if left := run.files_like(folder, _PATTERNS[folder]):
            raise InputError(
                f"{run.url(folder)}/{min(left)} is of an earlier job, and is not deleted since it "
                "lies behind a link; remove the link, or use a new run directory"
            )


def delete_run(run: RunDirectory) -> None:
    """Go in an order that leaves, if it is cut short, a folder that a later run accepts."""
    run.delete_like(rundir.TERMS, r"\d{6,}\.json")
    run.delete_files("", training_files(run))
    run.withdraw_model()
    run.delete_files("", ledger.written_files(run))
    for folder in _PATTERNS:
        if folder == rundir.TERMS:  # Its claims show that the rest is a run's.
            run.delete_files("", _AT_THE_TOP)
        delete_own(run, folder)
    run.delete_unfinished()
    run.delete_empty_folders()
