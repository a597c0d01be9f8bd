"""Carries a model's origin to the Pusher, as properties of artifacts."""

import json
from collections.abc import Iterable

from tfx import types

from tfx_convoy.components.shared import Artifacts, stored_url, without_absent
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.gate.verdict import VERDICT, Verdict
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import Status
from tfx_convoy.serving.registry import Lineage
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal
from tfx_convoy.tracking import tracker

SPANS = "spans"
_TRACKED_RUN, _WARM_STARTED = "mlflow_run_id", "warm_started"


def record_training(model: types.Artifact, job: JobSpec, status: Status, inputs: Artifacts) -> None:
    model.set_int_custom_property("restarts", status.restarts)
    model.set_int_custom_property("workers", job.distribution.workers)
    if "base_model" in without_absent(inputs):
        model.set_int_custom_property(_WARM_STARTED, 1)
    if status.counts_steps:
        model.set_int_custom_property("steps", status.step)
    if size := job.global_batch_size or status.global_batch_size:
        model.set_int_custom_property("global_batch_size", size)
    for name, value in status.metrics.items():
        if isinstance(value, float):
            model.set_float_custom_property(f"eval_{name}", value)
        else:
            model.set_string_custom_property(f"eval_{name}", json.dumps(value))
    texts = {
        "examples": ", ".join(stored_url(each.uri, inputs) for each in inputs["examples"]),
        SPANS: spans_of(inputs["examples"]),
        "rows": json.dumps(_rows(job)),
        "hyperparameters": json.dumps(job.hyperparameter_values),
        "code": job.module.digest(),
        _TRACKED_RUN: tracker.run_id_of(job.run_dir),
    }
    for name, text in texts.items():
        if text:
            model.set_string_custom_property(name, text)


def is_warm_started(model: types.Artifact) -> bool:
    return bool(model.has_custom_property(_WARM_STARTED))


def _rows(job: JobSpec) -> dict[str, int]:
    """Count them by split. A run_fn reads its data by itself, so only its statistics can tell."""
    if job.run_fn:
        return job.run_fn.num_examples or {}
    run = RunDirectory(job.run_dir)
    return {
        split: sum(sum(each.part_records) for each in run.pack_manifests(split, len(files)) if each)
        for split, files in job.splits.items()
    }


def spans_of(examples: Iterable[types.Artifact]) -> str:
    """Name them as CsvSpans does, or as TFX's ExampleGen numbers them."""
    return ", ".join(filter(None, (_text(each, SPANS) or _span_number(each) for each in examples)))


def _span_number(examples: types.Artifact) -> str:
    """ExampleGen calls data that has no spans span 0."""
    number = examples.has_custom_property("span") and examples.get_int_custom_property("span")
    return str(number or "")


def _text(artifact: types.Artifact, name: str) -> str:
    return str(artifact.get_string_custom_property(name))


def verdict_in(inputs: Artifacts) -> Verdict | None:
    blessings = inputs.get("model_blessing")
    return Store(blessings[0].uri).read_document(VERDICT, Verdict) if blessings else None


def of_push(model: str, inputs: Artifacts, run: str | None) -> Lineage:
    """Transform's output has no spans, so those may come from the rows that ServingCheck read."""
    lineage = Lineage(model=model, run=run or None)
    holders = [*inputs.get("model", []), *inputs.get("infra_blessing", [])]
    spans = next(filter(None, (_text(each, SPANS) for each in holders)), None)
    lineage.spans = spans.split(", ") if spans else []
    for artifact in inputs.get("model", []):
        lineage.data = _text(artifact, "examples") or None
        lineage.rows = json.loads(_text(artifact, "rows") or "{}")
        lineage.hyperparameters = json.loads(_text(artifact, "hyperparameters") or "{}")
        lineage.code = _text(artifact, "code") or None
        lineage.mlflow_run = _text(artifact, _TRACKED_RUN) or None
        for name, value in sorted(artifact.mlmd_artifact.custom_properties.items()):
            if name.startswith("eval_") and value.HasField("double_value"):
                lineage.metrics[name.removeprefix("eval_")] = value.double_value
    if verdict := verdict_in(inputs):
        lineage.target, lineage.exposure = verdict.target, verdict.exposure
        lineage.baseline, lineage.anchor = verdict.baseline, verdict.anchor
    return lineage


def track_verdict(inputs: Artifacts, **tags: str) -> None:
    """Note it in the MLflow run that trained the input model, if that has one."""
    for model in inputs.get("model", []):
        if run_id := _text(model, _TRACKED_RUN):
            tracker.tag_run(run_id, tags, terminal.console().print)
