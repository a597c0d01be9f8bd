"""How well a linear model does on a table, as a bar for a better model to clear."""

import collections
import datetime
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.data.tables.cells import Row, key_of, number_in
from tfx_convoy.data.tables.profile import Profile
from tfx_convoy.data.tables.splits import Splitter, row_hash
from tfx_convoy.errors import InputError

_MOST_CATEGORIES = 1000  # of all columns together
_PENALTIES = (0.1, 10, 1000)

Array = NDArray[np.float64]


def linear_score(rows: Sequence[Row], found: Profile, splitter: Splitter) -> float:
    """The RMSE, AUC or accuracy of ridge regression, on the pipeline's own two splits.

    It is scored on the rows that Evaluator will use, so the luck of the split is the same for both.
    """
    decimal = splitter.decimal
    used = set(map(key_of, [found.label.name, *found.features, *filter(None, [splitter.key])]))
    cells = [{key: row[key] for key in row.keys() & used} for row in rows]
    for_eval = np.array([splitter.part_of(row, row_hash(row, decimal)) == "eval" for row in cells])
    if for_eval.all() or not for_eval.any():
        raise InputError("there are too few different rows to set some aside; add more")
    inputs = np.column_stack([np.ones(len(cells)), *_features(cells, found, decimal)])
    truth = _truth(cells, found, decimal)
    known, mean = inputs[~for_eval], truth[~for_eval].mean(0)
    gram, moments = known.T @ known, known.T @ (truth[~for_eval] - mean)

    def score(penalty: float) -> float:
        weights = np.linalg.solve(gram + penalty * np.eye(len(gram)), moments)
        return _score(found, truth[for_eval], inputs[for_eval] @ weights + mean)

    scores = [*map(score, _PENALTIES)]
    return min(scores) if found.task == "regression" else max(scores)


def _features(rows: Sequence[Row], found: Profile, decimal: str) -> Iterator[Array]:
    for name in (*found.numeric, *found.dates):
        key, is_date = key_of(name), name in found.dates
        cells = (row.get(key) for row in rows)
        values = np.array([_number(cell, decimal, is_date=is_date) for cell in cells])
        if (known := values[np.isfinite(values)]).size and (spread := known.std()):
            yield np.nan_to_num((values - known.mean()) / spread, posinf=0, neginf=0)
    keys = [*map(key_of, found.categorical)]
    texts = {key: np.array([row.get(key, "") for row in rows], object) for key in keys}
    counts = collections.Counter((key, text) for key in keys for text in texts[key])
    for (key, text), _ in counts.most_common(_MOST_CATEGORIES):
        yield (texts[key] == text).astype(float)


def _number(cell: str | None, decimal: str, *, is_date: bool) -> float:
    try:
        if cell and is_date:
            return datetime.date.fromisoformat(cell[:10]).toordinal()
        return number_in(cell, decimal) if cell else np.nan
    except ValueError:  # such as the 31st of February
        return np.nan


def _truth(rows: Sequence[Row], found: Profile, decimal: str) -> Array:
    """A column for the label, or one for each class."""
    cells = [row[key_of(found.label.name)] for row in rows]
    values = cells if found.label.kind == "text" else [number_in(c, decimal) for c in cells]
    if found.task == "regression":
        return np.array(values, float)[:, None]
    return np.array([[value == one for one in found.classes] for value in values], float)


def _score(found: Profile, truth: Array, answers: Array) -> float:
    if found.task == "regression":
        return float(np.sqrt(np.mean((truth - answers) ** 2)))
    if found.task == "multiclass":
        return float(truth[np.arange(len(truth)), answers.argmax(1)].mean())
    positive, negative = answers[truth[:, 1] == 1, 1], np.sort(answers[truth[:, 1] == 0, 1])
    if not (positive.size and negative.size):
        return 0.5
    below = sum(np.searchsorted(negative, positive, side).sum() for side in ("left", "right"))
    return float(below / (2 * positive.size * negative.size))
