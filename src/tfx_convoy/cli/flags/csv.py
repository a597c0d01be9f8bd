"""The flags that say how a CSV file is written."""

import shlex
from typing import Annotated, ClassVar, Literal

from typer import Option

from tfx_convoy.data.csv.options import CsvFormat


class _FromFlags(CsvFormat):
    remedies: ClassVar[dict[str, str]] = {
        "separator": "give --separator {!r}",
        "decimal": "give --decimal {!r}",
        "text": "give --missing {!r} or --text COLUMN",
        "columns": "move it out of the folder",
    }


def csv_format(
    *,
    separator: Annotated[str, Option(help="Between CSV cells. Write a tab as \\t.")] = ",",
    decimal: Annotated[Literal[".", ","], Option(help="The decimal mark in CSV files.")] = ".",
    missing: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A CSV cell that counts as empty. Repeatable."),
    ] = None,
) -> CsvFormat:
    tabbed = separator.replace("\\t", "\t")
    return _FromFlags(separator=tabbed, decimal=decimal, missing=missing or [])


def as_flags(layout: CsvFormat) -> str:
    """With a space before each, and none for a default."""
    given = layout.model_dump(include={"separator", "decimal"}, exclude_defaults=True)
    pairs = [*given.items(), *(("missing", cell) for cell in layout.missing)]
    typed = ((name, value.replace("\t", "\\t")) for name, value in pairs)
    return "".join(f" --{name} {shlex.quote(value)}" for name, value in typed)
