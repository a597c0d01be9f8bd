"""How the data is laid out, and what may differ from one span to the next."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tfx_convoy.config.options import Count, Name
from tfx_convoy.documents import Settings
from tfx_convoy.errors import InputError

Kind = Literal["integer", "number", "date", "text"]
DecimalMark = Literal[".", ","]
DATE_TOKENS = ("{YYYY}", "{MM}", "{DD}")


class CsvFormat(Settings):
    remedies: ClassVar[dict[str, str]] = {
        "separator": "give CsvFormat(separator={!r})",
        "decimal": "give CsvFormat(decimal={!r})",
        "text": "give CsvFormat(missing=[{!r}]) or the column's kind",
        "date": "mend it, or give CsvFormat(date_formats=…)",
        "columns": "choose the columns with CsvFormat(columns=…)",
    }
    """Messages quote them. The command line has its own."""

    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """By default each file shows whether it has commas, semicolons, tabs or bars."""
    decimal: DecimalMark | None = None
    """By default each column shows it."""
    missing: list[str] = Field(default_factory=list)
    """They are cells that count as empty in any column.

    Among numbers and dates, NA and the like do.
    """
    date_formats: dict[Name, Name] = Field(default_factory=dict)
    """Each column's is as `strptime` takes it. Dates that begin as 2026-01-31 does need none."""
    required: list[Name] = Field(default_factory=list)
    """They are columns that may have no empty cell, such as the label."""
    columns: dict[Name, Kind] | None = None
    """Read these and no others. By default all are read, as the narrowest kind that fits."""

    @model_validator(mode="after")
    def _check_separator(self) -> Self:
        if self.separator and (not self.separator.isascii() or self.separator in '"\r\n'):
            raise InputError(
                f"the separator is {self.separator!r}; give an ASCII character that is no quote "
                "or line break"
            )
        return self


class Spans(Settings):
    """Data that arrives in parts, of which each run trains on the newest."""

    pattern: Name
    """It is a span's files below the data folder, as in span-{SPAN}/* or {YYYY}-{MM}-{DD}.csv."""
    newest: Count = 1
    marker: Name | None = None
    """It is a file beside a span's data, without which the span does not count yet."""
    warm_start: bool = True
    max_drift: Annotated[float, Field(gt=0, le=1)] | None = None
    """It is the largest change in a share of the rows. By default each column's history decides."""
    may_drift: list[Name] = Field(default_factory=list)
    """They are columns whose values are not compared."""
    max_wait_hours: Annotated[float, Field(gt=0)] | None = None
    """It tells how long no new data may arrive. By default the usual time between spans decides."""
    accepted: list[Name] = Field(default_factory=list)
    """They are spans that may differ from those before them."""
    skipped: list[Name] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        counts = [self.pattern.count(token) for token in ("{SPAN}", *DATE_TOKENS)]
        if counts not in ([1, 0, 0, 0], [0, 1, 1, 1]):
            raise InputError(
                f"the spans' pattern is {self.pattern}; it needs either {{SPAN}}, or each of "
                "{YYYY}, {MM} and {DD}, once"
            )
        return self


def without_default_drift(fields: dict[str, Any]) -> dict[str, Any]:
    """Migrate a document with `spans`, whose `max_drift` was 0.25 unless given."""
    spans = fields["spans"]
    is_default = spans and spans["max_drift"] == 0.25
    return fields | {"spans": spans | {"max_drift": None}} if is_default else fields


def without_default_marks(fields: dict[str, Any]) -> dict[str, Any]:
    """Migrate a document whose `csv_format` could not tell a given mark from a default one."""
    old, defaults = fields.get("csv_format", {}), {"separator": ",", "decimal": "."}
    kept = {name: value for name, value in old.items() if value != defaults.get(name)}
    return fields | {"csv_format": kept}
