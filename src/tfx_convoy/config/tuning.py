"""The settings of a search for hyperparameters."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tfx_convoy.config.options import Count, Name
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

MAX_TRIALS = 1000
MAX_PARALLEL = 64
FACTOR = 3
"""Each round keeps one in so many trials, and trains those so many times as long."""
_USUAL_ROUNDS = 3

Direction = Literal["min", "max"]
_USUAL: dict[Direction, str] = {
    "min": r"loss|err|entropy|hinge|divergence|perplexity|poisson|cosh|huber|\b(r?msl?e|map?e)\b",
    "max": r"accuracy|precision|recall|similarity|sensitivity|specificity|correlation"
    r"|\b(acc|auc|auroc|f1|fbeta|r2|iou|ndcg)\b",
}


class Tuning(Settings):
    trials: Annotated[Count, Field(le=MAX_TRIALS)]
    objective: Name
    """It is one of the evaluation's metrics."""
    direction: Direction | None = None
    """By default it follows from the metric's name."""
    parallel: Annotated[Count, Field(le=MAX_PARALLEL)] = 1
    rounds: Annotated[Count, Field(le=7)] | None = None
    """With 1, every trial trains to the end."""

    @model_validator(mode="after")
    def _check_direction(self) -> Self:
        if not self.direction and len(self._usual_directions) != 1:
            raise InputError(
                f"it is not known whether a higher {self.objective} is better; "
                "give the direction (--direction min, or max)"
            )
        return self

    @property
    def _usual_directions(self) -> list[Direction]:
        words = self.objective.lower().replace("_", " ")
        if words.endswith(" loss"):  # It is an output's, whose name may be anything.
            return ["min"]
        return [direction for direction, names in _USUAL.items() if re.search(names, words)]

    @property
    def sign(self) -> int:
        """Return the factor that makes a better score a lower one."""
        return 1 if (self.direction or self._usual_directions[0]) == "min" else -1

    def lengths(self, full: int) -> list[int]:
        """Return how far a trial has trained at the end of each round, in the unit of `full`."""
        fitting = sum(FACTOR**power <= self.trials for power in range(_USUAL_ROUNDS))
        lengths = sorted({-(-full // FACTOR**power) for power in range(self.rounds or fitting)})
        if self.rounds and len(lengths) < self.rounds:
            raise InputError(f"a length of {full} is too short for {self.rounds} rounds; use fewer")
        return lengths
