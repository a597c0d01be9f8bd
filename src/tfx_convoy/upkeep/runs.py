"""Run directories and searches. An old one loses what only more training would need."""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.packing.cache import Cache
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run import deletion, rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import SEARCH, read_search
from tfx_convoy.run.status import newest_status
from tfx_convoy.upkeep.rule import Rule, Sizes, Spared, Waste, size_below


class Run(NamedTuple):
    folder: RunDirectory
    job: JobSpec
    state: str
    time: float
    parts: list[RunDirectory]
    """Itself, or a search's trials."""


def find_runs(sizes: Sizes) -> list[Run]:
    marked = (url for url in sizes if posixpath.basename(url) in (SEARCH, rundir.JOB))
    runs: list[Run] = []
    for folder in sorted({*map(posixpath.dirname, marked)}):  # A search comes before its trials.
        if not any(folder.startswith(f"{run.folder.root}/") for run in runs):
            with contextlib.suppress(ConvoyError):  # Another program may have a file of that name.
                runs += _run_in(RunDirectory(folder))
    return runs


def _run_in(folder: RunDirectory) -> Iterator[Run]:
    if search := read_search(folder):
        names = [trial.folder for trial in search.trials if not folder.is_linked(trial.folder)]
        trials = [RunDirectory(folder.url(name)) for name in names]
        last = max((each.updated_at for each in map(newest_status, trials) if each), default=0)
        yield Run(folder, search.job, search.state, last, trials)
    elif (status := newest_status(folder)) and (job := folder.read_document(rundir.JOB, JobSpec)):
        yield Run(folder, job, status.state, status.updated_at, [folder])


def judge_runs(runs: list[Run], sizes: Sizes, rule: Rule) -> Iterator[Waste | Spared]:
    for run in runs:
        if run.state != "finished":
            yield Spared(run.folder.root, "it has not finished, and can be resumed")
    for run in rule.old_among((r for r in runs if r.state == "finished"), lambda run: run.time):
        files = (part.url(name) for part in run.parts for name in deletion.training_files(part))
        if size := sum(sizes.get(url, 0) for url in files):
            yield Waste(
                "checkpoints and data", run.folder.root, size, functools.partial(_free, run)
            )


def _free(run: Run) -> bool:
    """The mark comes first. From then on no job is admitted that would train further."""
    for part in run.parts:
        part.write(rundir.CLEANED, b"")
    if [(now.state, now.time) for now in _run_in(run.folder)] != [(run.state, run.time)]:
        for part in run.parts:
            part.delete_file(rundir.CLEANED)
        return False
    for part in run.parts:
        part.delete_files("", deletion.training_files(part))
    return True


def judge_caches(sizes: Sizes, rule: Rule) -> Iterator[Waste]:
    for cache in map(Cache, Cache.places_among(sizes)):
        for entry, uses in cache.unused_since(rule.limit):
            evict = functools.partial(entry.evict, uses)
            yield Waste("packed data", entry.url, size_below(sizes, entry.url), evict)
