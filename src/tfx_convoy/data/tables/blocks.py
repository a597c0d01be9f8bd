"""Holds a table as blocks of rows, in which each different cell is looked at only once."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.tables.cells import GAPS, PATTERNS, CellKind, Column, Row

KINDS: tuple[CellKind, ...] = ("integer", "number", "date", "text", "gap")
INTEGER, NUMBER, DATE, TEXT, GAP, EMPTY = range(len(KINDS) + 1)

Flags = NDArray[np.bool_]


def flags(array: pa.Array) -> Flags:
    return np.asarray(array.to_numpy(zero_copy_only=False))


def matches(texts: pa.Array, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def changed(
    texts: pa.Array, which: Flags, change: Callable[[pa.Array], pa.Array | list[str]]
) -> pa.Array:
    """Let `change` replace those that are marked. It returns an array or a list."""
    if not which.any():
        return texts
    new = change(texts.filter(which))
    replacements = pa.array(new, texts.type) if isinstance(new, list) else new
    return pc.replace_with_mask(texts, which, replacements)


def one_by_one(function: Callable[[str], str]) -> Callable[[pa.Array], list[str]]:
    return lambda texts: [*map(function, texts.to_pylist())]


def count_by_column(classes: NDArray[np.integer], count: int) -> NDArray[np.intp]:
    """Count how often each class, from 0 up to `count`, stands in each column of a block."""
    places = classes + count * np.arange(len(classes))[:, None]
    return np.bincount(places.ravel(), minlength=count * len(classes)).reshape(-1, count)


@dataclass(frozen=True)
class Block:
    keys: list[str]
    values: pa.Array
    """They are the different cells of all columns. An empty cell is an empty text."""
    codes: NDArray[np.int32]
    """By column and then by row, each is the place of a cell among the values."""
    lines: NDArray[np.int64]
    """A message names a row by this number."""

    @classmethod
    def of(cls, keys: list[str], columns: Sequence[pa.Array], lines: NDArray[np.int64]) -> Self:
        encoded = pa.concat_arrays([pa.array([], pa.string()), *columns]).dictionary_encode()
        codes = encoded.indices.to_numpy().reshape(len(keys), len(lines))
        return cls(keys, encoded.dictionary, codes, lines)

    @classmethod
    def of_rows(cls, keys: list[str], rows: Sequence[Row]) -> Self:
        columns = [pa.array([row.get(key, "") for row in rows], pa.string()) for key in keys]
        return cls.of(keys, columns, np.arange(len(rows)))

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def lengths(self) -> NDArray[np.int32]:
        return np.asarray(pc.binary_length(self.values))

    @functools.cached_property
    def kinds(self) -> NDArray[np.int8]:
        """Return that of each value, as its place in `KINDS`, or else `EMPTY`."""
        kinds = np.where(self.lengths, TEXT, EMPTY).astype(np.int8)
        places, rest = np.arange(len(kinds)), self.values
        for kind, pattern in PATTERNS.items():
            fits = matches(rest, pattern)
            kinds[places[fits]] = KINDS.index(kind)
            places, rest = places[~fits], rest.filter(~fits)
        kinds[places[flags(pc.is_in(pc.utf8_lower(rest), pa.array(GAPS)))]] = GAP
        return kinds

    @functools.cached_property
    def numbers(self) -> NDArray[np.float64]:
        """Return each value as a float, or else NaN."""
        numbers, is_number = np.full(len(self.values), np.nan), self.kinds <= NUMBER
        numbers[is_number] = self.values.filter(is_number).cast(pa.float64())
        return numbers

    def codes_of(self, keys: Iterable[str]) -> NDArray[np.int32]:
        places = {key: place for place, key in enumerate(self.keys)}
        return self.codes[[places[key] for key in keys]]

    def only(self, keys: Iterable[str]) -> Self:
        """Keep these columns, in this order."""
        kept = list(keys)
        if kept == self.keys:
            return self
        return self._with_codes(kept, self.codes_of(kept), self.lines)

    def take(self, rows: NDArray[np.integer | np.bool_]) -> Self:
        return self._with_codes(self.keys, self.codes[:, rows], self.lines[rows])

    def _with_codes(
        self, keys: list[str], codes: NDArray[np.integer], lines: NDArray[np.int64]
    ) -> Self:
        is_used = np.zeros(len(self.values), bool)
        is_used[codes] = True
        places = np.cumsum(is_used, dtype=np.int32) - 1
        return type(self)(keys, self.values.filter(is_used), places[codes], lines)

    def rewritten(self, keys: list[str], change: Callable[[Self], pa.Array]) -> Self:
        """`change` gets a block of these columns, and returns a new text for each value."""
        own, codes = self.only(keys), self.codes.copy()
        codes[[*map(self.keys.index, keys)]] = own.codes + len(self.values)
        values = pa.concat_arrays([self.values, change(own)])
        return replace(self, values=values)._with_codes(self.keys, codes, self.lines)

    def first(self, is_marked: Flags) -> tuple[str, int, str]:
        """Find the earliest cell whose value is marked. Return its key, its line and its text."""
        row, column = np.argwhere(is_marked[self.codes].T)[0]
        return self.keys[column], int(self.lines[row]), self.text(column, row)

    def text(self, column: int, row: int) -> str:
        return str(self.values[self.codes[column, row]].as_py())

    def rows(self) -> list[Row]:
        texts = self.values.to_numpy(zero_copy_only=False)[self.codes.T].tolist()
        return [{k: cell for k, cell in zip(self.keys, row, strict=True) if cell} for row in texts]


class Table(Protocol):
    """It reads one file."""

    url: str
    header: list[str]
    """It is known once the blocks have been asked for."""
    place_name: str
    """It says what the rows' numbers count."""
    lists: set[str]
    """These are the keys of the columns that hold several values in a row."""
    has_types: bool

    def blocks(self) -> Iterator[Block]: ...

    def kinds_in(self, block: Block) -> NDArray[np.int8]:
        """Return the kind of each cell, by column and then by row."""
        return block.kinds[block.codes]

    def examples(self, columns: Mapping[str, Column]) -> Iterator[tuple[Block, list[bytes]]]:
        """Yield the rows with these columns alone, as cells and as tf.Examples."""
