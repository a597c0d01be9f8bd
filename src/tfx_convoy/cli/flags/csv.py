"""The flags that say how a CSV file is written."""

import shlex
from typing import Annotated, ClassVar, Literal

from typer import Option

from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError


class _FromFlags(CsvFormat):
    remedies: ClassVar[dict[str, str]] = {
        "separator": "give --separator {!r}",
        "decimal": "give --decimal {!r}",
        "text": "give --missing {!r} or --text COLUMN",
        "date": "mend it, or give --date-format",
        "columns": "move it out of the folder",
    }


def csv_format(
    *,
    separator: Annotated[
        str | None, Option(help="Between CSV cells. Default: a comma, semicolon, tab or bar.")
    ] = None,
    decimal: Annotated[
        Literal[".", ","] | None, Option(help="The decimal mark. Default: each column shows it.")
    ] = None,
    missing: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A CSV cell that counts as empty. Repeatable."),
    ] = None,
    date_format: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=FORMAT", help="As in 'day=%d.%m.%Y'. Repeatable."),
    ] = None,
) -> CsvFormat:
    pairs = [text.rpartition("=") for text in date_format or []]
    if wrong := [form for column, _, form in pairs if not column]:
        raise InputError(f"--date-format is {wrong[0]!r}; name its column, as in 'day={wrong[0]}'")
    return _FromFlags(
        separator=separator and separator.replace("\\t", "\t"),
        decimal=decimal,
        missing=missing or [],
        date_formats={column: form for column, _, form in pairs},
    )


def as_flags(layout: CsvFormat) -> str:
    """Spell the settings that are not defaults as flags, with a space before each."""
    given = layout.model_dump(include={"separator", "decimal"}, exclude_defaults=True)
    pairs = [*given.items(), *(("missing", cell) for cell in layout.missing)]
    pairs += [("date-format", "=".join(pair)) for pair in layout.date_formats.items()]
    typed = ((name, value.replace("\t", "\\t")) for name, value in pairs)
    return "".join(f" --{name} {shlex.quote(value)}" for name, value in typed)
