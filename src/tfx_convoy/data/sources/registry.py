"""Finds the source that reads a file."""

from tfx_convoy.data.sources.base import RecordSource
from tfx_convoy.data.sources.parquet import Parquet
from tfx_convoy.data.sources.tfrecord import TfRecords

SOURCES: list[RecordSource] = [Parquet(), TfRecords()]
"""Asked in this order. The last claims every file."""


def source_of(url: str) -> RecordSource:
    return next(source for source in SOURCES if source.claims(url))
