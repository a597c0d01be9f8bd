"""What the feed needs from a program's data, and a batch as arrays."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfx_convoy.training import graphs

Place = dict[str, Any]
"""Plain data from which a source can go on."""


class Element(NamedTuple):
    """A batch that is not made yet."""

    checksum: int
    """It covers what the batch will be made from."""
    make: Callable[[], list[Any]]
    """Returns the batch's tensors."""


class Source(Protocol):
    """Every worker reads all elements, which is quick, and makes only some."""

    spec: Any
    """It has a None for each absent input."""
    is_lazy: bool
    """Whether making an element is work that can be shared out."""
    can_seek: bool
    reorders: bool
    """Whether it may run Python in another order than the program has asked for."""
    python: list[Any]
    """The program's objects and functions that making an element runs."""
    runs_python: bool
    """Whether reading or making an element runs any Python."""
    threads: int
    """So many elements may be made at a time."""
    unshared: list[str]
    """The stages whose work every worker does in full."""

    def begin_pass(self) -> None: ...

    def end_pass(self) -> Any:
        """Return what `refill` takes, which is plain data."""
        return []

    def refill(self, fillings: Any) -> None:
        """After a restart, fill the caches as they were."""
        return

    def mark(self) -> int:
        """Return a checksum of what all elements are made from. Call it before reading."""

    def read(self) -> Element | None: ...

    def place(self, *, after_hooks: bool) -> Place:
        """Return one at or before the next element, from which skipping is quick."""

    def seek(self, place: Place, index: int) -> None:
        """Let that element of the pass be the next."""

    def keep_order(self, index: int | None) -> None:
        """From now on run the Python in the program's own order, and go back to that element."""


def flat_batch(element: Any) -> list[Any]:
    return graphs.tensors_in(without_absent(element))


def without_absent(structure: Any) -> Any:
    """Keras has an absent input travel as an empty Optional."""

    def or_none(leaf: Any) -> Any:
        is_absent = isinstance(leaf, tf.experimental.Optional | tf.OptionalSpec)
        return None if is_absent or type(leaf).__name__ == "NoneTensorSpec" else leaf

    return tf.nest.map_structure(or_none, structure)


def checksum(tensors: Iterable[Any]) -> int:
    """Stored fits have these, so the formula must stay."""
    total = 0
    for tensor in tensors:
        if tensor.dtype is tf.string:
            shape, content = tuple(tensor.shape), tf.io.serialize_tensor(tensor).numpy()
        elif tensor.dtype is not tf.variant:
            array = np.asarray(tensor)
            shape, content = array.shape, array.reshape(-1).view(np.uint8)
        else:
            continue
        total = zlib.crc32(content, zlib.crc32(str(shape).encode(), total))
    return total


def chained(history: int, *checksums: int) -> int:
    """Add batches' checksums to that of all the batches before them."""
    return zlib.crc32(np.array(checksums, ">u4").tobytes(), history)
