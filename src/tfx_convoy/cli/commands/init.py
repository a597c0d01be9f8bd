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
from tfx_convoy.config.tuning import MAX_TRIALS
from tfx_convoy.data.tables import dates
from tfx_convoy.data.tables.cells import Column, Row, is_gap, key_of
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.profile import IS_A_KEY, profile
from tfx_convoy.data.tables.spans import find_window
from tfx_convoy.errors import InputError

_PIPELINE, _MODEL = "pipeline.py", "model.py"
_NEWEST_SPANS = 7
_SCORES = {"regression": "an RMSE", "binary": "an AUC", "multiclass": "an accuracy"}


@first_from(csv_format)
def init(
    layout: CsvFormat,
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the two files.")],
    *,
    data: Annotated[str, Option(metavar="FOLDER", help="Holds the CSV or Parquet files.")],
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
    trials: Annotated[
        int | None, Option(min=1, max=MAX_TRIALS, help="Search so many sets of hyperparameters.")
    ] = None,
) -> None:
    """Write a pipeline and a model module for your own table."""
    from tfx_convoy.data.tables.linear import linear_score
    from tfx_convoy.data.tables.survey import (
        code_columns,
        columns_of,
        long_integers,
        open_table,
        sample_of,
        survey_file,
    )

    if taken := [name for name in (_PIPELINE, _MODEL) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and would be lost; name another folder")
    layout = layout.model_copy(update={"required": [label]})
    parts = Spans(pattern=spans, newest=_NEWEST_SPANS) if spans else None
    files = [file for span in find_window(data, parts).spans for file in span.files]
    surveys = [survey_file(file.url, layout) for file in files]
    columns = columns_of(surveys, layout, [*(text or []), *code_columns(surveys)])
    texts = {k: c for k, c in columns.items() if k not in map(key_of, [label, *(text or [])])}
    if not surveys[0].has_types and (forms := _date_formats(sample_of(surveys, texts), texts)):
        layout = layout.model_copy(update={"date_formats": layout.date_formats | forms})
        surveys = [survey_file(file.url, layout) for file in files]
        columns = columns_of(surveys, layout, [*(text or []), *code_columns(surveys)])
    found = profile(sample_of(surveys, columns), columns, label, task, layout.decimal)
    long = long_integers(surveys)
    whole = [c.name for key, c in columns.items() if c.kind == "integer" and key in long]
    name, rows = re.sub(r"[^\w.-]+", "-", folder.resolve().name), sum(s.rows for s in surveys)
    every = (row for file in files for _, row in open_table(file.url, layout).rows())
    linear = linear_score(every, columns, found, layout.decimal, scaffold.eval_one_in(rows))

    pipeline = scaffold.pipeline_file(
        found, name, storage.absolute(data), layout, parts, rows, whole, linear, trials
    )
    project = storage.Store(str(folder))
    project.write(_MODEL, scaffold.model_file(found, rows).encode())
    project.write(_PIPELINE, pipeline.encode())

    print(f"{rows:,} rows; a {found.task} task on {found.label.name}.")
    print(f"A prediction is {found.meaning}.")
    for title, names in (("Numbers", found.numeric), ("Categories", found.categorical)):
        print(f"{title}: {', '.join(names) or 'none'}")
    if found.dates:
        print(f"Dates: {', '.join(found.dates)}")
    for column, reason in found.left_out.items():
        print(f"Left out: {column}, since {reason}")
    print(
        f"A linear model has {_SCORES[found.task]} of {linear:.4g}, which sets the bar for a push."
    )
    keys = [column for column, reason in found.left_out.items() if reason == IS_A_KEY]
    flags = as_flags(layout) + "".join(f" --key {shlex.quote(key)}" for key in keys[:1])
    suffix = "parquet" if surveys[0].has_types else "csv"
    print(
        "Next:",
        f"tfx-convoy run {shlex.quote(str(folder / _PIPELINE))}",
        f"tfx-convoy serve {shlex.quote(str(folder / 'runs/serving'))}",
        f"tfx-convoy predict {name} ROWS.{suffix}{flags}",
        sep="\n  ",
    )


def _date_formats(sample: list[Row], columns: dict[str, Column]) -> dict[str, str]:
    forms = {}
    for key, column in columns.items():
        cells = {row[key] for row in sample if key in row and not is_gap(row[key])}
        if column.kind == "text" and (form := dates.format_of(column.name, cells)):
            forms[column.name] = form
    return forms
