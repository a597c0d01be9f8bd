"""Chooses the spans that a run reads, and holds the run if one of them is out of the ordinary."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from tfx_convoy.data.tables.cells import Column, key_of
from tfx_convoy.data.tables.kinds import columns_of
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.spans import Arrivals, Span, place_of
from tfx_convoy.data.tables.survey import FileSurvey, digest_of
from tfx_convoy.errors import InputError
from tfx_convoy.gate.history import SpanHistory, SpanRecord
from tfx_convoy.gate.manifest import Suspect
from tfx_convoy.gate.spans import drift
from tfx_convoy.gate.spans.series import Past
from tfx_convoy.gate.spans.summary import summarize

Surveyor = Callable[[Sequence[Span]], dict[str, list[FileSurvey] | InputError]]
"""It returns for each span its files' surveys, or the reason why they cannot be read."""

_BY_SETTING = "setting"
_EARLIER_SPANS = 28
_EARLIER_BYTES = 10_000_000
_LASTING = 3  # So many spans in a row that differ, before any was judged, show a real change.


class Screening:
    def __init__(
        self,
        arrivals: Arrivals,
        spans: Spans,
        layout: CsvFormat,
        history: SpanHistory,
        suspects: Mapping[str, Suspect],
        survey: Surveyor,
    ) -> None:
        self._arrivals = arrivals
        self._spans = spans
        self._layout = layout
        self._history = history
        self._suspects = suspects
        self._survey = survey
        self._decisions = history.decisions()
        self._kept = arrivals.kept(without=self._decisions.skipped)
        self.records = history.records()
        self.left_out: dict[str, str] = {}
        """Each has its reason."""
        history.note_arrived(arrivals.names)

    @property
    def newest(self) -> str:
        return self._kept[-1]

    def window(self, count: int) -> list[Span]:
        """Return the newest spans that nothing stands against, oldest first."""
        chosen: list[Span] = []
        for name in reversed(self._kept):
            if len(chosen) == count:
                break
            span = self._arrivals.span(name)
            if reason := self._reason_to_leave_out(span):
                self.left_out[name] = reason
            else:
                chosen.insert(0, span)
        if not chosen:
            lines = [f"{name}: {reason}" for name, reason in self.left_out.items()]
            raise InputError("\n  ".join(["every span is skipped or set aside; add one", *lines]))
        return chosen

    def _reason_to_leave_out(self, span: Span) -> str | None:
        record, suspect = self.records.get(span.name), self._suspects.get(span.name)
        # A held span has had its alarm. It is left out once there is a newer one to go on with.
        is_passed = bool(
            record and record.held_with and place_of(record.held_with) < place_of(self.newest)
        )
        if not (suspect or is_passed):
            return None
        digest = record.digest if record and record.stamp == span.stamp else self._digest(span)
        acceptance = self._acceptance(span, digest)
        remedy = f"mend its files, or accept it: {self._history.remedy('accept', span.name)}"
        if suspect:
            then = suspect.reading
            is_mended = then is not None and digest not in (then.digest, "")
            if not (is_mended or acceptance not in ("", then.acceptance if then else "")):
                return f"it was new in version {suspect.version}, which was rolled back; {remedy}"
        if record and is_passed and not acceptance and digest in (record.digest, ""):
            return f"it is still held ({record.findings[0]}); {remedy}"
        return None

    def _digest(self, span: Span) -> str:
        surveys = self._survey([span])[span.name]
        return "" if isinstance(surveys, InputError) else digest_of(surveys)

    def _acceptance(self, span: Span, digest: str) -> str:
        by_setting = _BY_SETTING if span.name in self._spans.accepted else ""
        return self._decisions.acceptance(span.name, span.stamp, digest) or by_setting

    def unknown_before(self, window: Sequence[Span]) -> list[Span]:
        """Older spans that no run has read, from which a first run learns what is ordinary."""
        budget = max(_EARLIER_BYTES, sum(file.size for span in window for file in span.files))
        names = self._kept[: self._kept.index(window[0].name)][-_EARLIER_SPANS:]
        found: list[Span] = []
        for name in reversed(names):
            if name in self.records or budget < 0:
                break
            if name not in self._suspects:
                found.insert(0, self._arrivals.span(name))
                budget -= sum(file.size for file in found[0].files)
        return found

    def learn_from(self, earlier: Sequence[tuple[Span, list[FileSurvey]]]) -> None:
        """These hold no run, since nothing is trained on them."""
        odd = 0
        for span, surveys in earlier:
            with contextlib.suppress(InputError):
                columns = columns_of(surveys, self._layout, lasting=True)
                record = self._judged(span, surveys, columns)
                odd = 0 if record.is_accepted else odd + 1
                if odd >= _LASTING:
                    record.acceptance, odd = _BY_SETTING, 0
                self._keep(span.name, record)

    def check(
        self, window: Sequence[tuple[Span, list[FileSurvey]]], columns: Mapping[str, Column]
    ) -> None:
        """Raise if any of these spans is held."""
        if unknown := [name for name in self._spans.may_drift if key_of(name) not in columns]:
            raise InputError(f"may_drift names {unknown[0]}, and the data has no such column")
        held = {}
        for span, surveys in window:
            record = self._judged(span, surveys, columns)
            if record.changes and not record.is_accepted:
                record.held_with, held[span.name] = self.newest, record.changes
            self._keep(span.name, record)
        if held:
            raise self._history.hold(held)

    def _keep(self, name: str, record: SpanRecord) -> None:
        if record != self.records.get(name):
            self._history.write(name, record)
        self.records[name] = record

    def _judged(
        self, span: Span, surveys: list[FileSurvey], columns: Mapping[str, Column]
    ) -> SpanRecord:
        digest, old = digest_of(surveys), self.records.get(span.name)
        record = SpanRecord(
            stamp=span.stamp,
            digest=digest,
            rules=self._spans.model_dump_json(include={"max_drift", "may_drift"}),
            summary=summarize(surveys, columns),
            changes=[],
            acceptance=self._acceptance(span, digest),
        )
        is_same = old and (
            old.stamp == span.stamp
            or (old.digest, old.summary.header) == (digest, record.summary.header)
        )
        if old and is_same:
            record.fit = old.fit
            if not record.acceptance and old.fit and old.fit.changes:
                record.held_with = old.held_with
            if old.rules == record.rules and (record.acceptance or not old.changes):
                record.changes = old.changes
                return record
        required = [*map(key_of, self._layout.required)]
        past = self._accepted_besides(span.name)
        record.changes = drift.changes(span.name, record.summary, past, self._spans, required)
        record.changes += drift.missing_before(span.name, {*self._arrivals.names, *self.records})
        return record

    def _accepted_besides(self, name: str) -> list[Past]:
        barred = {name, *self._spans.skipped, *self._decisions.skipped, *self.left_out}
        return [
            Past(other, record.summary, record.is_turn)
            for other, record in sorted(self.records.items(), key=lambda item: place_of(item[0]))
            if record.is_accepted and other not in barred
        ]
