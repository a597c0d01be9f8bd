"""Records which rows a run has read, and which of them a model has been trained on."""

from collections.abc import Collection
from typing import Self

from pydantic import Field

from tfx_convoy.data.tables.spans import place_of
from tfx_convoy.data.tables.splits import PARTS, Part
from tfx_convoy.documents import Document, Record

MANIFEST = "manifest.json"


class SpanReading(Record):
    """How one span was read."""

    digest: str
    acceptance: str = ""
    """It names the act by which a person has accepted the span, if one has."""
    split: str
    """Two readings with the same `split` put each row into the same part."""
    trained: list[Part]


class Exposure(Record):
    """What a model has trained on, together with the models that it was started from."""

    readings: dict[str, SpanReading] = Field(default_factory=dict)
    through: str | None = None
    """It is the newest span that it has trained on.

    An older one with no reading may be any of them.
    """

    def unseen(self, span: str, reading: SpanReading) -> set[Part]:
        """Return the parts of the span, as it is split now, that the model has never trained on."""
        own = self.readings.get(span)
        if self.through is None or place_of(span) > place_of(self.through):
            return set(PARTS)
        if own is None or (own.trained and own.split != reading.split):
            return set()
        return set(PARTS) - set(own.trained)

    def has_learned(self, span: str, reading: SpanReading) -> bool:
        if own := self.readings.get(span):
            return bool(own.trained) and own.digest == reading.digest
        is_older = self.through is not None and place_of(span) <= place_of(self.through)
        return is_older and not self.readings

    def on_top_of(self, base: Self) -> Self:
        """Return that of a model which was started from one with the exposure `base`."""
        readings = {}
        for span, reading in self.readings.items():
            unseen = base.unseen(span, reading) - set(reading.trained)
            trained = [part for part in PARTS if part not in unseen]
            readings[span] = reading.model_copy(update={"trained": trained})
        ends = [end for end in (self.through, base.through) if end is not None]
        return type(self)(readings=readings, through=max(ends, key=place_of, default=None))


class Shard(Record):
    span: str
    part: Part
    split: str | None
    """It is None for rows that are kept for the gate alone."""
    path: str
    """It is relative to the artifact's folder."""
    rows: int


class SpanManifest(Document):
    """CsvSpans leaves it beside the examples."""

    readings: dict[str, SpanReading]
    """They are listed by span, oldest first."""
    shards: list[Shard]
    judged_split: str
    split_key: str | None = None
    root: str | None = None
    """It tells where the spans' history is kept."""
    turn: str | None = None
    """It is the newest span that was accepted although it differs.

    Older rows may be out of date.
    """
    arrived: str | None = None
    """It is the newest span in the data folder."""

    @property
    def newest(self) -> str:
        return [*self.readings][-1]

    @property
    def exposure(self) -> Exposure:
        """Return that of a model which is trained on these rows from scratch."""
        trained = [span for span, reading in self.readings.items() if reading.trained]
        return Exposure(readings=self.readings, through=trained[-1])

    @property
    def judged(self) -> list[Shard]:
        """Return the rows on which a model's score is reported."""
        return [shard for shard in self.shards if shard.split == self.judged_split]

    def shards_of(self, span: str, parts: Collection[Part] = PARTS) -> list[Shard]:
        return [shard for shard in self.shards if shard.span == span and shard.part in parts]

    def is_unseen(self, shard: Shard, exposure: Exposure) -> bool:
        return shard.part in exposure.unseen(shard.span, self.readings[shard.span])

    def is_current(self, span: str) -> bool:
        return self.turn is None or place_of(span) >= place_of(self.turn)


class Suspect(Record):
    """A span that was new in a version which has been rolled back."""

    version: int
    reading: SpanReading | None
    """It is None if the version has no record of it."""
