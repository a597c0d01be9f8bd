"""Writes scored rows to a file, which appears whole or not at all."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from tfx_convoy.errors import InputError
from tfx_convoy.storage import Store, mode_for_copy

Format = Literal["csv", "parquet", "jsonl"]
Scored = dict[str, Any]
_ROWS_AT_ONCE = 20_000
_FORMULA, _SIGNED_NUMBER = r"^\s*[-+=@]", r"^[-+][0-9.,]*([eE][-+]?[0-9]+)?$"


def format_of(url: str) -> str:
    if (suffix := PurePosixPath(url).suffix.lower()[1:]) not in get_args(Format):
        raise InputError(f"the output {url} has no known ending; use .csv, .parquet or .jsonl")
    return suffix


def json_line(row: Scored) -> str:
    plain = {k: v.as_py() if isinstance(v, pa.Scalar) else v for k, v in row.items()}
    return json.dumps(plain, default=str)


def write_rows(url: str, rows: Iterable[Scored], sources: list[str]) -> int:
    """Return how many there were. The file is as private as the `sources`, whose keys it has."""
    kind, count = format_of(url), 0
    store = Store(url).with_mode(mode_for_copy(sources, url))
    with store.writer("") as stream, contextlib.ExitStack() as stack:
        if kind == "jsonl":
            return sum(bool(stream.write(f"{json_line(row)}\n".encode())) for row in rows)
        writer = None
        for table in _tables(iter(rows)):
            table = _without_formulas(table) if kind == "csv" else table
            writer = writer or stack.enter_context(_writer(kind, stream, table.schema))
            writer.write_table(table)
            count += len(table)
    return count


def _without_formulas(table: pa.Table) -> pa.Table:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe leads it."""

    def as_text(cells: pa.Array) -> pa.Array:
        is_formula = pc.match_substring_regex(cells, _FORMULA)
        is_number = pc.match_substring_regex(cells, _SIGNED_NUMBER)
        led = pc.binary_join_element_wise("'", cells.cast(pa.string()), "")
        return pc.if_else(pc.and_not(is_formula, is_number), led, cells.cast(pa.string()))

    texts = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
    columns = [as_text(each) if each.type in texts else each for each in table.columns]
    return pa.table(columns, as_text(pa.array(table.column_names)).to_pylist())


def _writer(
    kind: str, stream: BinaryIO, schema: pa.Schema
) -> pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter:
    return (pyarrow.csv.CSVWriter if kind == "csv" else pyarrow.parquet.ParquetWriter)(
        stream, schema
    )


def _tables(rows: Iterator[Scored]) -> Iterator[pa.Table]:
    """Yield them all with the columns and types of the first."""
    schema = None
    while some := [*map(_flat, itertools.islice(rows, _ROWS_AT_ONCE))]:
        names = schema.names if schema else list(some[0])
        if any(list(row) != names for row in some):
            raise InputError("the rows' outputs differ in length; write them to a .jsonl file")
        try:
            table = pa.table({name: pa.array([row[name] for row in some]) for name in names})
            schema = schema or pa.schema(
                field.with_type(pa.string()) if pa.types.is_null(field.type) else field
                for field in table.schema
            )
            table = table.cast(schema)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(
                f"a key column has values of several types ({error}); write a .jsonl file"
            ) from None
        yield table


def _flat(row: Scored) -> Scored:
    """An output with several values gets a column for each, as in outputs_0."""
    flat = {}
    for name, value in row.items():
        values = np.array(value, object).ravel() if isinstance(value, list) else [value]
        for place, one in enumerate(values):
            flat[name if len(values) == 1 else f"{name}_{place}"] = one
    return flat
