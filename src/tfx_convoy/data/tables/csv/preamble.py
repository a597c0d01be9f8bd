"""Finds a CSV file's header and its separator, below any title or Excel's `sep=` line."""

import collections
import csv
import re
from typing import NamedTuple

from tfx_convoy.data.tables.cells import kind_of

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)


class Header(NamedTuple):
    separator: str
    names: list[str]
    line: int
    """It is the header's last, since a quoted name may span several."""
    titles: int
    rows: list[list[str]]
    """They are the first few below it."""

    @property
    def width(self) -> int:
        """Return how many cells a row has, which may include empty ones at its end."""
        return max(len(self.names), _usual_width(self.rows))

    @property
    def fits(self) -> bool:
        """Tell whether it has several names, and the first row and most have a cell for each."""
        count = len(self.names)
        fitting = [len(row) >= count and not any(row[count:]) for row in self.rows]
        return count > 1 and all(fitting[:1]) and 2 * sum(fitting) >= len(fitting)


def cells_in(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Return each row that is not empty, with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ")
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def find_header(lines: list[str], separator: str | None) -> Header | None:
    """`lines` are the file's first. It returns None if they are all empty."""
    if declared := _DECLARATION.fullmatch(next(iter(lines), "")):
        lines, separator = ["\n", *lines[1:]], separator or declared[1]
    if not cells_in(lines, separator or ","):
        return None
    found = [_header_with(lines, each) for each in SEPARATORS if cells_in(lines, each)]
    likeliest = max(found, key=lambda x: (x.fits, -x.titles, len(x.names)), default=None)
    if not separator:
        return likeliest
    # A line that is a header with another separator is no title.
    has_no_title = bool(likeliest and likeliest.fits and not likeliest.titles)
    return _header_with(lines, separator, may_have_titles=not has_no_title)


def _header_with(lines: list[str], separator: str, *, may_have_titles: bool = True) -> Header:
    """A title has far fewer cells than the names below it. If in doubt, it is the header."""
    numbered = cells_in(lines, separator)
    rows = [cells for _, cells in numbered]
    filled = [sum(map(bool, cells)) for cells in rows]
    place = next((n for n, count in enumerate(filled) if count > max(1, max(filled) / 2)), 0)
    has_names = all(kind_of(name) == "text" for name in rows[place] if name)
    titles = place if may_have_titles and has_names else 0
    return Header(separator, rows[titles], numbered[titles][0], titles, rows[titles + 1 :])


def _usual_width(rows: list[list[str]]) -> int:
    return collections.Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
