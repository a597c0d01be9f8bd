"""Keeps what building a model needs to know of the data, since the files may go."""

import itertools

import pydantic

from tfx_convoy.config.data_files import Split
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.packed import empty_split
from tfx_convoy.data.sources import tf_example
from tfx_convoy.data.sources.base import ColumnSchema, Wanted
from tfx_convoy.data.sources.registry import source_of
from tfx_convoy.documents import Document, Record
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import mode_for_copy

_SAMPLE_RECORDS = 32


class Sample(Record):
    """A split's first records."""

    model_config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    url: str
    records: list[bytes]


class _Findings(Document):
    model_config = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    column_names: list[str] | None
    columns: dict[str, ColumnSchema] | None = None
    samples: dict[Split, Sample] = pydantic.Field(default_factory=dict)


class Preview:
    """The files are read only for what the run directory does not hold yet."""

    def __init__(self, job: JobSpec) -> None:
        self._job = job
        stored = RunDirectory(job.run_dir).read_document(
            rundir.PREVIEW, _Findings, replaceable=True
        )
        self._is_stored = stored is not None
        first = job.train_files[0].url
        self._found = stored or _Findings(column_names=source_of(first).column_names(first))

    @property
    def has_schema(self) -> bool:
        return self._found.column_names is not None

    def keys(self) -> set[str]:
        names = self._found.column_names
        return tf_example.keys_in_any(self._whole_records()) if names is None else set(names)

    def lists(self) -> set[str]:
        """Return the keys that are a SequenceExample's feature lists."""
        return set() if self.has_schema else tf_example.lists_in(self._whole_records())

    def _whole_records(self) -> list[bytes]:
        return self.sample("train", {}).records

    def columns(self) -> dict[str, ColumnSchema]:
        """Return the columns, if the files have a schema."""
        if self._found.columns is None:
            urls = [file.url for files in self._job.splits.values() for file in files]
            self._found.columns = source_of(urls[0]).columns(urls)
        return self._found.columns or {}

    def sample(self, split: Split, wanted: Wanted) -> Sample:
        files, samples = self._job.splits[split], self._found.samples
        for url in () if split in samples else (file.url for file in files):
            stream = itertools.chain.from_iterable(source_of(url).read(url, wanted, len))
            if records := list(itertools.islice(stream, _SAMPLE_RECORDS)):
                samples[split] = Sample(url=url, records=records)
                break
        if split not in samples:
            raise empty_split(split, files)
        return samples[split]

    def store(self, run: RunDirectory) -> None:
        if not self._is_stored:
            mode = mode_for_copy([each.url for each in self._found.samples.values()], run.root)
            run.with_mode(mode).write(rundir.PREVIEW, self._found.to_bytes())
