"""One run of a pipeline, as its root remembers it. `clean` leaves these records alone."""

import time
from datetime import UTC, datetime
from typing import Any, Literal, get_args

from pydantic import ConfigDict, Field

from tfx_convoy import alerts
from tfx_convoy.documents import Document
from tfx_convoy.gate.verdict import Verdict
from tfx_convoy.storage import Store
from tfx_convoy.system.linux import ProcessIdentity

FOLDER = "nights"
Outcome = Literal["pushed", "refused", "bad data", "nothing new", "failed", "running"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_TOLD = ("refused", "bad data", "failed")
_UNEXPLAINED = "It ended without a word, as when it is killed or runs out of memory."


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def minute_of(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"


class Night(Document):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    started: float = Field(default_factory=time.time)
    ended: float | None = None
    pipeline: str = ""
    owner: ProcessIdentity | None = None
    outcome: Outcome = "running"
    reason: str = ""
    failed_in: str | None = None
    """It is the component, which a compiled pipeline may yet try again."""
    spans: list[str] = Field(default_factory=list)
    baseline: int | None = None
    version: int | None = None
    serving_dir: str | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    verdict: Verdict | None = None
    seconds: dict[str, float] = Field(default_factory=dict)
    """They are listed by component."""
    has_report: bool = False

    @property
    def name(self) -> str:
        return f"{datetime.fromtimestamp(self.started, UTC):%Y%m%d-%H%M%S-%f}"

    @property
    def report(self) -> str:
        """Return the name of its copy of the training report."""
        return f"{self.name}.html"

    def public_fields(self) -> dict[str, Any]:
        own = self.model_dump(
            mode="json", exclude={"format_version", "owner", "failed_in", "has_report"}
        )
        return own | {"started": moment(self.started), "ended": self.ended and moment(self.ended)}


class Nights:
    def __init__(self, pipeline_root: str) -> None:
        self.store = Store(f"{pipeline_root}/{FOLDER}")

    def _names(self) -> list[str]:
        return [n for n in self.store.children("") if n.endswith(".json") and n[0].isdecimal()]

    def _read(self, name: str) -> Night | None:
        return self.store.read_document(name, Night, replaceable=True)

    def all(self) -> list[Night]:
        """Return them, oldest first. One that is known to have been cut off counts as failed."""
        nights = [*filter(None, self.store.at_once(self._read, self._names()))]
        for night in (each for each in nights if each.outcome == "running"):
            if night is not nights[-1] or (night.owner and night.owner.is_known_dead()):
                night.outcome, night.reason = "failed", _UNEXPLAINED
        return nights

    def under_way(self) -> Night | None:
        night = self._read(names[-1]) if (names := self._names()) else None
        return night if night and not night.ended else None

    def write(self, night: Night) -> None:
        self.store.write(f"{night.name}.json", night.to_bytes())

    def begin(self, night: Night) -> Night:
        """A run that was killed could tell nobody, so the next one does."""
        if cut_off := self.under_way():
            self.end(cut_off, at=cut_off.started + sum(cut_off.seconds.values()))
        self.write(night)
        return night

    def end(self, night: Night, at: float | None = None) -> None:
        night.ended = at or time.time()
        if night.outcome == "running":
            night.outcome, night.reason = "failed", _UNEXPLAINED
        try:
            self.write(night)
        finally:
            if night.outcome in _TOLD:
                text = f"{night.pipeline}: {night.outcome}. {night.reason}"
                alerts.tell(night.outcome, text, night.public_fields())
