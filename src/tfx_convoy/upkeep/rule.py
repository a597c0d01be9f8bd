"""Decides what counts as old, and words each finding."""

import time
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from tfx_convoy.documents import Settings

T = TypeVar("T")
Sizes = dict[str, int]
"""It has those of all the files that may be freed, by URL."""


class Rule(Settings):
    keep: Annotated[int, Field(ge=1)]
    older_than: Annotated[float, Field(ge=0)]
    """It is in days."""

    def __str__(self) -> str:
        return f"older than {self.older_than:g} days, and not among the newest {self.keep}"

    @property
    def limit(self) -> float:
        return time.time() - self.older_than * 86_400

    def old_among(self, items: Iterable[T], time_of: Callable[[T], float]) -> list[T]:
        return [
            each for each in sorted(items, key=time_of)[: -self.keep] if time_of(each) < self.limit
        ]


class Waste(NamedTuple):
    kind: str
    url: str
    size: int
    free: Callable[[], bool]
    """It is False if it has come into use since it was found."""


class Spared(NamedTuple):
    url: str
    reason: str


def size_below(sizes: Sizes, *folders: str) -> int:
    starts = tuple(f"{folder}/" for folder in folders)
    return sum(size for url, size in sizes.items() if f"{url}/".startswith(starts))
