"""Which files a run reads."""

import datetime
import posixpath
import re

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
    """Its number, or its date as 2026-01-31."""
    files: list[DataFile]


class Window(Record):
    spans: list[Span]
    """Oldest first."""
    before: Span | None = None
    """Read only to compare the oldest with."""

    @property
    def compared(self) -> list[Span]:
        return [self.before, *self.spans] if self.before else self.spans


def find_window(data_dir: str, spans: Spans | None) -> Window:
    data_dir = storage.absolute(data_dir)
    if spans is None:
        if not (files := [file for file in DataFile.matching(data_dir) if not is_note(file.url)]):
            raise InputError(
                f"{data_dir} is not a folder with files in it; give the tables' folder"
            )
        return Window(spans=[Span(name="", files=files)])
    found = _all_spans(data_dir, spans)
    if not found:
        condition = f" and has its {spans.marker}" if spans.marker else ""
        raise InputError(f"no span in {data_dir} matches {spans.pattern}{condition}; check both")
    earlier = found[: -spans.newest]
    return Window(spans=found[-spans.newest :], before=earlier[-1] if earlier else None)


def _all_spans(data_dir: str, spans: Spans) -> list[Span]:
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
    kept = [key for key in sorted(by_span) if str(key) not in spans.skipped][-spans.newest - 1 :]
    return [
        Span(name=str(key), files=[file for url in by_span[key] for file in DataFile.matching(url)])
        for key in kept
    ]


def _order(match: re.Match[str], url: str) -> int | datetime.date:
    parts = {name: int(text) for name, text in match.groupdict().items()}
    try:
        return parts["span"] if "span" in parts else datetime.date(**parts)
    except ValueError as error:
        raise InputError(f"{url} has no real date ({error}); check the spans' pattern") from None
