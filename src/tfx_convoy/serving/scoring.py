"""Sends rows to a served model, with the types that its signatures ask for."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.data.csv.reading import key_of, kind_of, number_in
from tfx_convoy.errors import InputError, listed
from tfx_convoy.run.training_record import NAMED_SIGNATURE
from tfx_convoy.serving import graph, requests, rest_json
from tfx_convoy.serving.client import Client, Target
from tfx_convoy.serving.rows import CsvCell, Row

_BATCH = 64


def score(client: Client, target: Target, signature: str, rows: list[Row]) -> Iterator[Any]:
    """Yield each row's outputs, by name."""
    version, signatures = client.metadata(target)
    target = Target(target.name, version)  # a label may move between two batches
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
    if missing := [name for name, column in sources.items() if column is None]:
        raise InputError(
            f"the model needs {listed(missing)}, but the rows have {listed(columns)}; "
            "add or rename the columns"
        )

    def ask(batch: list[bytes]) -> requests.Arrays:
        return client.predict(target, signature, requests.inputs_for(definition, batch))

    rows = [Row(place, {n: cells.get(c or n) for n, c in sources.items()}) for place, cells in rows]
    examples = [_example(row, kinds) for row in rows]
    for start in range(0, len(examples), _BATCH):
        batch = examples[start : start + _BATCH]
        try:
            outputs = ask(batch)
        except InputError:  # the server does not say which row it was
            for row, one in zip(rows[start:], batch, strict=False):
                try:
                    ask([one])
                except InputError as error:
                    raise InputError(f"{row.place}: {error}") from None
            raise
        for index in range(len(batch)):
            yield {
                name: rest_json.to_json(
                    array[index] if array.shape[:1] == (len(batch),) else array, as_base64=False
                )
                for name, array in sorted(outputs.items())
            }


def _kind(dtype: tf.DType) -> type:
    return str if dtype == tf.string else float if dtype.is_floating else int


def _likely_kind(cells: list[Any]) -> type:
    """As CsvExampleGen decides it: the narrowest type that fits the whole column."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            if all(isinstance(item, int | kind) for cell in cells for item in _items(cell, kind)):
                return kind
    return str


def _items(cell: Any, kind: type) -> list[Any]:
    if cell is None or cell == "":
        return []
    if not isinstance(cell, CsvCell):
        return list(np.array(cell, object).ravel())
    if kind is str:
        return [cell.text]
    if cell.text.startswith("["):
        return _items(json.loads(cell.text), kind)
    if kind_of(*cell) == "text" or not math.isfinite(number_in(*cell)):
        raise ValueError
    with contextlib.suppress(ValueError):
        return [int(cell.text)]
    return [number_in(*cell)]


def _example(row: Row, kinds: dict[str, type]) -> bytes:
    example = tf.train.Example()
    for name, kind in kinds.items():
        cell = row.cells.get(name)
        try:
            items = _items(cell, kind)
            if not all(
                isinstance(i, str) == (kind is str) and (kind is float or kind(i) == i)
                for i in items
            ):
                raise ValueError
            if items:
                feature = example.features.feature[name]
                lists = {
                    str: feature.bytes_list,
                    float: feature.float_list,
                    int: feature.int64_list,
                }
                lists[kind].value.extend(i.encode() if kind is str else kind(i) for i in items)
        except (ValueError, TypeError, OverflowError):
            wanted = {str: "text", float: "a number", int: "a whole number"}[kind]
            wanted += ", or give --decimal or --missing" if isinstance(cell, CsvCell) else ""
            raise InputError(f"{row.place} has {cell!r:.60} for {name}; write {wanted}") from None
    return bytes(example.SerializeToString())
