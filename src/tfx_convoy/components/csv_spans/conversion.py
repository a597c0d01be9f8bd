"""Writes one file's rows as tf.Examples, each into the folder that its part is bound for."""

import collections
import contextlib
import gzip
from collections.abc import Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tfx_convoy.data.sources.tfrecord import framed
from tfx_convoy.data.tables.cells import Column
from tfx_convoy.data.tables.hashes import Hashes, parts_of, row_hashes
from tfx_convoy.data.tables.options import CsvFormat, DecimalMark
from tfx_convoy.data.tables.splits import Part, Splitter
from tfx_convoy.data.tables.survey import KEPT_HASHES, FileSurvey, open_table
from tfx_convoy.documents import Record
from tfx_convoy.gate.manifest import Shard
from tfx_convoy.storage import Store

_NO_SPLIT = "kept-back"
_REPEATS_BY_NATURE = 0.2


class NewRows(Record):
    """Tells the rows of the newest span that stand in no older one."""

    highest: int | None
    """Above this hash the surveys cannot tell, and such rows are passed over."""
    copies: set[int]

    @classmethod
    def among(cls, newest: Sequence[FileSurvey], older: Sequence[FileSurvey]) -> "NewRows":
        cut = [each.least_hashes[-1] for each in (*newest, *older) if each.rows > KEPT_HASHES]
        hashes = [digest for survey in newest for digest in survey.least_hashes]
        copies = {digest for survey in older for digest in survey.least_hashes} & set(hashes)
        # Where a table has few different rows, an equal one is a new case and no copy.
        repeats = len(set(hashes)) < (1 - _REPEATS_BY_NATURE) * len(hashes)
        return cls(highest=min(cut, default=None), copies=set() if repeats else copies)

    def includes(self, hashes: Hashes) -> NDArray[np.bool_]:
        is_known = hashes <= (self.highest or hashes.max())
        return is_known & ~np.isin(hashes, np.fromiter(self.copies, np.int64))


class Conversion(Record):
    url: str
    span: str
    number: int
    output: str
    layout: CsvFormat
    marks: dict[str, DecimalMark]
    columns: dict[str, Column]
    splitter: Splitter
    splits: dict[Part, str | None]
    """A part with None is kept for the gate alone, and one that is not listed is dropped."""
    only: NewRows | None = None


class Converted(Record):
    shards: list[Shard] = Field(default_factory=list)


def convert(task: str) -> str:
    """Carry out a `Conversion`, and return a `Converted`.

    Both are JSON, since Beam carries them.
    """
    job = Conversion.model_validate_json(task)
    output, counts = Store(job.output), collections.Counter[Part]()
    streams: dict[Part, IO[bytes] | gzip.GzipFile] = {}

    def path_of(part: Part) -> str:
        folder = f"Split-{split}" if (split := job.splits[part]) else _NO_SPLIT
        return f"{folder}/data_tfrecord-{job.number:05}-{part}.gz"

    with contextlib.ExitStack() as stack:
        for block, examples in open_table(job.url, job.layout, job.marks).examples(job.columns):
            parts = parts_of(job.splitter, block, hashes := row_hashes(block), job.columns)
            is_wanted = job.only.includes(hashes) if job.only else True
            for part in job.splits:
                if not (rows := np.flatnonzero((parts == part) & is_wanted).tolist()):
                    continue
                if part not in streams:
                    raw = stack.enter_context(output.writer(path_of(part)))
                    streams[part] = stack.enter_context(gzip.GzipFile("", "wb", 1, raw, mtime=0))
                streams[part].write(b"".join([framed(examples[row]) for row in rows]))
                counts[part] += len(rows)
    shards = [
        Shard(span=job.span, part=part, split=job.splits[part], path=path_of(part), rows=rows)
        for part, rows in sorted(counts.items())
    ]
    return Converted(shards=shards).model_dump_json()
