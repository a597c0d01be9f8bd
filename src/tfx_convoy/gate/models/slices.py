"""Finds the slices of the rows on which models are compared apart."""

import itertools
from collections.abc import Iterator

import numpy as np

from tfx_convoy.gate.models.scores import FeatureArray, FeatureArrays, Mask

FEWEST_ROWS = 30
_MOST_VALUES = 24
_EDGES = (0.25, 0.5, 0.75)


def slices_of(features: FeatureArrays, fewest: int = FEWEST_ROWS) -> Iterator[tuple[str, Mask]]:
    """Yield a feature's common values, or else the quarters of its range, and its gaps."""
    for name, values in sorted(features.items()):
        for title, rows in _of_feature(name, values):
            if fewest <= rows.sum() < len(rows):
                yield title, rows


def gaps_in(values: FeatureArray) -> Mask:
    return np.asarray(np.isnan(values) if values.dtype.kind == "f" else values == "")


def _of_feature(name: str, values: FeatureArray) -> Iterator[tuple[str, Mask]]:
    is_numeric = values.dtype.kind == "f"
    is_empty = gaps_in(values)
    yield f"{name} is empty", is_empty
    distinct, counts = np.unique(values[~is_empty], return_counts=True)
    if not is_numeric or len(distinct) <= _MOST_VALUES:
        for value in distinct[np.argsort(-counts, kind="stable")[:_MOST_VALUES]]:
            yield f"{name}={value:g}" if is_numeric else f"{name}={value}", values == value
        return
    edges = np.unique(np.quantile(values[~is_empty], _EDGES, method="lower"))
    yield f"{name} up to {edges[0]:g}", values <= edges[0]
    for low, high in itertools.pairwise(edges):
        yield f"{name} over {low:g} up to {high:g}", (values > low) & (values <= high)
    yield f"{name} over {edges[-1]:g}", values > edges[-1]
