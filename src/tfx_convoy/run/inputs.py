"""A job's data files. Those that a run has packed need not be there for it to resume."""

import contextlib

from tfx_convoy.config.data_files import DataFile, Split, find_data_files
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory


def files_for(run_dir: str, patterns: dict[Split, list[str]]) -> dict[Split, list[DataFile]]:
    begun = _begun_job(run_dir)
    return {
        split: _files(split, some, begun.splits[split] if begun else [])
        for split, some in patterns.items()
    }


def _begun_job(run_dir: str) -> JobSpec | None:
    with contextlib.suppress(ConvoyError):  # Admission says what is wrong with the directory.
        run = RunDirectory(run_dir)
        if run.exists(rundir.PREVIEW) and run.checkpoints():
            return run.read_document(rundir.JOB, JobSpec)
    return None


def _files(split: Split, patterns: list[str], before: list[DataFile]) -> list[DataFile]:
    named = [[file.is_named_by(pattern) for pattern in patterns] for file in before]
    if not (before and all(map(any, named)) and all(map(any, zip(*named, strict=True)))):
        return find_data_files(split, patterns)
    there = [pattern for pattern in patterns if DataFile.matching(pattern)]
    found = {file.url: file for file in find_data_files(split, there)}
    if found.keys() <= {file.url for file in before}:
        return [found.get(file.url, file) for file in before]
    return list(found.values())
