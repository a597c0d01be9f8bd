"""Does slow work on a thread of its own, so that it cannot hold up the watchdog."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class LatestOnly(Generic[T]):
    """Hands values to a slow consumer, and drops those that a newer one overtakes."""

    def __init__(self, consume: Callable[[T], None]) -> None:
        self._consume = consume
        self._waiting: list[T] = []
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def offer(self, value: T) -> None:
        with self._changed:
            self._waiting = [value]
            self._changed.notify()

    def close(self) -> None:
        """Wait until the last value has been consumed."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                if not self._waiting:
                    return
                value = self._waiting.pop()
            self._consume(value)
