"""Notes in a night's record what its components have made, here and in a compiled pipeline."""

import posixpath
from collections.abc import Iterable

from ml_metadata.proto import metadata_store_pb2

from tfx_convoy.components import lineage
from tfx_convoy.components.csv_spans.executor import Executor as CsvSpansExecutor
from tfx_convoy.components.data_gate.executor import Executor as DataGateExecutor
from tfx_convoy.components.evaluator.results import overall_metrics
from tfx_convoy.components.logbook.executor import reason_to_rest
from tfx_convoy.components.schema_check.executor import Executor as SchemaCheckExecutor
from tfx_convoy.components.shared import Properties
from tfx_convoy.errors import InputError, NotBlessedError
from tfx_convoy.gate.verdict import VERDICT, Verdict
from tfx_convoy.nights.record import Night, Nights
from tfx_convoy.pipelines import refusal
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report

_CHECK_THE_DATA = (CsvSpansExecutor, DataGateExecutor, SchemaCheckExecutor)


def rests(logbook_properties: Properties, night: Night) -> bool:
    """Tell whether the Logbook shows that nothing is new. Raise if data is missing or overdue."""
    try:
        reason = reason_to_rest(logbook_properties)
    except InputError as error:
        note_error(night, error, CsvSpansExecutor)
        raise
    if reason:
        night.outcome, night.reason = "nothing new", reason
    return bool(reason)


def note_artifacts(
    night: Night, nights: Nights, artifacts: Iterable[tuple[str, metadata_store_pb2.Artifact]]
) -> None:
    """Each is its type's name and its record in ML Metadata, in the order of their making."""
    evaluation = None
    for kind, artifact in sorted(artifacts, key=lambda each: each[0] != "ModelEvaluation"):
        texts = {name: each.string_value for name, each in artifact.custom_properties.items()}
        is_refused = "blessed" in texts and not artifact.custom_properties["blessed"].int_value
        folder = Store(artifact.uri)
        if kind == "Examples" and texts.get(lineage.SPANS):
            night.spans = texts[lineage.SPANS].split(", ")
        elif kind == "Model" and texts.get("pushed_version"):
            night.baseline = int(texts["pushed_version"])
        elif kind == "ModelRun" and folder.exists(report.REPORT):
            nights.store.copy_from(folder, report.REPORT, night.report)
            night.has_report = True
        elif kind == "ModelEvaluation":
            evaluation, night.metrics = artifact.uri, overall_metrics(artifact.uri)
        elif kind == "ModelBlessing":
            verdict = folder.read_document(VERDICT, Verdict)
            night.verdict = verdict and verdict.model_copy(update={"exposure": None})
            if is_refused and (evaluation or night.outcome != "refused"):
                table = (
                    refusal.explain(evaluation) if evaluation else "Evaluator refused the model."
                )
                night.outcome = "refused"
                night.reason = " ".join(verdict.refusals) if verdict and verdict.refusals else table
        elif kind == "InfraBlessing" and is_refused:
            night.outcome = "refused"
            night.reason = f"TF Serving could not run the model: {texts.get('refusals', '')}"
        elif kind == "PushedModel" and texts.get("pushed_destination"):
            _note_push(night, nights, texts["pushed_destination"])


def _note_push(night: Night, nights: Nights, destination: str) -> None:
    folder, number = posixpath.split(destination.rstrip("/"))
    version = int(number) if number.isdecimal() else None
    if version and any(each.version == version and each.ended for each in nights.all()):
        night.outcome, night.reason = "nothing new", f"The model is version {version} already."
    else:
        night.outcome, night.reason = "pushed", f"The model is {destination}."
        if version:
            night.version, night.serving_dir = version, folder
            night.reason = f"Version {version} was pushed."


def note_error(night: Night, error: BaseException, executor: type | None) -> None:
    """`executor` is that of the component which has raised it."""
    if night.outcome == "refused":
        return  # Such a model may well crash the next component, whose error says less.
    is_data = isinstance(error, InputError) and executor and issubclass(executor, _CHECK_THE_DATA)
    night.outcome = "refused" if isinstance(error, NotBlessedError) else "failed"
    night.outcome = "bad data" if is_data else night.outcome
    night.reason = str(error).strip()[-4000:] or "It was stopped."


def note_success(night: Night) -> None:
    """Note that the last component has succeeded."""
    if night.outcome == "running":
        night.outcome, night.reason = (
            "nothing new",
            "The pipeline has finished, and pushed nothing.",
        )
