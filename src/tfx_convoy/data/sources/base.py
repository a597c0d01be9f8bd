"""What training needs from a kind of data file."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

FeatureSpec = dict[str, Any]
"""As `tf.io.parse_example` takes it."""


class RecordSource(Protocol):
    """Turns files into records, which are bytes, and records into features.

    Counting, shuffling and seeking are not its job: `data.packed` does those for every source.
    """

    record_name: str
    """For messages, as in "a tf.Example"."""

    def claims(self, url: str) -> bool:
        """Whether the file is of this kind."""

    def read(self, url: str, tap: Callable[[bytes], Any] = ...) -> Iterator[bytes]:
        """Yield the file's records in order, and show `tap` all of its raw bytes on the way."""

    def keys_in(self, record: bytes) -> set[str] | None:
        """The features that a record holds; None if it is not of this kind."""

    def parse(self, records: Any, spec: FeatureSpec) -> dict[str, Any]:
        """From a tensor of records to one for each feature. It must work in a graph."""

    def as_example(self, record: bytes, keys: set[str]) -> bytes:
        """A tf.Example of those features, as a request to the exported model would hold."""
