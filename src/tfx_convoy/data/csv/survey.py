"""What one pass over CSV files shows: their columns, the kinds of cells, and a sample."""

import heapq
import itertools
import re
from collections.abc import Iterator, Sequence

from pydantic import Field

from tfx_convoy.data.csv.options import CsvFormat, Kind
from tfx_convoy.data.csv.reading import CsvFile, Row, key_of, kind_of, row_hash
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError, listed

SAMPLE_ROWS = 3000
_FLOAT_DIGITS = 7
_PROBLEMS_SHOWN = 12
_OTHER_DECIMAL = {".": re.compile(r"[-+]?[0-9]+,[0-9]+"), ",": re.compile(r"[-+]?[0-9]+\.[0-9]+")}


class Cells(Record):
    """Of one column in one file."""

    counts: dict[Kind, int] = Field(default_factory=dict)
    firsts: dict[Kind, tuple[int, str]] = Field(default_factory=dict)
    """The line and the text of the first of each kind."""


class Survey(Record):
    url: str
    names: dict[str, str]
    """Each column's name as the file spells it, by its key."""
    cells: dict[str, Cells]
    rows: int
    sample: list[tuple[int, Row]]
    """The rows with the least hashes, so that the samples of several files merge."""


class Column(Record):
    name: str
    kind: Kind


def survey_file(url: str, layout: CsvFormat) -> Survey:
    file, cells, rows = CsvFile(url, layout), dict[str, Cells](), 0

    def counted() -> Iterator[tuple[int, Row]]:
        nonlocal rows
        for line, row in file.rows():
            rows += 1
            for key, cell in row.items():
                column = cells.get(key) or cells.setdefault(key, Cells())
                kind = kind_of(cell, layout.decimal)
                column.counts[kind] = column.counts.get(kind, 0) + 1
                column.firsts.setdefault(kind, (line, cell))
            yield row_hash(row), row

    sample = heapq.nsmallest(SAMPLE_ROWS, counted(), key=lambda item: item[0])
    names = {key_of(name): name for name in file.header if name}
    return Survey(url=url, names=names, cells=cells, rows=rows, sample=sample)


def sample_of(surveys: Sequence[Survey]) -> list[Row]:
    items = (item for survey in surveys for item in survey.sample)
    return [row for _, row in heapq.nsmallest(SAMPLE_ROWS, items, key=lambda item: item[0])]


def columns_of(
    surveys: Sequence[Survey],
    layout: CsvFormat,
    texts: Sequence[str] = (),
    *,
    lasting: bool = False,
) -> dict[str, Column]:
    """By key. Raises unless all files have those columns, with cells of the right kinds.

    Kinds that are `lasting` must suit later files too, where a 3 may have become 3.5.
    """
    first = surveys[0]
    if not any(survey.rows for survey in surveys):
        raise InputError(f"{first.url} has a header line but no rows; add some, or remove it")
    stated = {key_of(name): (name, kind) for name, kind in (layout.columns or {}).items()}
    names = {key: name for key, (name, _) in stated.items()} or first.names
    for survey in surveys:
        _check_header(survey, names, "the pipeline" if stated else first.url, layout)
    columns = {
        key: Column(
            name=name,
            kind=stated[key][1] if stated else _likeliest_kind(surveys, key, layout, lasting),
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
        if gaps := survey.rows - sum(survey.cells.get(key_of(name), Cells()).counts.values()):
            problems.append(f"{name} is empty in {gaps} rows of {survey.url}; fill or remove those")
    if problems:
        raise InputError("\n  ".join(["the data breaks its schema:", *problems[:_PROBLEMS_SHOWN]]))
    return columns


def _check_header(survey: Survey, names: dict[str, str], model: str, layout: CsvFormat) -> None:
    missing = [name for key, name in names.items() if key not in survey.names]
    extra = [name for key, name in survey.names.items() if key not in names]
    if missing or (extra and not layout.columns):
        findings = [f"lacks {listed(missing)}"] if missing else []
        findings += [f"has {listed(extra)}"] if extra else []
        raise InputError(
            f"the data breaks its schema: unlike {model}, {survey.url} {', and '.join(findings)}; "
            f"mend its header, or {layout.remedies['columns']}"
        )


def _likeliest_kind(surveys: Sequence[Survey], key: str, layout: CsvFormat, lasting: bool) -> Kind:
    """The oldest file decides between text and numbers, so that a newer one is blamed."""
    seen = [survey.cells[key] for survey in surveys if key in survey.cells]
    if not seen:
        return "text"
    texts = seen[0].counts.get("text", 0)
    is_misread = texts and _OTHER_DECIMAL[layout.decimal].fullmatch(seen[0].firsts["text"][1])
    if texts > sum(seen[0].counts.values()) / 2 and not is_misread:
        return "text"
    if any("number" in cells.counts for cells in seen):
        return "number"
    is_long = any(len(cells.firsts.get("integer", (0, ""))[1]) > _FLOAT_DIGITS for cells in seen)
    return "number" if lasting and not is_long else "integer"


def _misfit(survey: Survey, key: str, column: Column, layout: CsvFormat) -> str | None:
    firsts = survey.cells[key].firsts if key in survey.cells else {}
    if column.kind == "text" or not (wrong := firsts.get("text")):
        if column.kind != "integer" or "number" not in firsts:
            return None
        line, cell = firsts["number"]
        return f"{column.name} holds integers, but {cell} in {survey.url}, line {line}; mend it"
    line, cell = wrong
    advice = f"mend it, or {layout.remedies['text'].format(cell)}"
    if _OTHER_DECIMAL[layout.decimal].fullmatch(cell):
        mark, name = (",", "comma") if layout.decimal == "." else (".", "point")
        advice = f"if that is a decimal {name}, {layout.remedies['decimal'].format(mark)}"
    return f"{column.name} holds numbers, but {cell!r} in {survey.url}, line {line}; {advice}"
