"""Reads from ML Metadata what a pipeline's newest run evaluated and pushed."""

import collections
import itertools

from ml_metadata.proto import metadata_store_pb2
from ml_metadata.proto.metadata_store_pb2 import Artifact
from tfx import v1 as tfx
from tfx.orchestration import metadata

from tfx_convoy.components.evaluator.results import overall_metrics
from tfx_convoy.errors import NotBlessedError
from tfx_convoy.pipelines import refusal
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report, terminal, wording

_Outputs = dict[str, dict[int, Artifact]]
"""It has a run's artifacts by type name and by execution, since a run may train several models."""


def report_outcome(pipeline: tfx.dsl.Pipeline) -> None:
    """Raise `NotBlessedError` if ServingCheck or Evaluator refused the model."""
    outputs = _newest_outputs(pipeline)
    _raise_if_unservable(outputs)
    rows = [
        ("Evaluator", wording.metrics_line(overall_metrics(evaluation.uri)))
        for evaluation in outputs["ModelEvaluation"].values()
    ]
    for model_run in outputs["ModelRun"].values():
        rows.append(("TensorBoard", model_run.uri))
        if Store(model_run.uri).exists(report.REPORT):
            rows.append(("report", f"{model_run.uri}/{report.REPORT}"))
    for push in outputs["PushedModel"].values():
        if "pushed_destination" in push.custom_properties:
            rows.append(("pushed to", push.custom_properties["pushed_destination"].string_value))
    refused = [key for key, each in outputs["ModelBlessing"].items() if not _is_blessed(each)]
    is_blessed = outputs["ModelBlessing"] and not refused
    title = "The model is blessed." if is_blessed else "The pipeline has finished."
    terminal.console().print(f"{title}\n{wording.aligned(rows)}".rstrip())
    for key, blessing in outputs["ModelBlessing"].items():
        if key not in refused and (table := refusal.gate_lines(blessing.uri)):
            terminal.console().print(f"The gate found it no worse:\n{table}")
    for key in (key for key in refused if key in outputs["ModelEvaluation"]):
        blessing, evaluation = outputs["ModelBlessing"][key], outputs["ModelEvaluation"][key]
        table = refusal.gate_lines(blessing.uri) or refusal.explain(evaluation.uri)
        raise NotBlessedError(f"Evaluator refused the model, so it was not pushed:\n{table}")


def newest_artifacts(pipeline: tfx.dsl.Pipeline) -> list[tuple[str, Artifact]]:
    """Return each with its type's name, in the order of their making."""
    outputs = _newest_outputs(pipeline)
    made = [(number, kind, each) for kind in outputs for number, each in outputs[kind].items()]
    return [(kind, each) for _, kind, each in sorted(made, key=lambda item: item[:2])]


def raise_if_unservable(pipeline: tfx.dsl.Pipeline) -> None:
    """Such a model tends to crash Evaluator, whose error says less than the check's reason."""
    _raise_if_unservable(_newest_outputs(pipeline))


def _is_blessed(blessing: Artifact) -> bool:
    return bool(blessing.custom_properties["blessed"].int_value)


def _raise_if_unservable(outputs: _Outputs) -> None:
    for blessing in itertools.filterfalse(_is_blessed, outputs["InfraBlessing"].values()):
        reasons = blessing.custom_properties["refusals"].string_value.splitlines()
        title = "TF Serving could not run the model, so it was not pushed:"
        raise NotBlessedError("\n  ".join([title, *(reasons or [f"see {blessing.uri}"])]))


def _newest_outputs(pipeline: tfx.dsl.Pipeline) -> _Outputs:
    with metadata.Metadata(pipeline.metadata_connection_config) as connection:
        store = connection.store
        run = max(store.get_contexts_by_type("pipeline_run"), key=lambda context: context.id)
        executions = [execution.id for execution in store.get_executions_by_context(run.id)]
        events = store.get_events_by_execution_ids(executions)
        makers = {
            event.artifact_id: event.execution_id
            for event in events
            if event.type == metadata_store_pb2.Event.OUTPUT
        }
        type_names = {kind.id: kind.name for kind in store.get_artifact_types()}
        outputs: _Outputs = collections.defaultdict(dict)
        for artifact in store.get_artifacts_by_id(list(makers)):
            if artifact.state == artifact.LIVE:
                outputs[type_names[artifact.type_id]][makers[artifact.id]] = artifact
        return outputs
