"""Guesses a table's task and its features."""

import collections
import re
import shlex
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfx_convoy.config.options import Problem
from tfx_convoy.data.tables.cells import Column, Row, key_of
from tfx_convoy.data.tables.leaks import gives_label_away
from tfx_convoy.errors import InputError

IS_A_KEY = "nearly every row has its own value"
_LEAKS = "it gives the label away; if it is known before the label is, give --keep {}"
_MOST_CLASSES = 200
_MOST_NUMBERED_CLASSES = 20
# It may have a currency, groups or a unit.
_AMOUNT = re.compile(r"[-+]?[^\w\s]? ?\d[\d.,'\s]*\D{0,4}")
_POSITIVE_WORDS = ("yes", "y", "true", "t")


class TableProfile(NamedTuple):
    label: Column
    task: Problem
    classes: list[str] | list[int] | list[float]
    """For a binary task, the positive one comes second."""
    mean: float
    spread: float
    numeric: list[str]
    categorical: list[str]
    dates: list[str]
    left_out: dict[str, str]
    """Each has its reason."""

    @property
    def features(self) -> list[str]:
        return [*self.numeric, *self.categorical, *self.dates]

    def without(self, column: str, reason: str) -> "TableProfile":
        numeric, categorical = (
            [n for n in names if n != column] for names in (self.numeric, self.categorical)
        )
        left_out = self.left_out | {column: reason}
        return self._replace(numeric=numeric, categorical=categorical, left_out=left_out)

    @property
    def meaning(self) -> str:
        """Say what the model's output stands for."""
        if self.task == "regression":
            return f"the value of {self.label.name}"
        if self.task == "binary":
            return f"the chance of {self.classes[1]!r}"
        return f"a chance for each of {self.classes}, in that order"


def profile(
    rows: Sequence[Row],
    columns: Mapping[str, Column],
    label: str,
    task: Problem | None,
    keep: Collection[str] = (),
) -> TableProfile:
    """The columns to `keep` are features even if they seem to give the label away."""
    key = key_of(label)
    column, cells = columns[key], [row[key] for row in rows if key in row]
    if column.is_list or column.kind == "date":
        held = "lists" if column.is_list else "dates"
        raise InputError(f"{column.name} holds {held}; name a --label with numbers or categories")
    numbers = [] if column.kind == "text" else [*map(float, cells)]
    counts = collections.Counter(numbers or cells)
    task = task or _likeliest_task(column, len(counts))
    fits = {
        "binary": len(counts) == 2,
        "multiclass": 2 <= len(counts) <= _MOST_CLASSES,
        "regression": len(set(numbers)) > 1,
    }
    if not fits[task]:
        raise InputError(
            f"{column.name} holds {len(counts)} different values of kind {column.kind}, which does "
            f"not suit a {task} task; name another --label, or give --task"
        )
    texts = sorted(set(cells), key=lambda cell: (cell.casefold() in _POSITIVE_WORDS, cell))
    values = sorted(set(map(int, cells))) if column.kind == "integer" else sorted(set(numbers))
    left_out = {c.name: why for k, c in columns.items() if k != key and (why := _flaw(rows, k, c))}
    kept = [each for k, each in columns.items() if k != key and each.name not in left_out]
    if not kept:
        raise InputError(f"no column but {column.name} could be learned from; add some")
    labels = (
        np.array(numbers)
        if task == "regression"
        else np.unique(numbers or cells, return_inverse=True)[1]
    )
    labelled = [row for row in rows if key in row]
    leaking = [
        each
        for each in kept
        if key_of(each.name) not in map(key_of, keep)
        and gives_label_away(labelled, key_of(each.name), each, labels)
    ]
    if len(leaking) < len(kept):  # If all leak, they are what there is to learn from.
        kept = [each for each in kept if each not in leaking]
        left_out |= {each.name: _LEAKS.format(shlex.quote(each.name)) for each in leaking}
    return TableProfile(
        label=column,
        task=task,
        classes=[] if task == "regression" else values or texts,
        mean=statistics.fmean(numbers or [0]),
        spread=statistics.pstdev(numbers or [0]),
        numeric=[each.name for each in kept if each.kind in ("integer", "number")],
        categorical=[each.name for each in kept if each.kind == "text"],
        dates=[each.name for each in kept if each.kind == "date"],
        left_out=left_out,
    )


def _likeliest_task(column: Column, distinct: int) -> Problem:
    if distinct <= 2:
        return "binary"
    is_numbered = column.kind == "integer" and distinct <= _MOST_NUMBERED_CLASSES
    return "multiclass" if column.kind == "text" or is_numbered else "regression"


def _flaw(rows: Sequence[Row], key: str, column: Column) -> str | None:
    cells = [row[key] for row in rows if key in row]
    if column.is_list:
        return "it holds lists"
    if len({row.get(key) for row in rows}) < 2:
        return "it never changes"
    is_key = column.kind == "text" or (column.kind == "integer" and key.endswith("id"))
    if not (is_key and len(set(cells)) > 0.9 * len(rows)):
        return None
    if all(map(_AMOUNT.fullmatch, cells)) and not all(cell.lstrip("-").isdigit() for cell in cells):
        return (
            f"it is text, such as {max(cells, key=len)!r}; "
            "write it as plain numbers of one unit, or give --decimal"
        )
    return IS_A_KEY
