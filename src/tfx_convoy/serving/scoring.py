"""Sends rows to a model, with the types that its signatures ask for."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from tfx_convoy.data.tables.cells import is_gap, key_of, kind_of
from tfx_convoy.errors import InputError, listed
from tfx_convoy.run.training_record import NAMED_SIGNATURE
from tfx_convoy.serving import graph, requests
from tfx_convoy.serving.protocol import rest_json
from tfx_convoy.serving.protocol.client import ModelSpec, Predictor
from tfx_convoy.serving.rows import CsvCell, ParquetCell, Row

Encoder = Callable[[Row], bytes]

_BATCH = 64
_ROWS_IN_MEMORY = 20_000


def score(
    client: Predictor,
    target: ModelSpec,
    signature: str,
    rows: Iterable[Row],
    warn: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yield each row's keys and outputs, by name."""
    rest = iter(rows)
    version, signatures = client.metadata(target)
    target = ModelSpec(target.name, version)  # A label may move between two batches.
    while some := list(itertools.islice(rest, _ROWS_IN_MEMORY)):
        answers = _score_some(client, target, signatures, signature, some, warn)
        for row, outputs in zip(some, answers, strict=True):
            if both := row.keys.keys() & outputs.keys():
                raise InputError(f"the model has an output {min(both)} too; rename that key column")
            yield {**row.keys, **outputs}


def encoder(
    signatures: Mapping[str, SignatureDef],
    signature: str,
    rows: list[Row],
    warn: Callable[[str], None],
) -> Encoder:
    """Raise if these rows lack a column that the signature needs."""
    definition = graph.signature_named(signatures, signature)
    columns = sorted({name for row in rows for name in row.cells})
    typed = definition
    if requests.takes_examples(definition, columns):
        typed = signatures.get(NAMED_SIGNATURE)
    if typed:
        kinds = {name: _kind(tf.as_dtype(info.dtype)) for name, info in typed.inputs.items()}
    else:
        kinds = {name: _likely_kind([row.cells.get(name) for row in rows]) for name in columns}
    spellings = {key_of(column): column for column in columns}
    sources = {name: name if name in columns else spellings.get(key_of(name)) for name in kinds}
    absent = {name for name, column in sources.items() if column is None}
    optional = absent & set(typed.defaults) if typed and absent != sources.keys() else set()
    if absent - optional:
        raise InputError(
            f"the model needs {listed(absent - optional)}, but the rows have {listed(columns)}; "
            "add or rename the columns"
        )
    if optional:
        warn(f"no row has {listed(optional)}, which the model takes as missing")
    # Only a named input can tell a list of lists from one list.
    stepped = {n for n, i in definition.inputs.items() if graph.shape_of(i).rank is None}

    def encode(row: Row) -> bytes:
        cells = {name: row.cells.get(column or name) for name, column in sources.items()}
        return _example(Row(row.place, cells), kinds, stepped)

    return encode


def _score_some(
    client: Predictor,
    target: ModelSpec,
    signatures: Mapping[str, SignatureDef],
    signature: str,
    rows: list[Row],
    warn: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    definition = graph.signature_named(signatures, signature)

    def ask(batch: list[bytes]) -> requests.Arrays:
        return client.predict(target, signature, requests.inputs_for(definition, batch))

    examples = [*map(encoder(signatures, signature, rows, warn), rows)]
    for start in range(0, len(examples), _BATCH):
        batch = examples[start : start + _BATCH]
        try:
            outputs = ask(batch)
        except InputError:  # The server does not say which row it was.
            for row, one in zip(rows[start:], batch, strict=False):
                try:
                    ask([one])
                except InputError as error:
                    raise InputError(f"{row.place}: {_in_plain_words(error)}") from None
            raise
        for index in range(len(batch)):
            yield {
                name: rest_json.to_json(
                    array[index] if array.shape[:1] == (len(batch),) else array, as_base64=False
                )
                for name, array in sorted(outputs.items())
            }


def _in_plain_words(error: InputError) -> str:
    if needed := re.search(r"Feature: (.+) \(data type: \w+\) is required", str(error)):
        return f"{needed[1]} is empty, but the model needs a value there; fill it in"
    return str(error)


def _kind(dtype: tf.DType) -> type:
    return str if dtype == tf.string else float if dtype.is_floating else int


def _likely_kind(cells: list[Any]) -> type:
    """Decide as CsvExampleGen does, on the narrowest type that fits the whole column."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if all(isinstance(item, int | kind) for cell in cells for item in _items(cell, kind)):
                return kind
    return str


def _items(cell: Any, kind: type) -> list[Any]:
    if cell is None or cell == "":
        return []
    if isinstance(cell, ParquetCell):
        is_empty = cell.texts in ([b""], [b"nan"]) and cell.numbers != ["nan"]
        return [] if is_empty else cell.texts if kind is str else list(map(_plain, cell.numbers))
    if not isinstance(cell, CsvCell):
        return list(np.array(cell, object).ravel())
    if kind is str:
        return [cell.text]
    if is_gap(cell.text):
        return []
    if cell.text.startswith("["):
        return _items(json.loads(cell.text), kind)
    if kind_of(cell.plain) not in ("integer", "number") or not math.isfinite(float(cell.plain)):
        raise ValueError
    with contextlib.suppress(ValueError):
        return [int(cell.plain)]
    return [float(cell.plain)]


def _plain(number: Any) -> Any:
    """Read it as training does: a null in a list is NaN, and an unsigned hash keeps its bits."""
    if isinstance(number, str | bytes):
        return number
    if number is None or not isinstance(number, int):
        return math.nan if number is None else float(number)
    return number - (1 << 64) if number >= 1 << 63 else number


def _fill(feature: tf.train.Feature, items: list[Any], kind: type) -> None:
    for item in items:
        if isinstance(item, str | bytes) != (kind is str) or (kind is int and int(item) != item):
            raise ValueError
    if kind is str:
        feature.bytes_list.value.extend(i.encode() if isinstance(i, str) else i for i in items)
    else:
        (feature.int64_list if kind is int else feature.float_list).value.extend(map(kind, items))


def _example(row: Row, kinds: dict[str, type], stepped: set[str]) -> bytes:
    example = tf.train.SequenceExample()
    for name, kind in kinds.items():
        cell = row.cells.get(name)
        try:
            if name in stepped and isinstance(cell, list) and cell and isinstance(cell[0], list):
                steps = example.feature_lists.feature_list[name].feature
                for step in cell:
                    _fill(steps.add(), _items(step, kind), kind)
            elif items := _items(cell, kind):
                _fill(example.context.feature[name], items, kind)
        except (ValueError, TypeError, OverflowError):
            wanted = {str: "text", float: "a number", int: "a whole number"}[kind]
            wanted += ", or give --decimal or --missing" if isinstance(cell, CsvCell) else ""
            raise InputError(f"{row.place} has {cell!r:.60} for {name}; write {wanted}") from None
    return bytes(example.SerializeToString())
