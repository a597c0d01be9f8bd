"""Scores a linear model on a table, as a bar for a better model to clear."""

import datetime
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.data.tables.blocks import Block
from tfx_convoy.data.tables.cells import Column, Row, key_of
from tfx_convoy.data.tables.hashes import parts_of, row_hashes
from tfx_convoy.data.tables.profile import TableProfile
from tfx_convoy.data.tables.splits import Splitter
from tfx_convoy.errors import InputError

_MOST_CATEGORIES = 1000  # It counts those of all columns together.
_PENALTIES = (0.1, 10, 1000)

Array = NDArray[np.float64]


def linear_score(
    rows: Sequence[Row], columns: Mapping[str, Column], found: TableProfile, splitter: Splitter
) -> float:
    """Return the RMSE, AUC or accuracy of ridge regression, on the pipeline's own two splits.

    It is scored on the rows that Evaluator will use, so the luck of the split is the same for both.
    """
    used = set(map(key_of, [found.label.name, *found.features, *filter(None, [splitter.key])]))
    block = Block.of_rows(sorted(used), rows)
    for_eval = parts_of(splitter, block, row_hashes(block), columns) == "eval"
    if for_eval.all() or not for_eval.any():
        raise InputError("there are too few different rows to set some aside; add more")
    inputs = np.stack([np.ones(len(rows)), *_features(rows, found)]).T
    truth = _truth(rows, found)
    known, mean = inputs[~for_eval], truth[~for_eval].mean(0)
    gram, moments = known.T @ known, known.T @ (truth[~for_eval] - mean)

    def score(penalty: float) -> float:
        weights = np.linalg.solve(gram + penalty * np.eye(len(gram)), moments)
        return _score(found, truth[for_eval], inputs[for_eval] @ weights + mean)

    scores = [*map(score, _PENALTIES)]
    return min(scores) if found.task == "regression" else max(scores)


def _features(rows: Sequence[Row], found: TableProfile) -> Iterator[Array]:
    for name in (*found.numeric, *found.dates):
        key, is_date = key_of(name), name in found.dates
        cells = (row.get(key) for row in rows)
        values = np.array([_number(cell, is_date=is_date) for cell in cells])
        if (known := values[np.isfinite(values)]).size and (spread := known.std()):
            yield np.nan_to_num((values - known.mean()) / spread, posinf=0, neginf=0)
    keys = [*map(key_of, found.categorical)]
    block = Block.of_rows(keys, rows)
    places = block.codes + len(block.values) * np.arange(len(keys))[:, None]
    categories, firsts, counts = np.unique(places, return_index=True, return_counts=True)
    for category in categories[np.lexsort([firsts, -counts])[:_MOST_CATEGORIES]]:
        yield (places[category // len(block.values)] == category).astype(float)


def _number(cell: str | None, *, is_date: bool) -> float:
    try:
        if cell and is_date:
            return datetime.date.fromisoformat(cell[:10]).toordinal()
        return float(cell) if cell else np.nan
    except ValueError:  # The day may be the 31st of February.
        return np.nan


def _truth(rows: Sequence[Row], found: TableProfile) -> Array:
    """Return a column for the label, or one for each class."""
    cells = [row[key_of(found.label.name)] for row in rows]
    values = cells if found.label.kind == "text" else [*map(float, cells)]
    if found.task == "regression":
        return np.array(values, float)[:, None]
    return np.array([[value == one for one in found.classes] for value in values], float)


def _score(found: TableProfile, truth: Array, answers: Array) -> float:
    if found.task == "regression":
        return float(np.sqrt(np.mean((truth - answers) ** 2)))
    if found.task == "multiclass":
        return float(truth[np.arange(len(truth)), answers.argmax(1)].mean())
    positive, negative = answers[truth[:, 1] == 1, 1], np.sort(answers[truth[:, 1] == 0, 1])
    if not (positive.size and negative.size):
        return 0.5
    below = sum(np.searchsorted(negative, positive, side).sum() for side in ("left", "right"))
    return float(below / (2 * positive.size * negative.size))
