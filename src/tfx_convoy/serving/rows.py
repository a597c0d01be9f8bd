"""Reads the rows that `tfx-convoy predict` sends."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tfx_convoy.config.data_files import DataFile, is_note, is_parquet
from tfx_convoy.data.tables.cells import key_of
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store


class Row(NamedTuple):
    place: str
    cells: Mapping[str, Any]


class CsvCell(NamedTuple):
    """Text that may stand for a number, or for a list in JSON's form."""

    text: str
    decimal: str

    def __repr__(self) -> str:
        return repr(self.text)


class ParquetCell(NamedTuple):
    """Its values in both of the forms that a model may take, as a time is text or seconds."""

    texts: list[bytes]
    numbers: list[Any]

    def __repr__(self) -> str:
        return repr(self.numbers[0] if len(self.numbers) == 1 else self.numbers)


def read_rows(url: str, layout: CsvFormat) -> list[Row]:
    if not Store(url).exists(""):
        raise InputError(f"the file of rows {url} does not exist; check its path")
    suffix = PurePosixPath(url).suffix.lower()
    urls = [file.url for file in DataFile.matching(url) if not is_note(file.url)] or [url]
    kind = "Parquet" if is_parquet(urls[0]) else "JSON" if suffix in (".json", ".jsonl") else None
    if kind is None:
        rows = _csv_rows(url, layout)
    elif layout.model_dump(exclude_defaults=True):
        raise InputError(
            f"--separator, --decimal, --missing and --date-format are for CSV, and {url} is {kind}"
        )
    elif kind == "JSON":
        rows = _json_rows(url, one_on_each_line=suffix == ".jsonl")
    else:
        rows = [row for one in urls for row in _parquet_rows(one)]
    if not rows:
        raise InputError(f"{url} has no rows; a CSV file needs a header line and one more")
    return rows


def _csv_rows(url: str, layout: CsvFormat) -> list[Row]:
    """By the standard pipeline's reader, so that a cell means what it did in training."""
    from tfx_convoy.data.tables.csv_file import CsvFile

    file, rows = CsvFile(url, layout), []
    for line, filled in file.rows():
        cells = {key: CsvCell(text, layout.decimal) for key, text in filled.items()}
        named = {name: cells.get(key_of(name)) for name in file.header if name}
        rows.append(Row(f"line {line} of {url}", named))
    return rows


def _parquet_rows(url: str) -> list[Row]:
    from tfx_convoy.data.parquet import columns
    from tfx_convoy.data.parquet.file import open_parquet
    from tfx_convoy.data.tables.parquet_file import by_row

    rows: list[dict[str, ParquetCell]] = []
    with open_parquet(url) as file:
        for batch in file.batches(file.empty):
            new: list[dict[str, ParquetCell]] = [{} for _ in range(batch.rows)]
            for name, leaf in batch.leaves.items():
                forms = columns.converted(leaf.values, "string"), columns.numbers(leaf.values)
                for row, *cell in zip(
                    new, *(by_row(leaf, f.to_pylist()) for f in forms), strict=True
                ):
                    row[name] = ParquetCell(*cell)
            rows += new
    return [Row(f"row {number} of {url}", cells) for number, cells in enumerate(rows, 1)]


def _json_rows(url: str, *, one_on_each_line: bool) -> list[Row]:
    try:
        text = Store(url).read("").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{url} is not UTF-8 text (byte {error.start}); save it so") from None
    pieces = enumerate(text.split("\n")) if one_on_each_line else [(0, text)]
    values: list[Any] = []
    for lines_before, piece in pieces:
        try:
            value = json.loads(piece) if piece.strip() else []
        except json.JSONDecodeError as error:
            line = lines_before + error.lineno
            raise InputError(f"line {line} of {url} is not JSON: {error.msg}") from None
        values += value if isinstance(value, list) else [value]
    rows = [Row(f"row {number} of {url}", value) for number, value in enumerate(values, 1)]
    for row in rows:
        if not isinstance(row.cells, dict):
            raise InputError(f'{row.place} is no object; write rows as in [{{"fare": 9.5}}]')
    return rows
