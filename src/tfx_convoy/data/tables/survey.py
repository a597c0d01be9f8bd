"""What one pass over a table's files shows: their columns, the kinds of cells, and a sample."""

import array
import heapq
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydantic import Field

from tfx_convoy.config.data_files import is_parquet
from tfx_convoy.data.tables.cells import (
    CellKind,
    Column,
    Row,
    Table,
    key_of,
    without_gaps,
)
from tfx_convoy.data.tables.csv_file import CsvFile
from tfx_convoy.data.tables.options import CsvFormat, Kind
from tfx_convoy.data.tables.parquet_file import ParquetTable
from tfx_convoy.data.tables.splits import row_hash
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError, listed

SAMPLE_ROWS = 3000
KEPT_HASHES = 50_000
_FLOAT_DIGITS = 7
_CODE = re.compile("0[0-9]+|[-+]?[0-9]{16,}")  # no quantity is written so
_PROBLEMS_SHOWN = 12
_OTHER_DECIMAL = {".": re.compile(r"[-+]?[0-9]+,[0-9]+"), ",": re.compile(r"[-+]?[0-9]+\.[0-9]+")}


class Cells(Record):
    """Of one column in one file."""

    counts: dict[CellKind, int] = Field(default_factory=dict)
    firsts: dict[CellKind, tuple[int, str]] = Field(default_factory=dict)
    """The line and the text of the first of each kind."""
    longest_integer: int = 0
    codes: int = 0
    """Those that are digits, and yet name something: an id, or a postcode such as 01234."""
    fractions: int = 0

    def note(self, kind: CellKind, line: int, cell: str) -> None:
        self.counts[kind] = self.counts.get(kind, 0) + 1
        self.firsts.setdefault(kind, (line, cell))
        if kind == "integer":
            self.longest_integer = max(self.longest_integer, len(cell.lstrip("+-")))
        if kind in ("integer", "number"):
            is_code = bool(_CODE.fullmatch(cell))
            self.codes += is_code
            self.fractions += kind == "number" and not is_code

    def filled(self, kind: Kind) -> int:
        return sum(self.counts.values()) - (0 if kind == "text" else self.counts.get("gap", 0))


class Survey(Record):
    url: str
    names: dict[str, str]
    """Each column's name as the file spells it, by its key."""
    cells: dict[str, Cells]
    lists: list[str]
    has_types: bool
    place_name: str
    rows: int
    sample: list[tuple[int, Row]]
    """The rows with the least hashes, so that the samples of several files merge."""
    least_hashes: list[int]
    """More than the sample has, in order. Equal rows have equal ones."""
    sum_of_hashes: int
    """Stays the same when the rows are spelled or sorted anew."""


def open_table(url: str, layout: CsvFormat) -> Table:
    return (ParquetTable if is_parquet(url) else CsvFile)(url, layout)


def survey_file(url: str, layout: CsvFormat) -> Survey:
    file, cells, hashes = open_table(url, layout), dict[str, Cells](), array.array("Q")
    stated = set(map(key_of, layout.columns or ()))

    def counted() -> Iterator[tuple[int, Row]]:
        for line, row in file.rows():
            for key, cell in row.items():
                column = cells.get(key) or cells.setdefault(key, Cells())
                column.note(file.kind_in(key, cell), line, cell)
            read = {key: row[key] for key in row.keys() & stated} if stated else row
            hashes.append(row_hash(read, layout.decimal))
            yield hashes[-1], row

    sample = heapq.nsmallest(SAMPLE_ROWS, counted(), key=lambda item: item[0])
    return Survey(
        url=url,
        names={key_of(name): name for name in file.header if name},
        cells=cells,
        lists=sorted(file.lists),
        has_types=file.has_types,
        place_name=file.place_name,
        rows=len(hashes),
        sample=sample,
        least_hashes=np.sort(hashes)[:KEPT_HASHES].tolist(),
        sum_of_hashes=sum(hashes),
    )


def sample_of(surveys: Sequence[Survey], columns: Mapping[str, Column]) -> list[Row]:
    items = (item for survey in surveys for item in survey.sample)
    least = heapq.nsmallest(SAMPLE_ROWS, items, key=lambda item: item[0])
    return [without_gaps(row, columns) for _, row in least]


def digest_of(surveys: Sequence[Survey]) -> str:
    """Of the rows' values alone."""
    return f"{sum(survey.sum_of_hashes for survey in surveys):x}"


def code_columns(surveys: Sequence[Survey]) -> list[str]:
    """The keys of those whose digits are no quantity."""
    seen = {key: [s.cells[key] for s in surveys if key in s.cells] for key in surveys[0].names}
    return [
        key
        for key, some in seen.items()
        if any(cells.codes for cells in some) and not any(cells.fractions for cells in some)
    ]


def long_integers(surveys: Sequence[Survey]) -> set[str]:
    """The keys of the columns that have one which a float32 might round."""
    pairs = (pair for survey in surveys for pair in survey.cells.items())
    return {key for key, cells in pairs if cells.longest_integer > _FLOAT_DIGITS}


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
    seen = [s.cells[key] for s in surveys if key in s.cells and s.cells[key].filled("number")]
    if not seen:
        return "text"
    if all(cells.counts.get("date") == cells.filled("date") for cells in seen):
        return "date"
    texts = seen[0].counts.get("text", 0) + seen[0].counts.get("date", 0)
    first_text = seen[0].firsts.get("text", (0, ""))[1]
    is_misread = not surveys[0].has_types and _OTHER_DECIMAL[layout.decimal].fullmatch(first_text)
    if texts > seen[0].filled("number") / 2 and not is_misread:
        return "text"
    if any("number" in cells.counts for cells in seen):
        return "number"
    stays_whole = surveys[0].has_types or key in long_integers(surveys)
    return "number" if lasting and not stays_whole else "integer"


def _misfit(survey: Survey, key: str, column: Column, layout: CsvFormat) -> str | None:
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
    elif _OTHER_DECIMAL[layout.decimal].fullmatch(cell):
        mark, name = (",", "comma") if layout.decimal == "." else (".", "point")
        advice = f"if that is a decimal {name}, {layout.remedies['decimal'].format(mark)}"
    return f"{column.name} holds numbers, but {cell!r} in {place}; {advice}"
