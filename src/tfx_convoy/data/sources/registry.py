"""Finds the source that reads a run's files."""

import itertools

from tfx_convoy.config.spec import DataFile, Split
from tfx_convoy.data.packed import empty_split
from tfx_convoy.data.sources.base import RecordSource
from tfx_convoy.data.sources.tf_example import TfExamples

SOURCES: list[RecordSource] = [TfExamples()]
"""Asked in this order. The last claims every file."""

_SAMPLE_RECORDS = 32


def source_of(files: list[DataFile]) -> RecordSource:
    """The first file decides. One of another kind is refused when it is read."""
    return next(source for source in SOURCES if source.claims(files[0].url))


def first_records(
    source: RecordSource, files: list[DataFile], split: Split = "train"
) -> tuple[list[bytes], str]:
    """A few records, and their file."""
    for file in files:
        if records := list(itertools.islice(source.read(file.url), _SAMPLE_RECORDS)):
            return records, file.url
    raise empty_split(split, files)
