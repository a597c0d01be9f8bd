"""Reads the files twice: once to check them and learn their columns, and once to convert them."""

import hashlib
from collections.abc import Iterator
from typing import Annotated, Any

import apache_beam as beam
from pydantic import Field
from tfx.components.util import examples_utils
from tfx.dsl.components.base import base_beam_executor
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils

from tfx_convoy.components import lineage
from tfx_convoy.components.shared import (
    FOUND_KEY,
    Artifacts,
    LookingDriver,
    options_in,
)
from tfx_convoy.data.tables.cells import EVAL_ONE_IN, Column, is_for_eval
from tfx_convoy.data.tables.drift import check_drift
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.spans import Window, find_window
from tfx_convoy.data.tables.survey import Survey, columns_of, open_table, sample_of, survey_file
from tfx_convoy.documents import Document, Settings, unchanged
from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal

FINGERPRINT = "input_fingerprint"
_SPLITS = ("train", "eval")
_SURVEYS = "surveys"


class DataOptions(Settings, Document):
    migrations = (unchanged, unchanged)  # 2 has dates, and 3 the size of the eval split

    spans: Spans | None
    csv_format: CsvFormat
    eval_one_in: Annotated[int, Field(ge=2, strict=True)] = EVAL_ONE_IN


class _Finding(Document):
    """An error travels as data, since Beam would retry it and bury it in its own."""

    url: str
    survey: Survey | None = None
    problem: str | None = None


def fingerprint(window: Window) -> str:
    return hashlib.sha256(window.model_dump_json(exclude={"before"}).encode()).hexdigest()


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: dict[str, Any]) -> str:
        spans = options_in(exec_properties, DataOptions).spans
        return fingerprint(find_window(exec_properties["input_base"], spans))


class Executor(base_beam_executor.BaseBeamExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        options = options_in(exec_properties, DataOptions)
        window = find_window(exec_properties["input_base"], options.spans)
        if exec_properties.get(FOUND_KEY, fingerprint(window)) != fingerprint(window):
            raise InputError("the data changed as the run began; run it again once that is over")
        examples = artifact_utils.get_single_instance(output_dict["examples"])
        surveys = self._survey(window, options.csv_format, Store(examples.uri))
        by_span = {
            span.name: [surveys[file.url] for file in span.files] for span in window.compared
        }
        read = [survey for span in window.spans for survey in by_span[span.name]]
        # An accepted span may have other columns than the one before it.
        starts_anew = options.spans and window.spans[0].name in options.spans.accepted
        alike = read if starts_anew else list(surveys.values())
        columns = columns_of(alike, options.csv_format, lasting=bool(options.spans))
        if options.spans:
            compared = window.spans if starts_anew else window.compared
            samples = {span.name: sample_of(by_span[span.name], columns) for span in compared}
            check_drift(samples, columns, options.spans, options.csv_format.decimal)
            names = ", ".join(span.name for span in window.spans)
            examples.set_string_custom_property(lineage.SPANS, names)
            terminal.console().print(f"Spans {names}: {sum(s.rows for s in read):,} rows")

        examples.split_names = artifact_utils.encode_split_names(list(_SPLITS))
        self._convert([survey.url for survey in read], columns, options, examples)
        examples_utils.set_payload_format(examples, example_gen_pb2.FORMAT_TF_EXAMPLE)
        examples_utils.set_file_format(examples, "tfrecords_gzip")
        examples.set_string_custom_property(FINGERPRINT, fingerprint(window))

    def _survey(self, window: Window, layout: CsvFormat, output: Store) -> dict[str, Survey]:
        urls = [file.url for span in window.compared for file in span.files]
        with self._make_beam_pipeline() as pipeline:
            findings = pipeline | beam.Create(urls) | beam.Map(_finding, layout.model_dump_json())
            findings | beam.io.WriteToText(output.url(f"{_SURVEYS}/part"))
        parts = (output.read(f"{_SURVEYS}/{name}") for name in output.files(_SURVEYS))
        found = [_Finding.model_validate_json(line) for part in parts for line in part.splitlines()]
        output.delete_folder(_SURVEYS)
        found.sort(key=lambda finding: urls.index(finding.url))
        if problem := next((finding.problem for finding in found if finding.problem), None):
            raise InputError(problem)
        return {finding.url: finding.survey for finding in found if finding.survey}

    def _convert(
        self, urls: list[str], columns: dict[str, Column], options: DataOptions, examples: Any
    ) -> None:
        plain = {key: column.model_dump() for key, column in columns.items()}
        convert = beam.FlatMap(_examples, plain, options.model_dump_json())
        with self._make_beam_pipeline() as pipeline:
            splits = pipeline | beam.Create(urls) | convert.with_outputs(*_SPLITS)
            for split in _SPLITS:
                prefix = f"{artifact_utils.get_split_uri([examples], split)}/data_tfrecord"
                splits[split] | split >> beam.io.WriteToTFRecord(prefix, file_name_suffix=".gz")


def _finding(url: str, layout: str) -> str:
    try:
        finding = _Finding(url=url, survey=survey_file(url, CsvFormat.model_validate_json(layout)))
    except InputError as error:
        finding = _Finding(url=url, problem=str(error))
    return finding.model_dump_json()


def _examples(url: str, columns: dict[str, dict[str, Any]], options_text: str) -> Iterator[Any]:
    options = DataOptions.model_validate_json(options_text)
    parsed = {key: Column(**column) for key, column in columns.items()}
    for digest, example in open_table(url, options.csv_format).examples(parsed):
        yield beam.pvalue.TaggedOutput(_SPLITS[is_for_eval(digest, options.eval_one_in)], example)
