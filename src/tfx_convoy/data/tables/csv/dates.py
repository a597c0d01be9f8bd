"""Dates as people write them. A model gets them all in ISO 8601's form."""

import datetime
import functools
from collections.abc import Collection

from tfx_convoy.errors import InputError

_DAYS = [
    *(f"%d{mark}%m{mark}{year}" for mark in "./-" for year in ("%Y", "%y")),
    *(f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")),
    *(f"%Y{mark}%m{mark}%d" for mark in "./-"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


@functools.lru_cache(1 << 14)
def as_iso(cell: str, form: str) -> str | None:
    try:
        moment = datetime.datetime.strptime(cell, form)
    except ValueError:
        return None
    return moment.isoformat(" ") if "%M" in form else moment.date().isoformat()


def format_of(column: str, cells: Collection[str]) -> str | None:
    """Return the one usual form that all the cells have. None if they are no dates."""
    forms = (day + time for day in _DAYS for time in _TIMES)
    fitting = [form for form in forms if cells and all(as_iso(cell, form) for cell in cells)]
    if len({tuple(as_iso(cell, form) for cell in cells) for form in fitting}) > 1:
        choices = " or ".join(repr(f"{column}={form}") for form in fitting)
        raise InputError(
            f"{column} holds dates such as {min(cells)}, which can be read in two ways; "
            f"give --date-format {choices}"
        )
    return fitting[0] if fitting else None
