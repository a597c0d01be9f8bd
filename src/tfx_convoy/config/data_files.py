"""The files that a run's patterns name."""

import fnmatch
import itertools
import posixpath
import urllib.parse
from collections.abc import Iterator
from typing import Literal, Self

from tfx_convoy import storage
from tfx_convoy.documents import Record
from tfx_convoy.errors import InputError

Split = Literal["train", "eval"]

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class DataFile(Record):
    url: str
    size: int
    stamp: str
    """It changes when the file is written again."""

    @classmethod
    def matching(cls, pattern: str) -> list[Self]:
        found = sorted(_entries(pattern))
        return [cls(url=url, size=size, stamp=stamp) for url, size, stamp in found]

    def is_named_by(self, pattern: str) -> bool:
        """Decide without a look at the store, from which the file may be gone."""
        places = [self.url, *folders_around(self.url)]
        pattern = storage.absolute(pattern)
        return any(place == pattern or fnmatch.fnmatchcase(place, pattern) for place in places)


def is_note(url: str) -> bool:
    """Tell whether it holds no data, as Spark's _SUCCESS and _metadata do not."""
    return posixpath.basename(url).startswith("_")


def is_parquet(url: str) -> bool:
    """Go by its first bytes, since Hive and Athena give their files no suffix."""
    with storage.open_input(url, reads_ahead=False) as stream:
        return stream.read(4) in (b"PAR1", b"PARE") or url.lower().endswith(".parquet")


def partition_of(url: str) -> dict[str, str | None]:
    """Return the values in the names of the folders around a file, as in day=2026-01-31/part-0."""
    folders = itertools.takewhile(lambda name: "=" in name[1:], url.split("/")[-2::-1])
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in folders)
    return {key: None if value == _NULL_PARTITION else value for key, value in pairs}


def folders_around(url: str) -> Iterator[str]:
    """Yield those that stand for the file: its own, and any of which that is a partition."""
    for _ in range(1 + len(partition_of(url))):
        yield (url := posixpath.dirname(url))


def _entries(pattern: str) -> Iterator[tuple[str, int, str]]:
    files, folders = storage.find_entries(pattern)
    for folder in folders:
        if posixpath.basename(folder) == "_delta_log":
            raise InputError(
                f"{posixpath.dirname(folder)} is a Delta Lake table, whose files also hold rows "
                "that were deleted; export it as plain Parquet"
            )
    yield from files
    if all(is_note(url) for url, *_ in files):
        for folder in folders:
            if "=" in posixpath.basename(folder)[1:]:
                yield from _entries(folder)


def find_data_files(split: Split, patterns: list[str]) -> list[DataFile]:
    """Return the files that the patterns match, each once, in the order of their names."""
    found: dict[str, DataFile] = {}
    for pattern in patterns:
        matches = DataFile.matching(pattern)
        if not matches:
            raise InputError(
                f"no {split} files match {pattern}; give TFRecord or Parquet files, their folder, "
                "or a quoted pattern such as 'data/train-*'"
            )
        found |= {file.url: file for file in matches}
    files = [found[url] for url in sorted(found)]
    data = [file for file in files if not is_note(file.url)]
    # Only writers of Parquet leave such notes. Among TFRecords, the name may be that of data.
    return data if 0 < len(data) < len(files) and is_parquet(data[0].url) else files
