"""Reads the rows that are to be scored."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tfx_convoy.config.data_files import DataFile, is_note, is_parquet
from tfx_convoy.data.tables.cells import key_of
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError, listed
from tfx_convoy.storage import Store


class Row(NamedTuple):
    place: str
    cells: Mapping[str, Any]
    keys: Mapping[str, Any] = {}
    """They are the cells that go with it into the output.

    Those of a typed file are Arrow scalars.
    """
    plain_keys: Mapping[str, str | None] | None = None
    """A CSV file also has those with each amount as a plain number."""


class CsvCell(NamedTuple):
    """Text that may stand for a number, or for a list in JSON's form."""

    text: str
    plain: str
    """It is the same, but for an amount, which is a plain number here."""

    def __repr__(self) -> str:
        return repr(self.text)


class ParquetCell(NamedTuple):
    """Its values in both of the forms that a model may take, as a time is text or seconds."""

    texts: list[bytes]
    numbers: list[Any]

    def __repr__(self) -> str:
        return repr(self.numbers[0] if len(self.numbers) == 1 else self.numbers)


def read_rows(url: str, layout: CsvFormat, keys: Sequence[str] = ()) -> Iterator[Row]:
    """Yield those of a file, or of all the files that a folder or a pattern names."""
    urls = [file.url for file in files_of_rows(url)]
    rows = itertools.chain.from_iterable(rows_in(one, layout, keys) for one in urls)
    if (first := next(rows, None)) is None:
        raise InputError(f"{url} has no rows; a CSV file needs a header line and one more")
    return itertools.chain([first], rows)


def files_of_rows(url: str) -> list[DataFile]:
    found = DataFile.matching(url)
    if not found:
        raise InputError(f"the file of rows {url} does not exist; check its path")
    return [file for file in found if not is_note(file.url)] or found


def rows_in(url: str, layout: CsvFormat, keys: Sequence[str]) -> Iterator[Row]:
    suffix = PurePosixPath(url).suffix.lower()
    kind = "Parquet" if is_parquet(url) else "JSON" if suffix in (".json", ".jsonl") else None
    if kind is None:
        return _csv_rows(url, layout, keys)
    if layout.model_dump(exclude_defaults=True):
        raise InputError(
            f"--separator, --decimal, --missing and --date-format are for CSV, and {url} is {kind}"
        )
    if kind == "Parquet":
        return _parquet_rows(url, keys)
    rows = _json_rows(url, one_on_each_line=suffix == ".jsonl")
    named = _key_columns(url, keys, {name for row in rows for name in row.cells}) if rows else {}
    return (row._replace(keys={k: row.cells.get(c) for k, c in named.items()}) for row in rows)


def _key_columns(url: str, keys: Sequence[str], columns: Collection[str]) -> dict[str, str]:
    """Return each key's column, as the file spells it."""
    spellings = {key_of(column): column for column in columns}
    if absent := [key for key in keys if key_of(key) not in spellings]:
        raise InputError(f"{url} has no key column {absent[0]}; it has {listed(columns)}")
    return {key: key if key in columns else spellings[key_of(key)] for key in keys}


def _csv_rows(url: str, layout: CsvFormat, keys: Sequence[str]) -> Iterator[Row]:
    """Use the standard pipeline's reader, so that a cell means what it did in training."""
    from tfx_convoy.data.tables.csv.file import CsvFile

    file = CsvFile(url, layout)
    if not sum(map(len, file.blocks())):  # Only all of a column shows its decimal mark.
        return
    names = {name: key_of(name) for name in file.header if name}
    _key_columns(url, keys, names)
    file.marks = file.evidence.marks(set(names.values()), layout.decimal)
    for written, plain in file.as_written_and_plain():
        for line, texts, numbers in zip(written.lines, written.rows(), plain.rows(), strict=True):
            cells = {
                name: CsvCell(texts[key], numbers[key]) if key in texts else None
                for name, key in names.items()
            }
            own = ({key: row.get(key_of(key)) for key in keys} for row in (texts, numbers))
            yield Row(f"line {line} of {url}", cells, *own)


def _parquet_rows(url: str, keys: Sequence[str]) -> Iterator[Row]:
    import pyarrow as pa

    from tfx_convoy.data.parquet import columns
    from tfx_convoy.data.parquet.file import open_parquet
    from tfx_convoy.data.tables.parquet_file import split_into_rows

    numbers = itertools.count(1)
    with open_parquet(url) as file:
        named = _key_columns(url, keys, file.empty)
        if lists := [key for key, column in named.items() if file.empty[column].lists]:
            raise InputError(f"{lists[0]} in {url} holds lists; name a key with one value a row")
        for batch in file.batches(file.empty):
            cells: list[dict[str, ParquetCell]] = [{} for _ in range(batch.rows)]
            kept: list[dict[str, Any]] = [{} for _ in range(batch.rows)]
            for name, leaf in batch.leaves.items():
                forms = columns.converted(leaf.values, "string"), columns.numbers(leaf.values)
                for row, *cell in zip(
                    cells, *(split_into_rows(leaf, f.to_pylist()) for f in forms), strict=True
                ):
                    row[name] = ParquetCell(*cell)
            for key, column in named.items():
                leaf = batch.leaves[column]
                for own, values in zip(kept, split_into_rows(leaf, list(leaf.values)), strict=True):
                    own[key] = values[0] if values else pa.scalar(None, leaf.values.type)
            for row, own in zip(cells, kept, strict=True):
                yield Row(f"row {next(numbers)} of {url}", row, own)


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
        if isinstance(value, dict) and isinstance(value.get("instances"), list):
            value = value["instances"]  # A proxy logs the body of a REST request like this.
        values += value if isinstance(value, list) else [value]
    rows = [Row(f"row {number} of {url}", value) for number, value in enumerate(values, 1)]
    for row in rows:
        if not isinstance(row.cells, dict):
            raise InputError(f'{row.place} is no object; write rows as in [{{"fare": 9.5}}]')
    return rows
