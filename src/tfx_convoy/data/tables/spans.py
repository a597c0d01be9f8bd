"""Finds the files of each span, and picks those that a run reads."""

import datetime
import hashlib
import posixpath
import re
from collections.abc import Collection, Sequence

from tfx_convoy import storage
from tfx_convoy.config.data_files import DataFile, folders_around, is_note
from tfx_convoy.data.tables.options import Spans
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError

_PARTS = {
    "{SPAN}": r"(?P<span>\d+)",
    "{YYYY}": r"(?P<year>\d{4})",
    "{MM}": r"(?P<month>\d\d)",
    "{DD}": r"(?P<day>\d\d)",
    "*": "[^/]*",
}
_TOKEN = re.compile(f"({'|'.join(map(re.escape, _PARTS))})")


class Span(Record):
    name: str
    """It is its number, or its date as 2026-01-31. Data with no spans is one span with no name."""
    files: list[DataFile]

    @property
    def stamp(self) -> str:
        """Return what changes when any of its files is written again."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


def place_of(name: str) -> int:
    """Return a span's place in time: its number, or its date's."""
    return datetime.date.fromisoformat(name).toordinal() if is_dated(name) else int(name or 0)


def is_dated(name: str) -> bool:
    return "-" in name


def fingerprint(spans: Sequence[Span]) -> str:
    listed = ",".join(span.model_dump_json() for span in spans)
    return hashlib.sha256(f'{{"spans":[{listed}]}}'.encode()).hexdigest()


class Arrivals:
    """The spans that a data folder holds."""

    def __init__(self, data_dir: str, spans: Spans) -> None:
        data_dir = storage.absolute(data_dir)
        self._urls = _all_spans(data_dir, spans)
        self._skipped = spans.skipped
        self.names = list(self._urls)
        """The oldest comes first, and the skipped ones are among them."""
        if not self.kept():
            condition = f" and has its {spans.marker}" if spans.marker else ""
            raise InputError(
                f"no span in {data_dir} matches {spans.pattern}{condition}; check both"
            )

    @property
    def urls(self) -> list[str]:
        return [url for urls in self._urls.values() for url in urls]

    def kept(self, without: Collection[str] = ()) -> list[str]:
        return [name for name in self.names if name not in self._skipped and name not in without]

    def span(self, name: str) -> Span:
        files = [file for url in self._urls[name] for file in DataFile.matching(url)]
        return Span(name=name, files=files)


def find_window(data_dir: str, spans: Spans | None, without: Collection[str] = ()) -> list[Span]:
    """Return the newest spans, oldest first."""
    if spans:
        arrivals = Arrivals(data_dir, spans)
        return [*map(arrivals.span, arrivals.kept(without)[-spans.newest :])]
    data_dir = storage.absolute(data_dir)
    if not (files := [file for file in DataFile.matching(data_dir) if not is_note(file.url)]):
        raise InputError(f"{data_dir} is not a folder with files in it; give the tables' folder")
    return [Span(name="", files=files)]


def _all_spans(data_dir: str, spans: Spans) -> dict[str, list[str]]:
    pieces = _TOKEN.split(spans.pattern.strip("/"))
    # A pattern that names folders stands for the files in them, and in their partitions.
    shape = re.compile(
        "".join(_PARTS.get(p) or re.escape(p) for p in pieces) + "((/[^/]+=[^/]*)*/[^/]+)?"
    )
    store = storage.Store(data_dir)
    names = [n for n in store.files("") if not posixpath.basename(n).startswith(".")]
    marked = {posixpath.dirname(n) for n in names if posixpath.basename(n) == spans.marker}
    by_span: dict[int | datetime.date, list[str]] = {}
    for name in names:
        is_whole = not spans.marker or any(folder in marked for folder in folders_around(name))
        is_marker = posixpath.basename(name) == spans.marker
        if (match := shape.fullmatch(name)) and is_whole and not is_note(name) and not is_marker:
            by_span.setdefault(_order(match, store.url(name)), []).append(store.url(name))
    return {str(key): by_span[key] for key in sorted(by_span)}


def _order(match: re.Match[str], url: str) -> int | datetime.date:
    parts = {name: int(text) for name, text in match.groupdict().items()}
    try:
        return parts["span"] if "span" in parts else datetime.date(**parts)
    except ValueError as error:
        raise InputError(f"{url} has no real date ({error}); check the spans' pattern") from None
