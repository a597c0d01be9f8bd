"""Settles each column's kind from the surveys of a table's files, and names cells that misfit."""

import itertools
import re
from collections.abc import Sequence

from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.csv.preamble import SEPARATORS
from tfx_convoy.data.tables.options import CsvFormat, Kind
from tfx_convoy.data.tables.survey import Cells, FileSurvey, long_integers
from tfx_convoy.errors import InputError, listed

_PROBLEMS_SHOWN = 12
_HAS_A_COMMA = re.compile(r"[-+]?[^\w\s]? ?[0-9]+,[0-9]+")


def columns_of(
    surveys: Sequence[FileSurvey],
    layout: CsvFormat,
    texts: Sequence[str] = (),
    *,
    lasting: bool = False,
) -> dict[str, Column]:
    """Return them by key. Raise unless all files have those columns, with cells of the right kinds.

    Kinds that are `lasting` must suit later files too, where a 3 may have become 3.5.
    """
    first = surveys[0]
    if not any(survey.rows for survey in surveys):
        raise InputError(f"{first.url} has a header line but no rows; add some, or remove it")
    stated = {key_of(name): (name, kind) for name, kind in (layout.columns or {}).items()}
    names = {key: name for key, (name, _) in stated.items()} or first.names
    for survey in surveys:
        _check_separator(survey, {*names, *map(key_of, [*texts, *layout.required])}, layout)
        _check_header(survey, names, "the pipeline" if stated else first.url, layout)
    columns = {
        key: Column(
            name=name,
            kind=stated[key][1] if stated else _likeliest_kind(surveys, key, lasting),
            is_list=any(key in survey.lists for survey in surveys),
        )
        for key, name in names.items()
    }
    for name in [*texts, *layout.required]:
        if key_of(name) not in first.names:
            raise InputError(
                f"the data has no column {name}; it has: {listed(first.names.values())}"
            )
    for name in texts:
        columns[key_of(name)].kind = "text"
    problems = [
        problem
        for key, column in columns.items()
        if (problem := next(filter(None, (_misfit(s, key, column, layout) for s in surveys)), None))
    ]
    for name, survey in itertools.product(layout.required, surveys):
        kind = columns[key].kind if (key := key_of(name)) in columns else "text"
        if gaps := survey.rows - survey.cells.get(key, Cells()).filled(kind):
            problems.append(f"{name} is empty in {gaps} rows of {survey.url}; fill or remove those")
    if problems:
        raise InputError("\n  ".join(["the data breaks its schema:", *problems[:_PROBLEMS_SHOWN]]))
    return columns


def _check_separator(survey: FileSurvey, needed: set[str], layout: CsvFormat) -> None:
    """A separator that was given is blamed only if another would yield the columns needed."""
    if len(survey.names) > 1 or needed <= survey.names.keys():
        return
    for separator, name in SEPARATORS.items():
        parts = "".join(survey.names.values()).split(separator)
        if len(parts) > 1 and needed & set(map(key_of, parts)):
            remedy = layout.remedies["separator"].format(separator)
            raise InputError(f"{survey.url} is separated by {name}; {remedy}")


def _check_header(survey: FileSurvey, names: dict[str, str], model: str, layout: CsvFormat) -> None:
    missing = [name for key, name in names.items() if key not in survey.names]
    extra = [name for key, name in survey.names.items() if key not in names]
    if missing or (extra and not layout.columns):
        findings = [f"lacks {listed(missing)}"] if missing else []
        findings += [f"has {listed(extra)}"] if extra else []
        raise InputError(
            f"the data breaks its schema: unlike {model}, {survey.url} {', and '.join(findings)}; "
            f"mend its header, or {layout.remedies['columns']}"
        )


def _likeliest_kind(surveys: Sequence[FileSurvey], key: str, lasting: bool) -> Kind:
    """The oldest file decides between text and numbers, so that a newer one is blamed."""
    seen = [s.cells[key] for s in surveys if key in s.cells and s.cells[key].filled("number")]
    if not seen:
        return "text"
    if all(cells.counts.get("date") == cells.filled("date") for cells in seen):
        return "date"
    texts = seen[0].counts.get("text", 0) + seen[0].counts.get("date", 0)
    first_text = seen[0].firsts.get("text", (0, ""))[1]
    is_misread = not surveys[0].has_types and _HAS_A_COMMA.fullmatch(first_text)
    if texts > seen[0].filled("number") / 2 and not is_misread:
        return "text"
    if any("number" in cells.counts for cells in seen):
        return "number"
    stays_whole = surveys[0].has_types or key in long_integers(surveys)
    return "number" if lasting and not stays_whole else "integer"


def _misfit(survey: FileSurvey, key: str, column: Column, layout: CsvFormat) -> str | None:
    firsts = survey.cells[key].firsts if key in survey.cells else {}
    fitting = {"integer": ["integer"], "number": ["integer", "number"], "date": ["date"]}
    wrong = {
        k: first for k, first in firsts.items() if k not in ("gap", *fitting.get(column.kind, [k]))
    }
    if not wrong:
        return None
    line, cell = wrong.get("text") or min(wrong.values())
    place = f"{survey.url}, {survey.place_name} {line}"
    if column.kind == "date":
        return f"{column.name} holds dates, but {cell!r} in {place}; {layout.remedies['date']}"
    if wrong.keys() == {"number"}:
        return f"{column.name} holds integers, but {cell} in {place}; mend it"
    advice = f"mend it, or {layout.remedies['text'].format(cell)}"
    if survey.has_types:
        advice = "write the column with one type"
    elif _HAS_A_COMMA.fullmatch(cell):
        comma, point = (layout.remedies["decimal"].format(mark) for mark in ",.")
        advice = f"if that is a decimal comma, {comma}; if it parts thousands, {point}"
    return f"{column.name} holds numbers, but {cell!r} in {place}; {advice}"
