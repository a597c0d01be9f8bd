"""Asks KerasTuner's Hyperband which values to try, and which trials to train further.

The oracle keeps nothing. Each time, it is told all scores anew, in the order of the trials. So its
choices follow from the seed and the scores, and never from which trial finished first.
This is the only use of KerasTuner's private methods.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import keras_tuner

from tfx_convoy.config.tuning import FACTOR
from tfx_convoy.run.search import Search, Trial
from tfx_convoy.system.scratch import scratch_folder

if TYPE_CHECKING:
    from keras_tuner.src.engine.trial import Trial as OracleTrial

Declare = Callable[[keras_tuner.HyperParameters], None]
"""It is a module's `hyperparameters_fn`."""


class _Bracket(keras_tuner.oracles.HyperbandOracle):  # type: ignore[misc]
    """Hyperband's first bracket, with as many trials as were asked for."""

    def __init__(
        self, space: keras_tuner.HyperParameters, size: int, rounds: int, seed: int
    ) -> None:
        self.size = size
        super().__init__(
            keras_tuner.Objective("score", "min"),
            max_epochs=FACTOR ** (rounds - 1),
            factor=FACTOR,
            seed=seed + 1,  # It takes 0 for none.
            hyperparameters=space,
        )
        self.verbose = 0
        # Its own 20 repeats in a row are soon drawn while a small grid still has sets left.
        self._max_collisions = 30 * size

    def _get_size(self, bracket_num: int, round_num: int) -> int:
        return int(-(-self.size // FACTOR**round_num))

    def _random_values(self) -> object:
        """The defaults come first, which shows what the search has gained."""
        return super()._random_values() if self.trials else dict(self.hyperparameters.values)

    def begin_round(self, number: int, declare: Declare) -> list["OracleTrial"]:
        trials: list[OracleTrial] = []
        while len(trials) < self._get_size(0, number):
            trial = self.create_trial(f"{number}-{len(trials)}")
            if trial.status != "RUNNING":  # The space has no other values.
                self.size = len(trials)
                break
            if not number:  # Some values may bring further hyperparameters with them.
                declare(trial.hyperparameters)
                self.update_space(trial.hyperparameters)
            trials.append(trial)
        return trials


@contextlib.contextmanager
def _bracket(declare: Declare, size: int, rounds: int, seed: int) -> Iterator[_Bracket]:
    declare(space := keras_tuner.HyperParameters())
    with scratch_folder() as (folder, _):
        oracle = _Bracket(space, size, rounds, seed)
        oracle._set_project_dir(folder, "oracle")
        yield oracle


def draw_trials(declare: Declare, count: int, seed: int) -> list[Trial]:
    """Fewer, if the space is small."""
    with _bracket(declare, count, 1, seed) as oracle:
        configs = [trial.hyperparameters.get_config() for trial in oracle.begin_round(0, declare)]
    for config in configs:
        config["values"] = {k: v for k, v in config["values"].items() if not k.startswith("tuner/")}
    return [Trial(number=n, hyperparameters=config) for n, config in enumerate(configs, 1)]


def due_trials(search: Search) -> list[Trial]:
    """Return those that lack a score in the earliest round that is not over.

    A trial that has failed counts as the worst in every round, so the next best takes its place.
    """

    def declare(space: keras_tuner.HyperParameters) -> None:
        """The values are drawn already, and any will do here."""
        space.Float("stand-in", 0, 1)

    with _bracket(declare, len(search.trials), len(search.lengths), 0) as oracle:
        trial_of: dict[str, Trial] = {}
        for number in range(len(search.lengths)):
            entries = oracle.begin_round(number, declare)
            for entry, first in zip(entries, search.trials, strict=False):
                before = entry.hyperparameters.values.get("tuner/trial_id")
                trial_of[entry.trial_id] = trial_of[before] if before else first
            trials = [trial_of[entry.trial_id] for entry in entries]
            if due := [each for each in trials if len(each.scores) <= number and not each.error]:
                return due
            for entry, trial in zip(entries, trials, strict=True):
                score = math.inf if trial.error else search.tuning.sign * trial.scores[number].value
                oracle.update_trial(entry.trial_id, {"score": score})
                entry.status = "COMPLETED"
                oracle.end_trial(entry)
    return []
