"""What a pipeline's newest run evaluated and pushed, as ML Metadata has it."""

from typing import Any

from ml_metadata.proto import metadata_store_pb2
from tfx import v1 as tfx
from tfx.orchestration import metadata

from tfx_convoy.errors import NotBlessedError
from tfx_convoy.pipelines import refusal
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report, terminal, wording


def report_outcome(pipeline: tfx.dsl.Pipeline) -> None:
    """Raises `NotBlessedError` if ServingCheck or Evaluator refused the model."""
    outputs = _newest_outputs(pipeline)
    _raise_if_unservable(outputs)
    rows = []
    if evaluation := outputs.get("ModelEvaluation"):
        rows.append(("Evaluator", wording.metrics_line(refusal.overall_metrics(evaluation.uri))))
    if model_run := outputs.get("ModelRun"):
        rows.append(("TensorBoard", model_run.uri))
        if Store(model_run.uri).exists(report.REPORT):
            rows.append(("report", f"{model_run.uri}/{report.REPORT}"))
    if (push := outputs.get("PushedModel")) and "pushed_destination" in push.custom_properties:
        rows.append(("pushed to", push.custom_properties["pushed_destination"].string_value))
    blessing = outputs.get("ModelBlessing")
    blessed = blessing and blessing.custom_properties["blessed"].int_value
    title = "The model is blessed." if blessed else "The pipeline has finished."
    terminal.console().print(f"{title}\n{wording.aligned(rows)}".rstrip())
    if blessing and evaluation and not blessed:
        table = refusal.explain(evaluation.uri)
        raise NotBlessedError(f"Evaluator refused the model, so it was not pushed:\n{table}")


def raise_if_unservable(pipeline: tfx.dsl.Pipeline) -> None:
    """Such a model tends to crash Evaluator, whose error says less than the check's reason."""
    _raise_if_unservable(_newest_outputs(pipeline))


def _raise_if_unservable(outputs: dict[str, Any]) -> None:
    blessing = outputs.get("InfraBlessing")
    if blessing and not blessing.custom_properties["blessed"].int_value:
        reasons = blessing.custom_properties["refusals"].string_value.splitlines()
        title = "TF Serving could not run the model, so it was not pushed:"
        raise NotBlessedError("\n  ".join([title, *(reasons or [f"see {blessing.uri}"])]))


def _newest_outputs(pipeline: tfx.dsl.Pipeline) -> dict[str, Any]:
    """The run's artifacts, by type name."""
    with metadata.Metadata(pipeline.metadata_connection_config) as connection:
        store = connection.store
        run = max(store.get_contexts_by_type("pipeline_run"), key=lambda context: context.id)
        executions = [execution.id for execution in store.get_executions_by_context(run.id)]
        events = store.get_events_by_execution_ids(executions)
        made = [e.artifact_id for e in events if e.type == metadata_store_pb2.Event.OUTPUT]
        type_names = {kind.id: kind.name for kind in store.get_artifact_types()}
        artifacts = store.get_artifacts_by_id(made)
        return {type_names[a.type_id]: a for a in artifacts if a.state == a.LIVE}
