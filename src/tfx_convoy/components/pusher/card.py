"""Writes the model card that is pushed with each version."""

from tfx_convoy.gate.verdict import Verdict
from tfx_convoy.serving.registry import Lineage
from tfx_convoy.supervisor import wording


def model_card(name: str, lineage: Lineage, verdict: Verdict | None) -> bytes:
    """Write it in Markdown. The user's words stand in indented blocks, and so stay text."""
    target, readings = lineage.target, lineage.exposure.readings if lineage.exposure else {}
    tested = [span for span, reading in readings.items() if span and not reading.trained]
    # A slice's name quotes the data, and more people can read a model than its data.
    whole = [each for each in verdict.findings if not each.is_slice] if verdict else []
    sections: dict[str, dict[str, object]] = {
        "What it is": {
            "name": name,
            "task": target and target.task,
            "label": target and target.label_key,
            "hyperparameters": wording.values_line(lineage.hyperparameters),
            "code": lineage.code,
        },
        "What it has learned from": {
            "spans": ", ".join(span for span in lineage.spans if span not in tested),
            "rows": ", ".join(f"{count:,} {split}" for split, count in lineage.rows.items()),
            "examples": lineage.data,
            "pipeline run": lineage.run,
        },
        "How good it is": {
            "tested on span": ", ".join(tested),
            "in that test" if tested else "in Evaluator": verdict
            and wording.metrics_line(verdict.metrics),
            "in training's evaluation": wording.metrics_line(lineage.metrics),
        },
    }
    blocks = {
        title: [f"{k}: {v}" for k, v in facts.items() if v] for title, facts in sections.items()
    }
    blocks["Against other models"] = (
        Verdict(loss=verdict.loss, findings=whole).lines() if verdict else []
    )
    text = "# Model card\n"
    for title, lines in blocks.items():
        body = "".join(f"    {each}\n" for line in lines for each in line.splitlines())
        text += f"\n## {title}\n\n{body}" if body else ""
    return text.encode()
