"""Reads CSV text as a run does, and has the row hash as its formula states it, cell by cell."""

import contextlib
import datetime
import hashlib
import json
import unicodedata

from tfx_convoy.data.tables.cells import kind_of
from tfx_convoy.data.tables.hashes import row_hashes
from tfx_convoy.data.tables.kinds import columns_of
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.data.tables.survey import open_table, survey_file
from tfx_convoy.serving.requests import values_in


def examples_of(url, **settings):
    """Return each row's hash and its features."""
    layout = CsvFormat(**settings)
    survey = survey_file(str(url), layout)
    blocks = open_table(str(url), layout, survey.marks).examples(columns_of([survey], layout))
    return [
        (digest, values_in(record))
        for block, records in blocks
        for digest, record in zip(row_hashes(block).tolist(), records, strict=True)
    ]


def examples_in(folder, text, **settings):
    (folder / "table.csv").write_bytes(text.encode())
    return examples_of(folder / "table.csv", **settings)


def released_hash(row):
    values = [(key, value) for key, cell in row.items() if (value := _spelled(cell))]
    return int.from_bytes(hashlib.sha256(json.dumps(sorted(values)).encode()).digest()[:6])


def _spelled(cell):
    kind = kind_of(cell)
    if kind == "gap":
        return ""
    if kind == "integer":
        return str(int(cell))
    if kind == "number":
        return str(int(float(cell))) if float(cell).is_integer() else f"{float(cell):.7g}"
    if kind == "date":
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(cell.replace("UTC", "Z")).isoformat()
    text = unicodedata.normalize("NFC", cell).casefold()
    return {"true": "1", "false": "0"}.get(text, text)
