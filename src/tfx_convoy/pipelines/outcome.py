"""What a pipeline's newest run evaluated and pushed, as ML Metadata has it."""

from typing import Any

import tensorflow_model_analysis as tfma
from ml_metadata.proto import metadata_store_pb2
from tfx import v1 as tfx
from tfx.orchestration import metadata

from tfx_convoy.core.errors import NotBlessedError
from tfx_convoy.core.rundir import Metrics
from tfx_convoy.supervisor import terminal, wording


def report_outcome(pipeline: tfx.dsl.Pipeline) -> None:
    """Raises `NotBlessedError` if Evaluator refused the model."""
    outputs = _newest_outputs(pipeline)
    rows = []
    if evaluation := outputs.get("ModelEvaluation"):
        rows.append(("Evaluator", wording.metrics_line(_overall_metrics(evaluation.uri))))
    if model_run := outputs.get("ModelRun"):
        rows.append(("TensorBoard", model_run.uri))
    if (push := outputs.get("PushedModel")) and "pushed_destination" in push.custom_properties:
        rows.append(("pushed to", push.custom_properties["pushed_destination"].string_value))
    blessing = outputs.get("ModelBlessing")
    blessed = blessing and blessing.custom_properties["blessed"].int_value
    title = "The model is blessed." if blessed else "The pipeline has finished."
    terminal.console().print(f"{title}\n{wording.aligned(rows)}".rstrip())
    if blessing and evaluation and not blessed:
        raise NotBlessedError(
            f"Evaluator refused the model, so it was not pushed: {_failures(evaluation.uri)}"
        )


def _newest_outputs(pipeline: tfx.dsl.Pipeline) -> dict[str, Any]:
    """The run's artifacts, by type name."""
    with metadata.Metadata(pipeline.metadata_connection_config) as connection:
        store = connection.store
        run = max(store.get_contexts_by_type("pipeline_run"), key=lambda context: context.id)
        executions = [execution.id for execution in store.get_executions_by_context(run.id)]
        events = store.get_events_by_execution_ids(executions)
        made = [e.artifact_id for e in events if e.type == metadata_store_pb2.Event.OUTPUT]
        type_names = {kind.id: kind.name for kind in store.get_artifact_types()}
        return {type_names[a.type_id]: a for a in store.get_artifacts_by_id(made)}


def _overall_metrics(uri: str) -> Metrics:
    return {
        item.key.name: item.value.double_value.value
        for part in tfma.load_metrics(uri)
        if not part.slice_key.single_slice_keys
        for item in part.metric_keys_and_values
        if item.value.HasField("double_value")
        and item.key.model_name != tfma.BASELINE_KEY
        and not item.key.is_diff
    }


def _failures(uri: str) -> str:
    described = []
    for part in tfma.load_validation_result(uri).metric_validations_per_slice:
        for failure in part.failures:
            key, value = failure.metric_key, failure.metric_value.double_value.value
            if key.is_diff:
                described.append(f"{key.name} moved by {value:+.4g} from the last blessed model's")
            else:
                bounds = failure.metric_threshold.value_threshold
                lower = bounds.HasField("lower_bound") and value < bounds.lower_bound.value
                side, bound = (
                    ("below", bounds.lower_bound) if lower else ("above", bounds.upper_bound)
                )
                described.append(f"{key.name} is {value:.4g}, {side} {bound.value:g}")
    return "; ".join(described) or f"see {uri}"
