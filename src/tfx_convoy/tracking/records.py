"""A run in MLflow's terms: parameters, tags and points of curves."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfx_convoy.config import secrecy
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.events import LoggedEvent
from tfx_convoy.run.status import Status

_LONGEST_VALUE = 5000
_PREFIXES = {"evaluated": "val_", "measured": "train_"}


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


def _name(text: str) -> str:
    return re.sub(r"[^\w -]", "_", text)[:200]


def _texts(values: dict[str, object]) -> dict[str, str]:
    return {
        name: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
        for name, value in values.items()
        if value is not None
    }


def parameters(job: JobSpec) -> dict[str, str]:
    """Return only what is fixed for a run, since MLflow lets no parameter change."""
    values = job.recipe.model_dump(mode="json") if job.recipe else dict(job.program.fixed_values)
    values.pop("hyperparameters", None)
    values.pop("environment", None)
    values = secrecy.masked(values)
    if job.script:
        values["arguments"] = secrecy.masked_words(job.script.arguments)
    if isinstance(config := values.get("custom_config"), dict):
        del values["custom_config"]
        values |= {f"custom_config.{_name(key)}": value for key, value in config.items()}
    values |= {f"hp.{_name(key)}": value for key, value in job.hyperparameter_values.items()}
    facts = {"module": job.module.main, "code": job.module.digest()}
    return _texts(values | facts | {"shards": job.distribution.shards})


def tags(job: JobSpec, status: Status) -> dict[str, str]:
    """Return what may change as a run goes on, or when it is resumed."""
    restarts = "\n".join(f"at step {each.step}: {each.cause}" for each in status.restart_log)
    return _texts(
        {
            "run_dir": job.run_dir,
            "state": status.state,
            "steps": status.total_steps,
            "workers": job.distribution.workers,
            "restart_log": restarts or None,
            "error": status.failure.message if status.failure else "",
        }
    )


def curves(events: Iterable[LoggedEvent]) -> Iterator[Point]:
    """The loss has at most a point a second."""
    losses: dict[int, Point] = {}
    for event in events:
        moment = int(1000 * event["time"])
        if event["kind"] == "progress" and event["loss"] is not None:
            losses[moment // 1000] = Point("loss", event["loss"], moment, event["step"])
        elif prefix := _PREFIXES.get(event["kind"]):
            for name, value in event["metrics"].items():
                if isinstance(value, float) and math.isfinite(value):
                    yield Point(prefix + _name(name), value, moment, event["step"])
    yield from losses.values()


def gauges(status: Status) -> Iterator[Point]:
    values = {
        "restarts": status.restarts,
        "examples_per_second": status.examples_per_second,
        "goodput": status.goodput,
    }
    for name, value in values.items():
        if value is not None:
            yield Point(name, value, int(1000 * status.updated_at), status.step)
