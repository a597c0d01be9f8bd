"""Sums up a span in a few numbers for each column, with which later spans are compared."""

import collections
import contextlib
import datetime
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tfx_convoy.data.tables.cells import Column
from tfx_convoy.data.tables.options import Kind
from tfx_convoy.data.tables.survey import FileSurvey, sample_of
from tfx_convoy.documents import Record

RANKS = np.linspace(0, 1, 41)
SIZE_RANKS = (0.5, 0.9)
_COMMON = 0.005
_FEWEST_SIZES = 8


class Estimate(NamedTuple):
    value: float
    error: float
    """It is the standard error."""


class ColumnSummary(Record):
    name: str
    kind: Kind
    rows: int
    """It counts those in the sample, with the empty ones."""
    filled: int
    distinct: int
    counts: dict[str, int] = Field(default_factory=dict)
    """They are those of the common values."""
    quantiles: list[float] = Field(default_factory=list)
    """Numbers and dates have them, at `RANKS`."""
    sizes: list[Estimate] = Field(default_factory=list)
    """They are the quantiles at `SIZE_RANKS` of the logarithms of the numbers other than 0."""

    def share(self, value: str) -> float:
        return self.counts.get(value, 0) / self.rows


class Summary(Record):
    rows: int
    hashed: int
    repeats: int
    """It tells how many of the `hashed` rows equal an earlier one."""
    header: dict[str, str]
    """It names all columns by their keys, whether they are read or not."""
    columns: dict[str, ColumnSummary]


def summarize(surveys: Sequence[FileSurvey], columns: Mapping[str, Column]) -> Summary:
    sample = sample_of(surveys, columns)
    hashes = [digest for survey in surveys for digest in survey.least_hashes]
    return Summary(
        rows=sum(survey.rows for survey in surveys),
        hashed=len(hashes),
        repeats=len(hashes) - len(set(hashes)),
        header={key: name for survey in surveys for key, name in survey.names.items()},
        columns={
            key: _summarize(column, [row[key] for row in sample if key in row], len(sample))
            for key, column in columns.items()
            if sample
        },
    )


def _summarize(column: Column, cells: list[str], rows: int) -> ColumnSummary:
    numbers = np.array([])
    if column.is_list:
        cells = [""] * len(cells)  # Only whether a row has a list is compared.
    elif column.kind == "date":
        numbers = np.array(_seconds(cells))
    elif column.kind != "text":
        numbers = np.array([*map(float, cells)])
        cells = [f"{number:.10g}" for number in numbers]
    counts, numbers = collections.Counter(cells), numbers[np.isfinite(numbers)]
    logarithms = np.log(np.abs(numbers[numbers != 0]))
    has_sizes = column.kind != "date" and len(logarithms) >= _FEWEST_SIZES
    return ColumnSummary(
        name=column.name,
        kind=column.kind,
        rows=rows,
        filled=len(cells),
        distinct=len(counts),
        counts={value: n for value, n in counts.items() if n >= max(2, _COMMON * rows)},
        quantiles=np.quantile(numbers, RANKS, method="nearest").tolist() if len(numbers) else [],
        sizes=[_quantile(logarithms, rank) for rank in SIZE_RANKS if has_sizes],
    )


def _seconds(cells: list[str]) -> list[float]:
    found = []
    for cell in cells:
        with contextlib.suppress(ValueError):  # The day may be the 31st of February.
            moment = datetime.datetime.fromisoformat(cell[:16])
            found.append(moment.replace(tzinfo=datetime.UTC).timestamp())
    return found


def _quantile(values: NDArray[np.float64], rank: float) -> Estimate:
    reach = 2 * math.sqrt(rank * (1 - rank) / len(values))
    low, middle, high = np.quantile(values, np.clip([rank - reach, rank, rank + reach], 0, 1))
    return Estimate(float(middle), float(high - low) / 4)
