"""A search's directory: its trials so far, each of which has a run directory inside."""

from typing import Literal

from pydantic import Field, JsonValue

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.config.tuning import Tuning
from tfx_convoy.documents import Document, Record
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.storage import Store
from tfx_convoy.system.linux import ProcessIdentity

SEARCH = "search.json"
BEST = "best_hyperparameters.json"
TRIALS = "trials"
CACHE = "cache"


class Score(Record):
    step: int
    value: float


class Trial(Record):
    number: int
    hyperparameters: dict[str, JsonValue]
    """They are in KerasTuner's format."""
    scores: list[Score] = Field(default_factory=list)
    """It has one for each round that it has finished."""
    metrics: Metrics = Field(default_factory=dict)
    error: str | None = None
    is_due: bool = False
    """It takes part in the round under way, and has not finished that."""

    @property
    def folder(self) -> str:
        return f"{TRIALS}/{self.number:03d}"

    @property
    def values(self) -> dict[str, JsonValue]:
        values = self.hyperparameters["values"]
        assert isinstance(values, dict)
        return values


class Search(Document):
    job: JobSpec
    """The trials have it in common. Its run directory is the search's."""
    tuning: Tuning
    lengths: list[int | None]
    """They are the steps or epochs at the end of each round. A run_fn may decide that by itself."""
    trials: list[Trial]
    state: Literal["searching", "finished", "stopped", "failed", "interrupted"] = "searching"
    owner: ProcessIdentity = Field(default_factory=ProcessIdentity.own)

    def ranking(self) -> list[Trial]:
        """Put the best first.

        One that has come further is ahead, since scores of two rounds differ.
        """

        def place(trial: Trial) -> tuple[bool, int, float]:
            last = self.tuning.sign * trial.scores[-1].value if trial.scores else 0
            return bool(trial.error), -len(trial.scores), last

        return sorted(self.trials, key=place)

    @property
    def best(self) -> Trial | None:
        return self.ranking()[0] if self.state == "finished" else None

    def state_of(self, trial: Trial) -> str:
        if trial.error:
            return "failed"
        if trial.is_due:
            return "pending"
        return "finished" if len(trial.scores) == len(self.lengths) else "stopped early"

    def public_fields(self) -> dict[str, JsonValue]:
        """Return what `status --json` prints."""
        trials: list[JsonValue] = [
            trial.model_dump(mode="json", exclude={"hyperparameters", "is_due"})
            | {
                "state": self.state_of(trial),
                "values": trial.values,
                "score": trial.scores[-1].value if trial.scores else None,
                "run_dir": f"{self.job.run_dir}/{trial.folder}",
            }
            for trial in self.trials
        ]
        return {
            "format_version": 1,  # This output only ever gains fields.
            "state": self.state,
            "objective": self.tuning.objective,
            "direction": "min" if self.tuning.sign > 0 else "max",
            "best_trial": self.best.number if self.best else None,
            "trials": trials,
        }


def read_search(folder: Store) -> Search | None:
    search = folder.read_document(SEARCH, Search)
    if search and search.state == "searching" and search.owner.is_known_dead():
        search.state = "interrupted"
    return search
