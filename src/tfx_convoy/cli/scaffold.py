"""Writes the text of the two files that `tfx-convoy init` makes."""

import importlib.resources
import json
import math
import re
import string

from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.profile import TableProfile

_BATCH = 256
_PASSES, _STEPS = 60, (4000, 40_000)  # They are upper limits, since the model stops early.
_EVALUATIONS = 40
_MANY_ROWS = 5000
# A network that is as good as a linear model would otherwise be refused every other time.
_SLACK_OF_ERROR, _SLACK_OF_SHARE = 1.03, 0.01
_BAR = """\
# A linear model scores {:.4g} on this data. Ask for more once you know what the model can do.
THRESHOLD = {}"""
_NO_BAR = """# Each model is compared with the served one. Add any bar that it must clear besides.
THRESHOLDS: list[Threshold] = []"""
_CALENDAR_INPUT = """\
    inputs["calendar"] = keras.Input((len(DATES) * sum(CYCLES.values()),), name="calendar")
    parts.append(inputs["calendar"])
"""


def eval_one_in(rows: int) -> int:
    return 10 if rows >= _MANY_ROWS else 5


def _objective(found: TableProfile) -> str:
    return "rmse" if found.task == "regression" else "log_loss"


def _learning_rate(rows: int) -> str:
    """Lower for a small table, which would be learned by heart before the first evaluation."""
    return f"{max(0.0002, 0.01 * min(1, rows / _MANY_ROWS) ** 1.5):.1g}"


def pipeline_file(
    found: TableProfile,
    name: str,
    data_dir: str,
    layout: CsvFormat,
    spans: Spans | None,
    rows: int,
    whole: list[str],
    linear: float | None,
    trials: int | None,
    split_key: str | None,
) -> str:
    """`whole` are the columns of integers that a float32 would round.

    Spans get no `linear` bar, since a score that suits one season would refuse the next.
    """
    kinds = dict.fromkeys(found.numeric, "number") | dict.fromkeys(found.categorical, "text")
    kinds |= dict.fromkeys(found.dates, "date")
    kinds[found.label.name] = found.label.kind if found.classes else "number"
    kinds |= {column: "integer" for column in whole if column in kinds}
    kinds |= {split_key: "text"} if split_key and split_key not in kinds else {}
    settings = layout.model_dump(exclude_defaults=True) | {"columns": kinds}
    arguments = [f"\n    {key}={_python(value, 1)}," for key, value in settings.items()]
    steps = min(max(_STEPS[0], _PASSES * rows // _BATCH), _STEPS[1])
    return _filled(
        ["pipeline"],
        name=_python(name),
        data_dir=_python(data_dir),
        csv_format="".join([*arguments, "\n"]),
        spans=spans and f"Spans(pattern={_python(spans.pattern)}, newest={spans.newest})",
        steps=steps - steps % _EVALUATIONS,
        eval_every_steps=steps // _EVALUATIONS,
        eval_one_in=eval_one_in(rows),
        objective=_objective(found),
        tuning=trials and f'Tuning(trials={trials}, objective="{_objective(found)}")',
        split_key=split_key and _python(split_key),
        batch=_BATCH,
        task=_python(found.task),
        thresholds=_NO_BAR if linear is None else _BAR.format(linear, _threshold(found, linear)),
        threshold_list="THRESHOLDS" if linear is None else "[THRESHOLD]",
    )


def model_file(found: TableProfile, rows: int) -> str:
    return _filled(
        ["model", *(["dates"] if found.dates else []), found.task],
        dates=_python(found.dates),
        prepare="    columns = columns | date_parts(columns)\n" if found.dates else "",
        calendar='    features["calendar"] = calendar(columns)\n' if found.dates else "",
        calendar_input=_CALENDAR_INPUT if found.dates else "",
        objective=_objective(found),
        dropout=0.0 if found.task == "regression" else 0.05,  # Its noise would shift a value.
        rate=_learning_rate(rows),
        rarest=10 if rows >= _MANY_ROWS else 3,
        label=_python(found.label.name),
        classes=_python(found.classes),
        mean=repr(round(found.mean, 3 - math.floor(math.log10(found.spread or 1)))),
        spread=f"{found.spread or 1:.4g}",
        numeric=_python(found.numeric),
        categorical=_python(found.categorical),
    )


def _filled(templates: list[str], **values: object) -> str:
    folder = importlib.resources.files("tfx_convoy.cli") / "templates"
    text = "".join((folder / f"{name}.txt").read_text() for name in templates)
    return string.Template(text).substitute(values)


def _python(value: object, depth: int = 0) -> str:
    """JSON of texts and finite numbers is Python too, and keeps a user's text as text."""
    text = re.sub(r"\n(?=[]}]$)", ",\n", json.dumps(value, ensure_ascii=False, indent=4))
    return text.replace("\n", "\n" + "    " * depth)


def _threshold(found: TableProfile, linear: float) -> str:
    if found.task == "regression":
        # A linear model may be exact, which no network is.
        most = max(linear * _SLACK_OF_ERROR, found.spread / 20)
        bounds = f"at_most={most:.4g}, max_regression={found.spread / 50:.2g}"
        return f'Threshold(metric="RootMeanSquaredError", {bounds})'
    metric = "AUC" if found.task == "binary" else "SparseCategoricalAccuracy"
    least = max(linear - _SLACK_OF_SHARE, 0.55 if found.task == "binary" else 0)
    return f'Threshold(metric="{metric}", at_least={least:.3f}, max_regression=0.01)'
