"""Fills a cache again as it was first filled, if a shuffle or noise comes before it.

Nothing tells whether a cache is full. But a full one reads no input, and so draws no seeds. So the
last pass that has drawn any is made again, as far as it went.
"""

from collections.abc import Callable
from typing import Any

from tfx_convoy.training.inputs.tf_data.iterators import FlatIterator, SeedCounter, State
from tfx_convoy.training.inputs.tf_data.stages import stages_in

Fillings = list[tuple[list[int], list[State], int]]
"""For such a pass it has the caches that drew, all counts at its start, and its length."""


class Caches:
    def __init__(self, variant: Any) -> None:
        self.fillings: Fillings = []
        self._counters = counters_in(variant)
        inputs = [each.inputs[0] for each in stages_in(variant) if each.kind == "cache"]
        self._behind = [[*map(self._counters.index, counters_in(each))] for each in inputs]

    def note_pass(self, start: list[State], length: int) -> None:
        """Call it at the end of one that has begun with these counts."""

        def has_moved(place: int) -> bool:
            return bytes(start[place]) != bytes(self._counters[place].get())

        if drew := [n for n, places in enumerate(self._behind) if any(map(has_moved, places))]:
            earlier = [each for each in self.fillings if not {*each[0]} <= {*drew}]
            self.fillings = [*earlier, (drew, start, length)]

    def fill(self, fillings: Fillings, begin: Callable[[], FlatIterator]) -> None:
        """The caller sets the counts afterwards."""
        for _, start, length in fillings:
            set_counts(self._counters, start)
            begin().skip(length)
        self.fillings = fillings


def counters_in(variant: Any) -> list[SeedCounter]:
    return [each.counter for each in stages_in(variant) if each.counter]


def set_counts(counters: list[SeedCounter], counts: list[State]) -> None:
    for counter, count in zip(counters, counts, strict=True):
        counter.set(count)
