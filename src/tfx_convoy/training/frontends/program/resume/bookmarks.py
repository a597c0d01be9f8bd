"""Where a fit's data stands, so that a resume goes there without reading what came before.

It holds the skeleton's iterator, whose buffers have raw records and so are small. A reshuffling
dataset's next order depends on how many iterators it has made, so those counts are stored too.
"""

from typing import Any, TypedDict

from tfx_convoy.training.fit_internals import FitData
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.source import Place


class Marks(TypedDict):
    basis: int
    place: Place
    index: int
    counters: list[Any]
    """They are those of Keras's own loop."""
    shuffles: dict[int, Any]
    """It has the counts of all the program's shuffles, which hooks and validation use too."""
    caches: list[Any]
    """It has an entry for each feed that has been opened."""


class Bookmarks:
    def __init__(self, session: Session, data: FitData) -> None:
        self._session, self._data = session, data
        self._latest: tuple[object, dict[int, Any], list[Any]] | None = None

    def warn(self) -> None:
        if self._session.is_chief and not all(x.source.can_seek for x in self._data.feeds):
            self._session.agent.notice(
                "The data comes from a generator, or from other code that cannot seek. So a resume "
                "reads all that has been trained on again; a PyDataset or a file would spare that."
            )

    def marks(self, moment: object) -> Marks | None:
        """No hook and no validation has run since the last call with an equal `moment`."""
        data, feed = self._data, self._data.feed
        if not self._latest or self._latest[0] != moment:
            self.warn()
            caches: list[Any] = [[], *(each.end_pass() for each in data.feeds[1:])]
            self._latest = moment, self._session.datasets.counts(), caches
        if feed.basis is None or not all(each.source.can_seek for each in data.feeds):
            return None
        _, shuffles, caches = self._latest
        return Marks(
            basis=feed.basis,
            place=feed.place,
            index=feed.index,
            counters=data.counters(),
            shuffles=shuffles,
            caches=caches,
        )

    def at_the_end(self) -> Marks | None:
        caches = self._data.feed.end_pass()
        if marks := self.marks(object()):
            marks["place"], marks["caches"][0] = {}, caches
        return marks

    def fit(self, marks: Marks) -> bool:
        return bool(marks["basis"] == self._data.feed.basis)

    def open_validation(self, marks: Marks) -> None:
        """Keras looks at a first batch then, which must come before the state is restored."""
        if marks["caches"][1:]:
            self._data.open_validation()

    def seek(self, marks: Marks, *, has_ended: bool) -> None:
        for feed, caches in zip(self._data.feeds, marks["caches"], strict=True):
            feed.end_pass()
            with self._session.agent.reading():
                feed.source.refill(caches)
        self._session.datasets.set_counts(marks["shuffles"])
        if not has_ended:
            self._data.feed.seek(marks["place"], marks["index"])
