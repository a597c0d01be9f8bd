"""Which record fills which row of which step: a pure function of the seed.

Row `slot` of step `step` has position `step * batch_size + slot`, and each run of `records`
positions is an epoch. An epoch lines its records up in shuffled blocks and deals that line out one
span at a time. Within a span each slot gets a consecutive piece, in shuffled order. So a replica,
which owns consecutive slots, reads whole blocks and nothing of its peers' share.

Changing anything here changes what a resumed run trains on, and needs a new format version.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_SPAN_BYTES = 16 << 20
_SPAN_RECORDS = 1 << 16
_BLOCKS_PER_SPAN = 256
_FEISTEL_ROUNDS = 6
_ROTATION, _BLOCKS, _ROWS = range(3)


def scramble(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Return a hash of whole numbers or arrays of them.

    NumPy's generators may change; this cannot.
    """
    state = np.zeros(1, np.uint64)
    for key in keys:  # This is the SplitMix64 finalizer.
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state = state ^ state >> np.uint64(31)
    return state


def permute(indices: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Return where a keyed permutation of `range(size)` sends `indices`, without building it."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << half) - 1)
    round_keys = scramble(key, np.arange(_FEISTEL_ROUNDS))
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), bool)
    # A Feistel network permutes a power of four; applying it again brings strays back in range.
    while outside.any():
        left, right = values[outside] >> np.uint64(half), values[outside] & mask
        for round_key in round_keys:
            left, right = right, left ^ scramble(right ^ round_key) & mask
        values[outside] = left << np.uint64(half) | right
        outside = values >= size
    return values.astype(np.int64)


@dataclass(frozen=True)
class DataOrder:
    records: int
    batch_size: int
    span: int
    """It tells how many positions are shuffled, and held in memory, together."""
    seed: int

    @classmethod
    def for_data(cls, records: int, record_bytes: int, batch_size: int, seed: int) -> Self:
        fitting = min(_SPAN_RECORDS, _SPAN_BYTES * records // max(1, record_bytes))
        return cls(records, batch_size, max(1, fitting // batch_size) * batch_size, seed)

    def record_ids(self, first_step: int, slots: range) -> Iterator[NDArray[np.int64]]:
        """Yield the records of `slots`, step after step without end, in pieces of up to a span."""
        position = first_step * self.batch_size
        while True:
            epoch, offset = divmod(position, self.records)
            start = position - offset % self.span
            stop = min(start + self.span, (epoch + 1) * self.records)
            positions, places = self._deal(start, stop, slots)
            wanted = places[positions >= position] - epoch * self.records
            yield self._line_up(epoch, wanted)
            position = stop

    def _deal(
        self, start: int, stop: int, slots: range
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the positions of `slots` in a span, and the place in line that each is dealt."""
        positions = np.arange(start, stop, dtype=np.int64)
        slot = positions % self.batch_size
        first_place = start + int(np.count_nonzero(slot < slots.start))
        own = (slot >= slots.start) & (slot < slots.stop)
        positions, slot = positions[own], slot[own]
        places = np.empty_like(positions)
        # What lexsort gives, but sooner: no two positions scramble alike.
        shuffled = np.argsort(scramble(self.seed, _ROWS, positions))
        narrow = slot[shuffled].astype(np.min_scalar_type(self.batch_size))
        by_slot = shuffled[np.argsort(narrow, stable=True)]
        places[by_slot] = first_place + np.arange(len(positions))
        return positions, places

    def _line_up(self, epoch: int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        block_size = max(1, min(self.span, self.records) // _BLOCKS_PER_SPAN)
        whole_blocks = self.records // block_size
        if not len(places):
            return places
        block_of_place = places // block_size
        blocks = np.arange(block_of_place.min(), block_of_place.max() + 1)
        block_of_place -= blocks[0]
        whole = blocks < whole_blocks
        key = int(scramble(self.seed, _BLOCKS, epoch)[0])
        blocks[whole] = permute(blocks[whole], whole_blocks, key)
        # Rotating moves the blocks' edges, and the short last block, from epoch to epoch.
        rotation = int(scramble(self.seed, _ROTATION, epoch)[0]) % self.records
        starts: NDArray[np.int64] = blocks[block_of_place] * block_size
        return (starts + places % block_size + rotation) % self.records
