"""What training needs from a kind of data file."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol

from tfx_convoy.documents import Record

FeatureConfig = Any
"""It is a `tf.io.FixedLenFeature` or one of its kin, which share no base class."""
FeatureSpec = dict[str, FeatureConfig]
"""It is what `tf.io.parse_example` takes."""
ValueType = Literal["int64", "float32", "string"]
Wanted = Mapping[str, ValueType]
"""They are the features in use, by their names in the data."""
Tap = Callable[[bytes], object]


class ColumnSchema(Record):
    value_type: ValueType
    shape: list[int] | None
    """It is that of each row's values, or None for lists that differ in length."""
    has_gaps: bool


class Selection(Record):
    """What decides the records of a file of which only some columns are read."""

    byte_ranges: list[tuple[int, int]]
    settings: str
    """It is all but those bytes."""


class RecordSource(Protocol):
    """Turns files into serialized tf.Examples or tf.SequenceExamples, without TensorFlow.

    Counting, shuffling and seeking are not its job: packing does those for every source.
    """

    name: str

    def claims(self, url: str) -> bool:
        """Tell whether the file is of this kind."""

    def read(self, url: str, wanted: Wanted, tap: Tap) -> Iterator[list[bytes]]:
        """Yield the records in order, in batches. With no `selection`, `tap` gets the raw bytes."""

    # The rest is for files that have a schema.

    def selection(self, url: str, wanted: Wanted) -> Selection | None:
        return None

    def column_names(self, url: str) -> list[str] | None:
        return None

    def columns(self, urls: list[str]) -> dict[str, ColumnSchema] | None:
        """Describe them as they are over all the files."""
        return None
