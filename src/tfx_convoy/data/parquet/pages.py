"""The packed form of Parquet rows, from which whole columns are cut with no parsing.

A page is a table with a fixed size for each row, followed by a heap. Numbers of a fixed shape stand
in the table. Lists and texts stand in the heap, row after row, and the table has their lengths.

An optional column of numbers also has a byte that says whether it is filled. A list of numbers is
one cell of the heap. Texts are two: their lengths, and their bytes.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.packing import parts
from tfx_convoy.data.parquet import examples
from tfx_convoy.data.parquet.columns import Leaf, offsets_of
from tfx_convoy.data.parquet.file import Batch
from tfx_convoy.run.rundir import PackedColumn

_BYTES = pa.large_binary()
_LENGTH: np.dtype[np.number] = np.dtype("<u4")
_NUMBERS: dict[str, np.dtype[np.number]] = {"int64": np.dtype("<i8"), "float32": np.dtype("<f4")}
_CELLS = "cells"


class MisfitError(Exception):
    """A row has more or fewer values than its column allows."""


class PackedRows:
    def __init__(self, table: NDArray[np.void], heap: pa.Array | None) -> None:
        self.table, self.heap = table, heap

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, some: slice) -> "PackedRows":
        return PackedRows(self.table[some], None if self.heap is None else self.heap[some])

    def take(self, places: NDArray[np.intp]) -> "PackedRows":
        return PackedRows(
            self.table.take(places), None if self.heap is None else self.heap.take(places)
        )

    @classmethod
    def concatenate(cls, pieces: Sequence[Self]) -> Self:
        heaps = [each.heap for each in pieces if each.heap is not None]
        table = np.concatenate([each.table for each in pieces])
        return cls(table, pa.concat_arrays(heaps) if heaps else None)


class PackedPart(NamedTuple):
    rows: PackedRows
    record_bytes: int
    """The rows would have this size as tf.Examples."""


class Layout:
    def __init__(self, columns: Sequence[PackedColumn]) -> None:
        self.columns = columns
        self._first_cells: dict[str, int] = {}
        fields: list[tuple[str, np.dtype[np.generic], tuple[int, ...]]] = []
        cells = 0
        for column in columns:
            if column.width and column.value_type != "string":
                fields.append(
                    (f"{column.name} values", _NUMBERS[column.value_type], (column.width,))
                )
                if not column.is_required:
                    fields.append((f"{column.name} filled", np.dtype(bool), ()))
            else:
                # Texts take two cells: one for their lengths, and one for their bytes.
                self._first_cells[column.name] = cells
                cells += 2 if column.value_type == "string" else 1
        self._fields = np.dtype([*fields, (_CELLS, _LENGTH, (cells,))])
        # NumPy moves a row with no fields as one piece.
        self._row = np.dtype((np.void, self._fields.itemsize))

    def cut(self, batches: Iterable[Batch]) -> Iterator[PackedPart]:
        """The sizes as tf.Examples decide, so that the order does not depend on the packing."""
        sized = ((self._rows(each), examples.sizes(each.leaves, each.rows)) for each in batches)
        return (
            PackedPart(PackedRows.concatenate(pieces), size) for pieces, size in parts.cut(sized)
        )

    def _rows(self, batch: Batch) -> PackedRows:
        table, cells = np.zeros(batch.rows, self._fields), []
        for column in self.columns:
            leaf = batch.leaves.get(column.name) or _absent(column, batch.rows)
            counts = np.diff(leaf.offsets)
            is_filled = counts == column.width
            is_full = is_filled.all()
            if column.width and not is_full and (column.is_required or counts[~is_filled].any()):
                raise MisfitError
            if column.name in self._first_cells:
                cells += _cells(leaf)
                continue
            values = leaf.values.to_numpy().reshape(-1, column.width)
            table[f"{column.name} values"][slice(None) if is_full else is_filled] = values
            if not column.is_required:
                table[f"{column.name} filled"] = is_filled
        for place, cell in enumerate(cells):
            table[_CELLS][:, place] = pc.binary_length(cell)
        heap = pc.binary_join_element_wise(*cells, pa.scalar(b"", _BYTES)) if cells else None
        return PackedRows(table.view(self._row), heap)

    def pages(self, rows: PackedRows, page_rows: int) -> list[bytes]:
        edges = np.append(np.arange(0, len(rows), page_rows), len(rows))
        tables = _pieces(rows.table.view(np.uint8).data, edges * self._row.itemsize)
        if rows.heap is None:
            return [*map(bytes, tables)]
        offsets, content = _buffers(rows.heap)
        return [*map(b"".join, zip(tables, _pieces(content, offsets[edges]), strict=True))]

    def rows_in(self, pages: Sequence[bytes | memoryview], counts: NDArray[np.int64]) -> PackedRows:
        """`counts` tells how many rows each page has."""
        if not self._first_cells:
            return PackedRows(np.frombuffer(b"".join(pages), self._row), None)
        split = [*zip(pages, (counts * self._row.itemsize).tolist(), strict=True)]
        table = np.frombuffer(b"".join([page[:size] for page, size in split]), self._row)
        cells = table.view(self._fields)[_CELLS]
        offsets = offsets_of(cells.ravel())[:: cells.shape[1]]
        return PackedRows(table, _binary(offsets, b"".join([page[size:] for page, size in split])))

    def leaves(self, rows: PackedRows) -> dict[str, Leaf]:
        table, found = rows.table.view(self._fields), {}
        cells = None
        if rows.heap is not None:
            offsets, content = _buffers(rows.heap)
            cells = _binary(offsets[0] + offsets_of(table[_CELLS].ravel()), content)
        for column in self.columns:
            if cells is not None and column.name in self._first_cells:
                places = np.arange(
                    self._first_cells[column.name], len(cells), table[_CELLS].shape[1]
                )
                found[column.name] = _leaf_in(cells, places, column)
                continue
            values = table[f"{column.name} values"]
            offsets = np.arange(len(rows) + 1) * values.shape[1]
            if not column.is_required:
                is_filled = table[f"{column.name} filled"]
                values, offsets = values[is_filled], offsets_of(is_filled * values.shape[1])
            found[column.name] = Leaf(pa.array(values.ravel()), offsets)
        return found


def _absent(column: PackedColumn, rows: int) -> Leaf:
    kind = _BYTES if column.value_type == "string" else pa.type_for_alias(column.value_type)
    return Leaf(pa.array([], kind), np.zeros(rows + 1, np.int64))


def _cells(leaf: Leaf) -> list[pa.Array]:
    if leaf.values.type != _BYTES:
        numbers = leaf.values.to_numpy()
        return [_binary(leaf.offsets * numbers.itemsize, numbers.data)]
    offsets, content = _buffers(leaf.values)
    lengths = np.diff(offsets).astype(_LENGTH)
    return [
        _binary(leaf.offsets * _LENGTH.itemsize, lengths.data),
        _binary(offsets[leaf.offsets], content),
    ]


def _leaf_in(cells: pa.Array, places: NDArray[np.intp], column: PackedColumn) -> Leaf:
    offsets, content = _buffers(cells.take(places))
    kind = _NUMBERS.get(column.value_type, _LENGTH)
    numbers = np.frombuffer(content[: offsets[-1]], kind)
    if column.value_type != "string":
        return Leaf(pa.array(numbers), offsets // kind.itemsize)
    texts = _binary(offsets_of(numbers), _buffers(cells.take(places + 1))[1])
    return Leaf(texts, offsets // kind.itemsize)


def _binary(offsets: NDArray[np.int64], content: bytes | memoryview) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets)), pa.py_buffer(content)]
    return pa.Array.from_buffers(_BYTES, len(offsets) - 1, buffers)


def _buffers(array: pa.Array) -> tuple[NDArray[np.int64], memoryview]:
    """Return where each of a binary array's values starts and the last ends, and their bytes."""
    _, offsets, content = array.buffers()
    edges = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return edges, memoryview(content or b"")


def _pieces(content: memoryview, edges: NDArray[np.int64]) -> list[memoryview]:
    return [content[start:stop] for start, stop in itertools.pairwise(edges.tolist())]
