"""Any Arrow column as what a feature is: some integers, floats or texts in each row."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tfx_convoy.data.sources.base import ValueType

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400


class Leaf(NamedTuple):
    """A column with no structure left but its rows."""

    values: pa.Array
    offsets: NDArray[np.int64]
    """They say where each row's values start, and last where they end."""
    lists: tuple[NDArray[np.int64], ...] = ()
    """Each level of lists that the column had has their lengths here."""


def leaves_of(table: pa.RecordBatch) -> dict[str, Leaf]:
    """Keep the order of the file's own columns. A struct's field is named `struct.field`."""
    rows = np.arange(table.num_rows + 1)
    pairs = zip(table.schema.names, table.columns, strict=True)
    return dict(found for name, array in pairs for found in _leaves(name, Leaf(array, rows)))


def _leaves(name: str, column: Leaf) -> Iterator[tuple[str, Leaf]]:
    array, kind = column.values, column.values.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(name, column._replace(values=array.storage))
    elif pa.types.is_dictionary(kind):
        yield from _leaves(name, column._replace(values=array.dictionary_decode()))
    elif pa.types.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        yield from _leaves(name, column._replace(values=array.cast(entries)))
    elif pa.types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _leaves(f"{name}.{field.name}", column._replace(values=child))
    elif pa.types.is_nested(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = offsets_of(lengths)[column.offsets]
        yield from _leaves(name, Leaf(array.flatten(), offsets, (*column.lists, lengths)))
    elif column.lists or not array.null_count:
        yield name, column
    else:
        yield name, Leaf(array.drop_null(), offsets_of(array.is_valid().to_numpy(False)))


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def value_type(kind: pa.DataType) -> ValueType:
    """Return the one that holds such values best."""
    if pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0):
        return "float32"
    whole = pa.types.is_integer, pa.types.is_boolean, pa.types.is_temporal, pa.types.is_decimal
    return "int64" if any(test(kind) for test in whole) else "string"


def converted(values: pa.Array, wanted: ValueType) -> pa.Array:
    """Cast the values and fill the nulls. Raise ValueError where a value would become another."""
    if wanted == "string":
        return _texts(values).fill_null(b"")
    values = numbers(values)
    if wanted == "float32":
        return values.cast(pa.float32(), safe=False).fill_null(np.nan)
    if values.null_count:
        raise ValueError("a list holds a null, for which no integer can stand")
    # An unsigned 64-bit hash keeps its bits, and so stays apart from the others.
    return values.cast(pa.int64(), safe=values.type != pa.uint64())


def numbers(values: pa.Array) -> pa.Array:
    """Turn times into whole seconds. Any other type stays."""
    return _seconds(values) if pa.types.is_temporal(values.type) else values


def _texts(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        values = _seconds(values).cast(pa.timestamp("s"))
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    if value_type(values.type) != "string":
        values = values.cast(pa.large_string())
    return values.cast(pa.large_binary())


def _seconds(values: pa.Array) -> pa.Array:
    """Whole ones: since 1970 in UTC, since midnight, or of a duration."""
    kind = values.type
    ticks = values.view(pa.int64() if kind.bit_width == 64 else pa.int32()).cast(pa.int64())
    counts = ticks.fill_null(0).to_numpy()
    if pa.types.is_date32(kind):
        counts = counts * _DAY
    else:
        counts = counts // _TICKS[getattr(kind, "unit", "ms")]
    return pa.array(counts, mask=values.is_null().to_numpy(False))
