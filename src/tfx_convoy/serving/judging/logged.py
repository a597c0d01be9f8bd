"""Reads logged requests as tf.Examples, and joins the labels that came later."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfx_convoy.data.sources.tfrecord import is_tfrecord, read_records
from tfx_convoy.data.tables.cells import is_gap, key_of, kind_of
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError, listed
from tfx_convoy.gate.models.scores import Floats
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving import requests, scoring
from tfx_convoy.serving.judging.scorer import LoadedModel, skipping_failures
from tfx_convoy.serving.rows import Row, files_of_rows, read_rows

MOST_ROWS = 200_000


class Logged(NamedTuple):
    records: list[bytes]
    cells: dict[str, list[str | None]]
    """It has the cells of each column that was asked for, as text."""
    unread: list[str]
    """It tells why some rows could not be made into requests."""


def read_requests(
    url: str, layout: CsvFormat, columns: Sequence[str], models: Sequence[LoadedModel]
) -> Logged:
    """Return the newest `MOST_ROWS`. A request has every feature that any of the models takes."""
    files = [file.url for file in files_of_rows(url)]
    if is_tfrecord(files[0]):
        records = [*collections.deque((r for f in files for r in read_records(f)), MOST_ROWS)]
        values = [*map(requests.values_in, records)]
        names = {name for row in values for name in row}
        if absent := [column for column in columns if column not in names]:
            raise InputError(f"{url} has no feature {absent[0]}; it has {listed(names)}")
        cells = {c: [_text((row.get(c) or [None])[0]) for row in values] for c in columns}
        return Logged(records, cells, [])
    rows = [*collections.deque(read_rows(url, layout, columns), MOST_ROWS)]
    encoders = [*_encoders(rows, models)]
    logged = Logged([], {column: [] for column in columns}, [])
    for row in rows:
        try:
            parts = [encode(row) for encode in reversed(encoders)]
        except InputError as error:
            logged.unread.append(str(error))
            continue
        logged.records.append(
            tf.train.SequenceExample.FromString(b"".join(parts)).SerializeToString()
        )
        for column, found in logged.cells.items():
            found.append(_text((row.plain_keys or row.keys)[column]))
    if not logged.records:
        raise InputError(logged.unread[0])
    return logged


def _encoders(rows: list[Row], models: Sequence[LoadedModel]) -> Iterator[scoring.Encoder]:
    """A later model that needs a column which no row has will fail on each, and so be judged."""
    for place, model in enumerate(models):
        signatures = model.session.meta_graph.signature_def
        try:
            yield scoring.encoder(signatures, DEFAULT_SIGNATURE, rows, lambda _: None)
        except InputError:
            if not place:
                raise


def _text(cell: object) -> str | None:
    """Return one spelling for a key or a label, whichever kind of file it comes from."""
    cell = cell.as_py() if hasattr(cell, "as_py") else cell
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, str) and kind_of(cell) == "number":
        cell = float(cell)
    if isinstance(cell, bool) or (isinstance(cell, float) and cell.is_integer()):
        cell = int(cell)
    return None if cell is None or cell == "" or cell != cell else str(cell)  # NaN is not itself


def late_labels(
    url: str, layout: CsvFormat, key: str, label_key: str | None
) -> tuple[str, dict[str, str]]:
    """Return the label's column, and by key its cells.

    Of two labels for one key, the later counts.
    """
    if not label_key:
        others = [n for n in next(read_rows(url, layout, [key])).cells if key_of(n) != key_of(key)]
        if len(others) != 1:
            raise InputError(f"{url} has {listed(others)} besides {key}; name one as --label-key")
        (label_key,) = others
    rows = (row.plain_keys or row.keys for row in read_rows(url, layout, [key, label_key]))
    pairs = ((_text(row[key]), _text(row[label_key])) for row in rows)
    return label_key, {name: label for name, label in pairs if name and label}


def truth_of(
    model: LoadedModel, records: list[bytes], column: str, labels: list[str | None], output: str
) -> Floats:
    """Return the labels as the model's loss takes them, with NaN where a row has none.

    If its Transform makes the `output` from that column, it does so here too.
    """
    places = [place for place, label in enumerate(labels) if label and not is_gap(label)]
    texts, some = [str(labels[place]) for place in places], [records[place] for place in places]
    found = _transformed(model, some, column, texts, output) if places else np.zeros((0, 1))
    if found is None:
        if wrong := [text for text in texts if kind_of(text) not in ("integer", "number")]:
            raise InputError(
                f"{column} holds {wrong[0]!r}, and the model makes no label from that column; "
                "name the column that it was trained on, or give numbers"
            )
        found = np.array(texts, float)[:, None]
    truth = np.full((len(records), found.shape[1]), np.nan)
    truth[places] = found
    return truth


def _transformed(
    model: LoadedModel, records: list[bytes], column: str, texts: list[str], output: str
) -> Floats | None:
    def made(kind: type | None, count: int) -> Floats:
        some = [_with(r, column, t, kind) for r, t in zip(records[:count], texts, strict=False)]
        return skipping_failures(lambda batch: model.column(output, batch), some)[0]

    if not model.transforms_into(output):
        return None
    # A model does not tell which type the column has, and refuses the wrong ones.
    for kind in (int, float, str):
        if np.isfinite(made(kind, 8)).any():
            found = made(kind, len(records))
            return (
                None
                if np.array_equal(found[:64], made(None, 64)) and len(set(texts[:64])) > 1
                else found
            )
    return None


def _with(record: bytes, column: str, text: str, kind: type | None) -> bytes:
    example = tf.train.SequenceExample.FromString(record)
    example.context.feature.pop(column, None)
    if kind is int and kind_of(text) == "integer":
        example.context.feature[column].int64_list.value.append(int(text))
    elif kind is float and kind_of(text) in ("integer", "number"):
        example.context.feature[column].float_list.value.append(float(text))
    elif kind:
        example.context.feature[column].bytes_list.value.append(text.encode())
    return bytes(example.SerializeToString())
