"""`tfx-convoy init` profiles a table, and writes a pipeline and a model for it."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.csv import as_flags, csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.config.options import Problem
from tfx_convoy.config.tuning import MAX_TRIALS
from tfx_convoy.data.tables.cells import Column, Row, is_gap, key_of
from tfx_convoy.data.tables.csv import dates
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.spans import find_window
from tfx_convoy.data.tables.splits import Splitter
from tfx_convoy.errors import InputError, listed

if TYPE_CHECKING:
    from tfx_convoy.data.tables.profile import TableProfile

_PIPELINE, _MODEL = "pipeline.py", "model.py"
_NEWEST_SPANS = 7
_MANY_ROWS, _MOST_SAMPLED_ROWS = 30_000, 300_000
_SPLITS = "the rows are split by it"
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
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Is a feature, though it seems to tell the label or an id."),
    ] = None,
    split_key: Annotated[
        str | None, Option(metavar="COLUMN", help="Keep the rows of each of its values together.")
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, max=MAX_TRIALS, help="Search so many sets of hyperparameters.")
    ] = None,
) -> None:
    """Write a pipeline and a model module for your own table."""
    from tfx_convoy.cli import scaffold
    from tfx_convoy.data.tables.kinds import columns_of
    from tfx_convoy.data.tables.linear import linear_score
    from tfx_convoy.data.tables.profile import IS_A_KEY, profile
    from tfx_convoy.data.tables.survey import (
        SAMPLE_ROWS,
        code_columns,
        long_integers,
        sample_of,
        survey_file,
    )

    if taken := [name for name in (_PIPELINE, _MODEL) if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists, and would be lost; name another folder")
    layout = layout.model_copy(update={"required": [label]})
    parts = Spans(pattern=spans, newest=_NEWEST_SPANS) if spans else None
    files = [file for span in find_window(data, parts) for file in span.files]
    sample_rows = max(SAMPLE_ROWS, min(_MANY_ROWS, _MOST_SAMPLED_ROWS // len(files)))
    surveys = [survey_file(file.url, layout, text or [], sample_rows) for file in files]
    columns = columns_of(surveys, layout, [*(text or []), *code_columns(surveys)])
    texts = {k: c for k, c in columns.items() if k not in map(key_of, [label, *(text or [])])}
    if not surveys[0].has_types and (forms := _date_formats(sample_of(surveys, texts), texts)):
        layout = layout.model_copy(update={"date_formats": layout.date_formats | forms})
        surveys = [survey_file(file.url, layout, text or [], sample_rows) for file in files]
        columns = columns_of(surveys, layout, [*(text or []), *code_columns(surveys)])
    for given in (*(keep or []), *filter(None, [split_key])):
        if key_of(given) not in columns or key_of(given) == key_of(label):
            others = listed(c.name for key, c in columns.items() if key != key_of(label))
            raise InputError(f"{given} is not among the columns besides the label: {others}")
    if {survey.decimal for survey in surveys} - {None} == {","}:
        # A later file may be too short to show it.
        layout = layout.model_copy(update={"decimal": layout.decimal or ","})
    found = profile(sample_of(surveys, columns), columns, label, task, keep or [])
    many = sample_of(surveys, columns, _MANY_ROWS)
    split_key, found, advice = _with_key(split_key, found, many, columns, keep or [])
    long = long_integers(surveys)
    whole = [c.name for key, c in columns.items() if c.kind == "integer" and key in long]
    name, rows = re.sub(r"[^\w.-]+", "-", folder.resolve().name), sum(s.rows for s in surveys)
    splitter = Splitter(scaffold.eval_one_in(rows), split_key)
    linear = None if parts else linear_score(many, columns, found, splitter)

    pipeline = scaffold.pipeline_file(
        found, name, storage.absolute(data), layout, parts, rows, whole, linear, trials, split_key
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
    if advice:
        print(advice)
    if linear is not None:
        score = f"{_SCORES[found.task]} of {linear:.4g}"
        print(f"A linear model has {score}, which sets the bar for a push.")
    keys = [column for column, reason in found.left_out.items() if reason in (IS_A_KEY, _SPLITS)]
    flags = as_flags(layout) + "".join(f" --key {shlex.quote(key)}" for key in keys[:1])
    suffix = "parquet" if surveys[0].has_types else "csv"
    print(
        "Next:",
        f"tfx-convoy run {shlex.quote(str(folder / _PIPELINE))}",
        f"tfx-convoy serve {shlex.quote(str(folder / 'runs/serving'))}",
        f"tfx-convoy predict {name} ROWS.{suffix}{flags}",
        sep="\n  ",
    )


def _with_key(
    given: str | None,
    found: "TableProfile",
    rows: list[Row],
    columns: dict[str, Column],
    keep: list[str],
) -> tuple[str | None, "TableProfile", str | None]:
    """Return the column to split by, the profile without it, and what to tell of it."""
    from tfx_convoy.data.tables.leaks import repeated_entity

    kept, key, advice = set(map(key_of, keep)), given and columns[key_of(given)].name, None
    entity = None if key else repeated_entity(rows, columns, key_of(found.label.name))
    if entity and key_of(name := entity.column.name) not in kept:
        # A number that differs within an entity is a forecast for it, which needs to know it.
        if entity.shares_label or found.task != "regression":
            key = name
            advice = (
                f"Split by: {name}, since it has several rows for each value. If the model is to "
                f"know each one, give --keep {shlex.quote(name)}."
            )
        else:
            advice = (
                f"{name} has several rows for each value. To judge the model on values that it "
                f"has not seen, give --split-key {shlex.quote(name)}."
            )
    if key and key_of(key) not in kept and found.features != [key]:
        found = found.without(key, _SPLITS)
    return key, found, advice


def _date_formats(sample: list[Row], columns: dict[str, Column]) -> dict[str, str]:
    forms = {}
    for key, column in columns.items():
        cells = {row[key] for row in sample if key in row and not is_gap(row[key])}
        if column.kind == "text" and (form := dates.format_of(column.name, cells)):
            forms[column.name] = form
    return forms
