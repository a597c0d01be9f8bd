"""Stores each span's summary in a pipeline's root, with what people have decided about it."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from tfx_convoy import storage
from tfx_convoy.data.tables.spans import place_of
from tfx_convoy.documents import Document, Record
from tfx_convoy.errors import InputError, listed
from tfx_convoy.gate.spans.summary import Summary
from tfx_convoy.storage import Store, lock, permissions

FOLDER = "spans"
_DECISIONS, _ARRIVED, _RECORDS = "decisions.json", "arrived.json", "records"
_REMEMBERED = 400  # So many daily spans reach back a year.

Action = Literal["accept", "skip"]


class Fit(Record):
    """What the served model made of a span when it was new."""

    steps: dict[str, float] = Field(default_factory=dict)
    """Each measure says how far it was from the accepted spans."""
    changes: list[str] = Field(default_factory=list)


class SpanRecord(Document):
    stamp: str
    digest: str
    rules: str
    """It was judged by these settings."""
    summary: Summary
    changes: list[str]
    fit: Fit | None = None
    acceptance: str = ""
    held_with: str | None = None
    """It is the newest span that had arrived when this one last held a run."""

    @property
    def findings(self) -> list[str]:
        return [*self.changes, *(self.fit.changes if self.fit else ())]

    @property
    def is_accepted(self) -> bool:
        return bool(self.summary.rows and (self.acceptance or not self.findings))

    @property
    def is_turn(self) -> bool:
        return bool(self.acceptance and self.findings)


class Decision(Record):
    action: Action
    at: str
    content: list[str] = Field(default_factory=list)
    """It is the stamp and the digest of what was accepted. Other rows are judged anew."""


class Decisions(Document):
    by_span: dict[str, Decision] = Field(default_factory=dict)

    @property
    def skipped(self) -> list[str]:
        return [span for span, each in self.by_span.items() if each.action == "skip"]

    def acceptance(self, span: str, *content: str) -> str:
        found = self.by_span.get(span)
        if not found or found.action != "accept":
            return ""
        return found.at if not found.content or set(found.content) & set(content) else ""


class _Arrived(Document):
    names: list[str]


class SpanHistory:
    """With no root it starts empty and stores nothing."""

    def __init__(self, root: str | None) -> None:
        self.root = root
        self._store = Store(f"{root}/{FOLDER}") if root else None

    def restrict_like(self, sources: Sequence[str]) -> None:
        """A record quotes common values, so the folder is kept as private as the data."""
        if self._store:
            with storage.reporting("write", folder := self._store.root):
                permissions.restrict_folder(folder, storage.mode_for_copy(sources, folder))

    def decisions(self) -> Decisions:
        return (self._store and self._store.read_document(_DECISIONS, Decisions)) or Decisions()

    def records(self) -> dict[str, SpanRecord]:
        """Return them, oldest first."""
        if not (store := self._store):
            return {}
        files = [name for name in store.children(_RECORDS) if not name.startswith(".")]
        names = sorted((name.removesuffix(".json") for name in files), key=place_of)[-_REMEMBERED:]
        found = zip(names, store.at_once(self.record, names), strict=True)
        return {name: record for name, record in found if record}

    def record(self, span: str) -> SpanRecord | None:
        name = f"{_RECORDS}/{span}.json"
        return (
            self._store.read_document(name, SpanRecord, replaceable=True) if self._store else None
        )

    def write(self, span: str, record: SpanRecord) -> None:
        if self._store:
            self._store.write(f"{_RECORDS}/{span}.json", record.model_dump_json().encode())

    def note_arrived(self, names: list[str]) -> None:
        if self._store:
            self._store.write(_ARRIVED, _Arrived(names=names).to_bytes())

    def decide(self, action: Action, spans: Sequence[str]) -> None:
        arrived = self._store and self._store.read_document(_ARRIVED, _Arrived)
        if not (self._store and arrived):
            raise InputError(
                f"no run with spans has been started in {self.root}; give the pipeline's root, "
                "as the message of the held run does"
            )
        if unknown := set(spans) - set(arrived.names):
            known = listed(arrived.names[-10:])
            raise InputError(f"no run has met a span {listed(unknown)}; the newest are {known}")
        with lock.locked(self._store.url(f"{storage.HIDDEN}/lock"), self._store.root):
            decisions, now = self.decisions(), datetime.now(UTC).isoformat()
            for span in spans:
                record = self.record(span)
                content = [record.stamp, record.digest] if record else []
                decisions.by_span[span] = Decision(action=action, at=now, content=content)
            self._store.write(_DECISIONS, decisions.to_bytes())

    def remedy(self, action: Action, span: str) -> str:
        """Return what to type."""
        if self.root:
            return f"tfx-convoy {action} {shlex.quote(self.root)} {span}"
        return f"Spans({'accepted' if action == 'accept' else 'skipped'}=[{span!r}])"

    def hold(self, findings: dict[str, list[str]]) -> InputError:
        """Return the error that ends a run for the sake of these spans."""
        lines = []
        for span, found in findings.items():
            lines += [f"span {span} is held, since it differs from the accepted spans:"]
            lines += [f"  {line}" for line in found]
            lines += [f"If it is wrong, mend its files or skip it: {self.remedy('skip', span)}"]
            lines += [f"If it is right, accept it: {self.remedy('accept', span)}"]
        return InputError("\n".join(lines))
