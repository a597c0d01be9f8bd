"""A hash of each row's values, however they are spelled, and the split that follows from it.

It is the SHA-256 of the JSON of the row's sorted pairs of key and value. Stored spans and served
models rely on it, so the formula must stay.
"""

import contextlib
import datetime
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.tables import blocks
from tfx_convoy.data.tables.blocks import Block, changed, matches, one_by_one
from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.splits import PARTS, TEST_ONE_IN, Splitter

Hashes = NDArray[np.int64]

_HASH_BYTES = 6
_DIGITS = 7  # A model gets a float32, so further digits are only spelling.
_TRUTH_VALUES = {"true": "1", "false": "0"}
_AS_IN_JSON = r"[ !#-\[\]-~]*"
_POWERS = np.array([float(10**exponent) for exponent in range(12)])


def row_hashes(block: Block) -> Hashes:
    order, values = sorted(range(len(block.keys)), key=block.keys.__getitem__), _spelled(block)
    names = [json.dumps(block.keys[column]) for column in order]
    openings = [*(f'"], [{name}, "' for name in names), *(f'[[{name}, "' for name in names)]
    pieces = pa.concat_arrays([values, pa.array([*openings, '"]]', "[]"])]).cast(pa.large_string())

    # Each row is an opening and a value for each filled cell, and then an end.
    codes = block.codes[order].T
    is_filled = (np.asarray(pc.binary_length(values)) > 0)[codes]
    has_any, count = is_filled.any(1), len(order)
    picks = np.empty((len(block), 2 * count + 1), np.int32)
    picks[:, :-1:2], picks[:, 1::2] = len(values) + np.arange(count), codes
    picks[:, -1] = np.where(has_any, len(pieces) - 2, len(pieces) - 1)
    if count:
        picks[has_any, 2 * is_filled.argmax(1)[has_any]] += count
    is_picked = np.column_stack([is_filled.repeat(2, 1), np.ones(len(block), bool)])
    _, offsets, content = pieces.take(picks[is_picked]).buffers()
    edges = np.frombuffer(offsets, np.int64)[np.append(0, np.cumsum(is_picked.sum(1)))].tolist()

    text, sha256 = content.to_pybytes(), hashlib.sha256
    digests = b"".join([sha256(text[a:b]).digest() for a, b in itertools.pairwise(edges)])
    first_words = np.frombuffer(digests, ">u8")[::4]
    return np.asarray(first_words >> 8 * (8 - _HASH_BYTES), np.int64)


def parts_of(
    splitter: Splitter, block: Block, hashes: Hashes, columns: Mapping[str, Column]
) -> NDArray[np.str_]:
    """Name each row's part. Its hash decides, unless the row has a value for the split's key."""
    if splitter.key:
        cells = replace(block.only([key := key_of(splitter.key)]), keys=[""])
        kinds = cells.kinds[cells.codes[0]]
        has_key = kinds != blocks.EMPTY if columns[key].kind == "text" else kinds < blocks.GAP
        hashes = np.where(has_key, row_hashes(cells), hashes)
    rest, place = np.divmod(hashes, splitter.eval_one_in)
    train, evaluation, test = PARTS
    others = np.where(rest % TEST_ONE_IN, train, test)
    return np.where(place == splitter.eval_one_in - 1, evaluation, others)


def _spelled(block: Block) -> pa.Array:
    """Return one spelling for each value, as it stands inside JSON's quotes. A gap has none."""
    values, kinds = block.values, block.kinds
    values = changed(values, kinds == blocks.GAP, lambda gaps: [""] * len(gaps))
    values = changed(values, kinds == blocks.INTEGER, _integers)
    is_number = kinds == blocks.NUMBER
    values = changed(values, is_number, lambda _: _numbers(block.numbers[is_number]))
    values = changed(values, kinds == blocks.DATE, one_by_one(_date))
    return changed(values, kinds == blocks.TEXT, _texts)


def _integers(texts: pa.Array) -> pa.Array:
    return pc.ascii_ltrim(texts, "+").cast(pa.int64()).cast(pa.string())


def _numbers(numbers: NDArray[np.float64]) -> pa.Array:
    """NumPy rounds those of a usual size. Python does the others, and any that is near a tie."""
    size = np.abs(numbers)
    is_usual = (size >= 1e-4) & (size < 999_999)
    usual = np.where(is_usual, numbers, 1)
    scale = _POWERS[_DIGITS - 1 - np.floor(np.log10(np.abs(usual))).astype(int)]
    rounded = np.rint(scaled := usual * scale)
    is_usual &= (np.abs(scaled - rounded) < 0.499_999) & (np.abs(scaled) >= 10 ** (_DIGITS - 1))
    others = numbers[~is_usual].tolist()
    exact = [str(int(each)) if each.is_integer() else f"{each:.{_DIGITS}g}" for each in others]
    return changed(pa.array(rounded / scale).cast(pa.string()), ~is_usual, lambda _: exact)


def _date(cell: str) -> str:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(cell.replace("UTC", "Z")).isoformat()
    return _text(cell)


def _texts(texts: pa.Array) -> pa.Array:
    is_odd = ~matches(texts, _AS_IN_JSON) | matches(texts, "(?i)true|false")
    return changed(pc.ascii_lower(texts), is_odd, one_by_one(_text))


def _text(cell: str) -> str:
    text = unicodedata.normalize("NFC", cell).casefold()
    return json.dumps(_TRUTH_VALUES.get(text, text))[1:-1]
