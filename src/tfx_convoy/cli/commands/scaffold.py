"""The text of the two files that `tfx-convoy init` writes."""

import importlib.resources
import json
import math
import re
import string
from typing import Any

from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.profile import Profile

_BATCH = 64
_PASSES, _STEPS = 10, (500, 5000)


def pipeline_file(
    found: Profile,
    name: str,
    data_dir: str,
    layout: CsvFormat,
    spans: Spans | None,
    rows: int,
    whole: list[str],
) -> str:
    """`whole` are the columns of integers that a float32 would round."""
    kinds = dict.fromkeys(found.numeric, "number") | dict.fromkeys(found.categorical, "text")
    kinds |= dict.fromkeys(found.dates, "date")
    kinds[found.label.name] = found.label.kind if found.classes else "number"
    kinds |= {column: "integer" for column in whole if column in kinds}
    settings = layout.model_dump(exclude_defaults=True) | {"columns": kinds}
    arguments = [f"\n    {key}={_python(value, 1)}," for key, value in settings.items()]
    return _filled(
        ["pipeline"],
        name=_python(name),
        data_dir=_python(data_dir),
        csv_format="".join([*arguments, "\n"]),
        spans=spans and f"Spans(pattern={_python(spans.pattern)}, newest={spans.newest})",
        steps=min(max(_STEPS[0], _PASSES * rows // _BATCH), _STEPS[1]),
        batch=_BATCH,
        task=_python(found.task),
        threshold=_threshold(found),
    )


def model_file(found: Profile) -> str:
    return _filled(
        ["model", *(["dates"] if found.dates else []), found.task],
        dates=_python(found.dates),
        prepare="    columns = columns | date_parts(columns)\n" if found.dates else "",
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


def _python(value: Any, depth: int = 0) -> str:
    """JSON of texts and finite numbers is Python too, and keeps a user's text as text."""
    text = re.sub(r"\n(?=[]}]$)", ",\n", json.dumps(value, ensure_ascii=False, indent=4))
    return text.replace("\n", "\n" + "    " * depth)


def _threshold(found: Profile) -> str:
    """A little better than a model that knows nothing."""
    if found.task == "regression":
        bounds = f"at_most={found.spread:.3g}, max_regression={found.spread / 50:.2g}"
        return f'Threshold(metric="RootMeanSquaredError", {bounds})'
    if found.task == "binary":
        return 'Threshold(metric="AUC", at_least=0.55, max_regression=0.01)'
    least = math.ceil(100 * found.commonest_share) / 100
    return f'Threshold(metric="SparseCategoricalAccuracy", at_least={least}, max_regression=0.01)'
