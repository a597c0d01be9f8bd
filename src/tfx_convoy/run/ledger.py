"""Records the files that a program has written for a run, whose names follow no pattern of ours."""

import contextlib
from collections.abc import Iterator, Sequence

from tfx_convoy.documents import Document
from tfx_convoy.errors import ConvoyError
from tfx_convoy.storage import HIDDEN, Store

LEDGER = f"{HIDDEN}/ledger.json"


class Ledger(Document):
    folders: list[str]
    written: list[str]
    foreign: list[str] | None
    """While a command is at work, or once it has been killed: the files that it found there."""


def _files_in(store: Store, folders: Sequence[str]) -> set[str]:
    found = (f"{folder}/{name}".lstrip("/") for folder in folders for name in store.files(folder))
    return set(found) - {LEDGER}


def written_files(store: Store) -> set[str]:
    """Return those that have appeared in the recorded folders while a command was at work."""
    if not (ledger := store.read_document(LEDGER, Ledger, replaceable=True)):
        return set()
    present = _files_in(store, ledger.folders)
    return present & {*ledger.written} if ledger.foreign is None else present - {*ledger.foreign}


@contextlib.contextmanager
def recording(store: Store, folders: list[str]) -> Iterator[None]:
    """Take whatever appears in these folders during the block for the run's."""
    if not folders:
        yield
        return
    foreign = _files_in(store, folders) - written_files(store)
    store.write(LEDGER, Ledger(folders=folders, written=[], foreign=sorted(foreign)).to_bytes())
    try:
        yield
    finally:
        with contextlib.suppress(ConvoyError):  # As after a kill, the next command closes it.
            written = sorted(_files_in(store, folders) - foreign)
            store.write(LEDGER, Ledger(folders=folders, written=written, foreign=None).to_bytes())
