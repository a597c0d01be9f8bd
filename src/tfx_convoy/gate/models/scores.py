"""Holds labelled rows and a model's outputs for them, and computes its losses."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfx_convoy.config.options import Problem
from tfx_convoy.errors import InputError
from tfx_convoy.gate.manifest import Shard

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
FeatureArray = NDArray[Any]
"""It has one value for each row: floats with NaN for a gap, or else texts with ''."""
FeatureArrays = Mapping[str, FeatureArray]

_LEAST_CHANCE = 1e-4  # One confident mistake would otherwise decide a comparison.
_SCALING_ROUNDS = 30


class UnscoredError(InputError):
    """A model can score none of the rows."""


class LabelledRows(NamedTuple):
    records: list[bytes]
    features: FeatureArrays
    origins: NDArray[np.int64]
    """Each is the place of a row's shard among those that were read."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """`truth` and `outputs` have a column for each class, or for each predicted number."""

    is_regression: bool
    truth: Floats
    outputs: Floats
    weights: Floats
    """0 for a row that the model cannot score."""

    @classmethod
    def of(
        cls, task: Problem, labels: ArrayLike, outputs: ArrayLike, weights: ArrayLike | None = None
    ) -> Self:
        rows = len(np.asarray(labels))
        truth, answers = (np.asarray(each, float).reshape(rows, -1) for each in (labels, outputs))
        if task == "binary" and truth.shape[1] == answers.shape[1] == 1:
            truth, answers = (np.hstack([1 - each, each]) for each in (truth, answers))
        elif task == "multiclass" and truth.shape[1] == 1:
            truth = (truth == np.arange(answers.shape[1])).astype(float)
        elif task == "binary":
            raise UnscoredError("a binary model has one output and one label for a row")
        if truth.shape != answers.shape:
            raise UnscoredError(
                f"a {task} model's {answers.shape[1]} outputs do not match {truth.shape[1]} labels"
            )
        is_fit = np.isfinite(truth).all(1) & np.isfinite(answers).all(1)
        weights = np.ones(rows) if weights is None else np.asarray(weights, float).reshape(rows)
        truth, answers = (np.where(is_fit[:, None], each, 0) for each in (truth, answers))
        return cls(task == "regression", truth, answers, np.where(is_fit, weights, 0))

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Mask) -> Self:
        return type(self)(
            self.is_regression, self.truth[rows], self.outputs[rows], self.weights[rows]
        )

    def mean(self, values: Floats) -> Floats:
        return np.asarray(np.average(values, 0, self.weights))

    def losses(self) -> Floats:
        """Return the squared error or the log loss.

        Both are least for a model that is calibrated.
        """
        if self.is_regression:
            return np.asarray(np.mean((self.truth - self.outputs) ** 2, 1))
        return np.asarray(-np.sum(self.truth * np.log(self.outputs.clip(_LEAST_CHANCE, 1)), 1))

    def loss(self) -> float:
        return float(self.mean(self.losses()))

    @property
    def loss_name(self) -> str:
        return "squared error" if self.is_regression else "log loss"

    def constant(self) -> Self:
        """Return those of a model that gives every row the mean label."""
        outputs = np.broadcast_to(self.mean(self.truth), self.truth.shape)
        return dataclasses.replace(self, outputs=outputs)

    def levelled(self) -> Self:
        """Shift the outputs until their mean is that of the labels."""
        target, outputs = self.mean(self.truth), self.outputs
        if self.is_regression:
            return dataclasses.replace(self, outputs=outputs + target - self.mean(outputs))
        outputs = outputs.clip(_LEAST_CHANCE)
        for _ in range(_SCALING_ROUNDS):
            outputs = outputs * target.clip(_LEAST_CHANCE) / self.mean(outputs)
            outputs /= outputs.sum(1, keepdims=True)
        return dataclasses.replace(self, outputs=outputs)


Loader = Callable[[Sequence[Shard]], LabelledRows]
Scorer = Callable[[LabelledRows], Scores]
