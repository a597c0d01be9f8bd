"""A lock on any store, which a killed holder does not keep."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tfx_convoy.documents import Document
from tfx_convoy.errors import ConvoyError, StorageError, SupersededError
from tfx_convoy.storage import Store
from tfx_convoy.storage.lease import POLL_SECONDS, RENEW_SECONDS, Lease, await_end
from tfx_convoy.system.linux import ProcessIdentity


class _Holder(Document):
    owner: ProcessIdentity
    renewals: int = 0
    released: bool = False


@contextlib.contextmanager
def locked(folder: str, root: str, busy: ConvoyError | None = None) -> Iterator[Store]:
    """Wait for the lock in `folder`, and yield `root` as a store that only its holder can change.

    Each holder creates the next numbered file. Nobody has to delete another's, which two waiters
    could both do. `busy` is raised in place of waiting for a holder that shows a sign of life.
    """
    turns = Store(folder)
    turn = _take_turn(turns, busy)
    holder, leaving = _Holder(owner=ProcessIdentity.own()), threading.Event()

    def renew() -> None:
        while not leaving.wait(RENEW_SECONDS if holder.renewals else 0):
            holder.renewals += 1
            with contextlib.suppress(StorageError):
                turns.write(str(turn), holder.to_bytes())

    def check() -> None:
        if _last_turn(turns) != turn:
            raise SupersededError(
                f"another process took over {root} while this one was silent; run it again"
            )

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield Store(root, guard=check)
    finally:
        leaving.set()
        renewing.join()
        holder.released = True
        with contextlib.suppress(StorageError):  # It then expires.
            turns.write(str(turn), holder.to_bytes())
            turns.delete_file(str(turn - 1))


def _last_turn(turns: Store) -> int:
    return max((int(name) for name in turns.files("") if name.isdecimal()), default=0)


def _take_turn(turns: Store, busy: ConvoyError | None) -> int:
    def newest() -> Lease[_Holder]:
        last = _last_turn(turns)
        holder = turns.read_document(str(last), _Holder, replaceable=True)
        is_gone = holder is not None and (holder.released or holder.owner.is_known_dead())
        return Lease(last, holder, is_gone)

    def on_renewal(_: object) -> None:
        if busy:
            raise busy

    while True:
        turn = await_end(newest, on_renewal) + 1
        # A slow waiter could create a number that has been used and deleted since it looked.
        if turns.create(str(turn)) and _last_turn(turns) == turn:
            return turn
        time.sleep(POLL_SECONDS)
