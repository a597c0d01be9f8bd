"""Finds leaked labels and repeated entities, which make a model look better than it is."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.data.tables.cells import Column, Row

_FEWEST_ROWS = 50
_FEWEST_ERRORS = 10
_BIN_ROWS = 10
# Of the error of a constant guess, a column that gives the label away leaves no more than this.
_LEFT_BY_VALUES, _LEFT_BY_GAPS, _LEFT_OF_VARIANCE = 0.05, 0.1, 0.01
_FEWEST_PAIRS = 20
_LARGEST_ENTITY = 0.03  # It is a share of the rows.
_NAMES_AN_ID = re.compile(r"(id|key|(^|[\W_])(no|nr|number|customer|user|account|patient))$")


def gives_label_away(rows: Sequence[Row], key: str, column: Column, labels: NDArray[Any]) -> bool:
    """`labels` are each row's class as an integer, or its number as a float."""
    cells = [row.get(key, "") for row in rows]
    if len(rows) < _FEWEST_ROWS:
        return False
    is_empty = np.array(cells) == ""
    if labels.dtype.kind == "i" and _error_left(is_empty, labels) <= _LEFT_BY_GAPS:
        return True
    if column.kind == "date":  # Any label that follows the calendar would seem given away.
        return False
    groups = np.unique(cells, return_inverse=True)[1]
    if column.kind != "text":
        numbers = np.array([float(cell) if cell else np.inf for cell in cells])
        groups = np.searchsorted(np.sort(numbers), numbers) // _BIN_ROWS
    limit = _LEFT_BY_VALUES if labels.dtype.kind == "i" else _LEFT_OF_VARIANCE
    return _error_left(groups, labels) <= limit


def _error_left(groups: NDArray[Any], labels: NDArray[Any]) -> float:
    """Guess each row from the others of its group. Return the error as a share of a constant's."""
    groups = np.unique(groups, return_inverse=True)[1]
    if labels.dtype.kind == "i":
        own = np.eye(labels.max() + 1)[labels]
        counts = np.zeros((groups.max() + 1, own.shape[1]))
        np.add.at(counts, groups, own)
        guesses = (counts[groups] - own + own.mean(0)).argmax(1)
        errors = len(labels) - own.sum(0).max()
        return float((guesses != labels).sum() / errors) if errors >= _FEWEST_ERRORS else 1.0
    ranks = np.searchsorted(np.sort(labels), labels).astype(float)
    ranks -= ranks.mean()
    others = np.maximum(1, np.bincount(groups)[groups] - 1)
    guesses = (np.bincount(groups, ranks)[groups] - ranks) / others
    return float(np.mean((ranks - guesses) ** 2) / ranks.var())


class Entity(NamedTuple):
    """A column that names something which has several rows, such as a customer."""

    column: Column
    shares_label: bool
    """Its rows agree on the label far more often than any two rows do."""


def repeated_entity(
    rows: Sequence[Row], columns: Mapping[str, Column], label: str
) -> Entity | None:
    """Find the column whose rows are most alike, if they are near copies or it is an id."""
    facts = [key for key, column in columns.items() if column.kind != "date" and key != label]
    found = []
    for key in facts:
        is_named = bool(_NAMES_AN_ID.search(key))
        if columns[key].kind != "text" and not (is_named and columns[key].kind == "integer"):
            continue
        if pairs := _pairs(rows, key):
            alike = [_agreement(rows, pairs, other) for other in facts if other != key]
            likeness = float(np.mean([each for each in alike if each is not None] or 0))
            if is_named or likeness >= 0.5:
                shares_label = (_agreement(rows, pairs, label) or 0) >= 0.8
                found.append((likeness + is_named, key, shares_label))
    return Entity(columns[max(found)[1]], max(found)[2]) if found else None


def _pairs(rows: Sequence[Row], key: str) -> list[tuple[Row, Row]]:
    """Pair rows with the same value. A category such as a city has too few values to have any."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.get(key)].append(row)
    pairs = [pair for some in groups.values() for pair in itertools.pairwise(some)]
    is_fine = max(map(len, groups.values())) <= _LARGEST_ENTITY * len(rows) / 3
    return pairs if is_fine and len(pairs) >= _FEWEST_PAIRS else []


def _agreement(rows: Sequence[Row], pairs: Sequence[tuple[Row, Row]], key: str) -> float | None:
    """Cohen's kappa: 1 if each pair has one value, and 0 if no more do than by chance."""
    counts = collections.Counter(row.get(key) for row in rows)
    chance = sum(count**2 for count in counts.values()) / len(rows) ** 2
    same = sum(a.get(key) == b.get(key) for a, b in pairs) / len(pairs)
    return (same - chance) / (1 - chance) if chance < 1 else None
