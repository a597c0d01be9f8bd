"""`tfx-convoy init`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfx_convoy import storage
from tfx_convoy.cli.commands import scaffold
from tfx_convoy.cli.flags.csv import as_flags, csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.config.options import Problem
from tfx_convoy.data.csv.options import CsvFormat, Spans
from tfx_convoy.data.csv.profile import profile
from tfx_convoy.data.csv.spans import find_window
from tfx_convoy.data.csv.survey import columns_of, sample_of, survey_file
from tfx_convoy.errors import InputError

_PIPELINE, _MODEL = "pipeline.py", "model.py"
_NEWEST_SPANS = 7


@first_from(csv_format)
def init(
    layout: CsvFormat,
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the two files.")],
    *,
    data: Annotated[str, Option(metavar="FOLDER", help="Holds the CSV files.")],
    label: Annotated[str, Option(metavar="COLUMN", help="What the model is to predict.")],
    task: Annotated[
        Problem | None, Option(case_sensitive=False, help="Default: from the label's values.")
    ] = None,
    spans: Annotated[
        str | None, Option(metavar="PATTERN", help="For retraining, as in '{YYYY}-{MM}-{DD}/*'.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Is text, though it looks like numbers.")
    ] = None,
) -> None:
    """Write a pipeline and a model module for your own CSV files."""
    if taken := [name for name in (_PIPELINE, _MODEL) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and would be lost; name another folder")
    layout = layout.model_copy(update={"required": [label]})
    parts = Spans(pattern=spans, newest=_NEWEST_SPANS) if spans else None
    files = [file for span in find_window(data, parts).spans for file in span.files]
    surveys = [survey_file(file.url, layout) for file in files]
    columns = columns_of(surveys, layout, text or [])
    found = profile(sample_of(surveys), columns, label, task, layout.decimal)
    name, rows = re.sub(r"[^\w.-]+", "-", folder.resolve().name), sum(s.rows for s in surveys)

    pipeline = scaffold.pipeline_file(found, name, storage.absolute(data), layout, parts, rows)
    project = storage.Store(str(folder))
    project.write(_MODEL, scaffold.model_file(found).encode())
    project.write(_PIPELINE, pipeline.encode())

    print(f"{rows:,} rows; a {found.task} task on {found.label.name}.")
    print(f"A prediction is {found.meaning}.")
    for title, names in (("Numbers", found.numeric), ("Categories", found.categorical)):
        print(f"{title}: {', '.join(names) or 'none'}")
    for column, reason in found.left_out.items():
        print(f"Left out: {column}, since {reason}")
    print(
        "Next:",
        f"tfx-convoy run {shlex.quote(str(folder / _PIPELINE))}",
        f"tfx-convoy serve {shlex.quote(str(folder / 'runs/serving'))}",
        f"tfx-convoy predict {name} ROWS.csv{as_flags(layout)}",
        sep="\n  ",
    )
