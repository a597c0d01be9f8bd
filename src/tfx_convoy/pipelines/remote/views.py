"""Further outputs of a task, of the types that Kubeflow's and Vertex AI's pages display."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tfx.components.evaluator import executor as evaluator

from tfx_convoy.components.evaluator.results import overall_metrics
from tfx_convoy.components.shared import Artifacts
from tfx_convoy.components.trainer import executor as trainer
from tfx_convoy.pipelines import refusal
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import report


class View(NamedTuple):
    schema: str
    make: Callable[[Artifacts], bytes | dict[str, float]]
    """It makes a file's content or the metrics from the component's outputs."""


def _finite(values: dict[str, object]) -> dict[str, float]:
    return {k: v for k, v in values.items() if isinstance(v, int | float) and math.isfinite(v)}


def _training_metrics(outputs: Artifacts) -> dict[str, float]:
    values = outputs["model"][0].mlmd_artifact.custom_properties
    return _finite({name: getattr(v, v.WhichOneof("value")) for name, v in values.items()})


def _is_blessed(outputs: Artifacts) -> bool:
    return bool(outputs["blessing"][0].get_int_custom_property("blessed"))


def _evaluation_metrics(outputs: Artifacts) -> dict[str, float]:
    overall = overall_metrics(outputs["evaluation"][0].uri)
    return _finite({**overall, "blessed": int(_is_blessed(outputs))})


def _verdict(outputs: Artifacts) -> bytes:
    if not outputs["blessing"][0].has_custom_property("blessed"):
        return b"Evaluator has no thresholds, and so gives no verdict.\n"
    text, title = refusal.gate_lines(outputs["blessing"][0].uri), "The model is blessed."
    if not _is_blessed(outputs):
        title = "Evaluator refused the model, so it is not pushed:"
        text = text or refusal.explain(outputs["evaluation"][0].uri)
    table = "".join(f"    {line}\n" for line in text.splitlines())  # Indented, it stays text.
    return (f"{title}\n\n{table}" if table else f"{title}\n").encode()


VIEWS = {
    "training_metrics": View("system.Metrics", _training_metrics),
    "report": View(
        "system.HTML", lambda outputs: Store(outputs["model_run"][0].uri).read(report.REPORT)
    ),
    "evaluation_metrics": View("system.Metrics", _evaluation_metrics),
    "verdict": View("system.Markdown", _verdict),
}


def views_of(executor: type) -> list[str]:
    if issubclass(executor, trainer.Executor):
        return ["training_metrics", "report"]
    return ["evaluation_metrics", "verdict"] if issubclass(executor, evaluator.Executor) else []
