"""Scores each file in a task of Beam's. Examples go to the stock executor."""

import hashlib
import json

import apache_beam as beam
from tfx.components.bulk_inferrer import executor as stock
from tfx.components.util import model_utils
from tfx.proto import bulk_inferrer_pb2
from tfx.types import artifact_utils
from tfx.utils import path_utils, proto_utils

from tfx_convoy.components.shared import (
    Artifacts,
    LookingDriver,
    Properties,
    options_in,
    without_absent,
)
from tfx_convoy.config.options import Name
from tfx_convoy.data.tables.options import CsvFormat, without_default_marks
from tfx_convoy.documents import Document, Record, Settings
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.batch.local import loaded
from tfx_convoy.serving.batch.output import Format, write_rows
from tfx_convoy.serving.protocol.client import ModelSpec
from tfx_convoy.serving.rows import files_of_rows, rows_in
from tfx_convoy.serving.scoring import score
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal

_OUTCOMES = "_outcomes"


class ScoringOptions(Settings, Document):
    migrations = (without_default_marks,)

    keys: list[Name]
    output_format: Format
    csv_format: CsvFormat


class _Task(Record):
    source: str
    target: str
    model: str
    signature: str
    options: ScoringOptions


class _Outcome(Record):
    """An error travels as data, since Beam would retry it and bury it in its own."""

    rows: int = 0
    warnings: list[str]
    problem: str | None = None


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: Properties) -> str:
        files = files_of_rows(data) if (data := exec_properties.get("data")) else []
        return hashlib.sha256(json.dumps([f.model_dump() for f in files]).encode()).hexdigest()


class Executor(stock.Executor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        inputs, say = without_absent(input_dict), terminal.console().print
        if "model" not in inputs:
            say("No model has been pushed yet, so nothing is scored.")
        elif not all(map(model_utils.is_model_blessed, inputs.get("model_blessing", []))):
            say("The model is not blessed, so nothing is scored.")
        elif not exec_properties.get("data"):
            super().Do(inputs, output_dict, exec_properties)
        else:
            result = artifact_utils.get_single_instance(output_dict["inference_result"])
            outcomes = self._run(_tasks(inputs, exec_properties, result.uri), Store(result.uri))
            result.set_int_custom_property("rows", rows := sum(each.rows for each in outcomes))
            for text in dict.fromkeys(text for each in outcomes for text in each.warnings):
                say(text)
            say(f"Scored {rows:,} rows into {result.uri}")

    def _run(self, tasks: list[_Task], output: Store) -> list[_Outcome]:
        with self._make_beam_pipeline() as pipeline:
            texts = pipeline | beam.Create([task.model_dump_json() for task in tasks])
            texts | beam.Map(_score_file) | beam.io.WriteToText(output.url(f"{_OUTCOMES}/part"))
        parts = (output.read(f"{_OUTCOMES}/{name}") for name in output.files(_OUTCOMES))
        found = [_Outcome.model_validate_json(line) for part in parts for line in part.splitlines()]
        output.delete_folder(_OUTCOMES)
        if problems := sorted(each.problem for each in found if each.problem):
            raise InputError(problems[0])
        return found


def _tasks(inputs: Artifacts, exec_properties: Properties, folder: str) -> list[_Task]:
    options, spec = options_in(exec_properties, ScoringOptions), bulk_inferrer_pb2.ModelSpec()
    proto_utils.json_to_proto(exec_properties["model_spec"], spec)
    if len(spec.model_signature_name) > 1 or set(spec.tag) - {"serve"}:
        raise InputError("files are scored by one signature, with the tag serve; change model_spec")
    model = artifact_utils.get_single_instance(inputs["model"])
    return [
        _Task(
            source=file.url,
            target=f"{folder}/part-{number:05d}.{options.output_format}",
            model=path_utils.serving_model_path(model.uri, path_utils.is_old_model_artifact(model)),
            signature=next(iter(spec.model_signature_name), DEFAULT_SIGNATURE),
            options=options,
        )
        for number, file in enumerate(files_of_rows(exec_properties["data"]))
    ]


def _score_file(text: str) -> str:
    task, outcome = _Task.model_validate_json(text), _Outcome(warnings=[])
    try:
        rows = rows_in(task.source, task.options.csv_format, task.options.keys)
        with loaded(task.model) as model:
            scored = score(model, ModelSpec(""), task.signature, rows, outcome.warnings.append)
            outcome.rows = write_rows(task.target, scored, [task.source])
        if not outcome.rows:  # A file of no bytes is no Parquet file.
            Store(task.target).delete_file("")
    except InputError as error:
        outcome.problem = str(error)
    return outcome.model_dump_json()
