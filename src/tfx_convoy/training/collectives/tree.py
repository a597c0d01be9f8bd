"""The one order in which shards are added up: each half of them first, and then the two halves.

A node is a range of shards. Whoever holds all of a node can add it up alone, so a sum has the same
bits however the shards are shared out.

The additions are NumPy's, since TensorFlow may regroup a chain of them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.training.collectives.reducer import AddRows


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2  # as between two workers, which so hold one node each
    return node[:middle], node[middle:]


def whole_nodes(shards: range, root: range) -> list[range]:
    """The fewest nodes that make up these shards, in order."""
    if shards.start <= root.start and root.stop <= shards.stop:
        return [root]
    if shards.stop <= root.start or root.stop <= shards.start:
        return []
    return [node for half in _halves(root) for node in whole_nodes(shards, half)]


class PartialSums:
    """Two halves are added as soon as both are there, so few arrays are held at a time."""

    def __init__(self, root: range) -> None:
        self._sums: dict[range, NDArray[Any]] = {}
        self._parents: dict[range, tuple[range, range, range]] = {}
        nodes = [root]
        for node in nodes:
            if len(node) > 1:
                nodes += (halves := _halves(node))
                self._parents |= dict.fromkeys(halves, (node, *halves))

    def add(self, node: range, array: NDArray[Any]) -> None:
        """The array is not written to."""
        sums, spare = self._sums, None
        sums[node] = array
        while node in self._parents:
            node, left, right = self._parents[node]
            if left not in sums or right not in sums:
                return
            with np.errstate(all="ignore"):  # a loss scaler expects overflows
                sums[node] = spare = np.add(sums.pop(left), sums.pop(right), out=spare)

    def take(self, nodes: Iterable[range]) -> list[NDArray[Any]]:
        return [self._sums.pop(node) for node in nodes]


def adding(nodes: list[range], root: range) -> AddRows:
    """For rows that are the sums of these nodes."""
    sums = PartialSums(root)

    def add(rows: NDArray[Any], total: NDArray[Any]) -> None:
        for node, row in zip(nodes, rows, strict=True):
            sums.add(node, row)
        total[:] = sums.take([root])[0]

    return add
