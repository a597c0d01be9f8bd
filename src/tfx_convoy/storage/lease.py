"""Waits for whoever holds a run directory or a lock, who may have been killed."""

import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0
POLL_SECONDS = 0.1

NoteT = TypeVar("NoteT")


class Lease(NamedTuple, Generic[NoteT]):
    number: int
    """Each holder takes the next. It is 0 before the first."""
    note: NoteT | None
    """It is what the holder rewrites for as long as it lives."""
    has_ended: bool


def await_end(
    newest: Callable[[], Lease[NoteT]],
    on_renewal: Callable[[NoteT | None], None],
    on_wait: Callable[[float], None] = lambda _: None,
    expiry_seconds: float | None = None,
) -> int:
    """Return the newest lease's number once it has ended or expired. Either callback may raise.

    `on_wait` is given the seconds of silence, by this machine's clock alone.
    """
    seen, since = None, time.monotonic()
    while True:
        lease = newest()
        if lease.number == 0 or lease.has_ended:
            return lease.number
        if seen not in (None, lease):
            on_renewal(lease.note)
            since = time.monotonic()
        seen, silence = lease, time.monotonic() - since
        if silence > (expiry_seconds or EXPIRY_SECONDS):
            return lease.number
        on_wait(silence)
        time.sleep(POLL_SECONDS)
