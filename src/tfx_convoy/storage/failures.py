"""Turns a store's errors into ours, which say whether they may pass and what to do."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tfx_convoy.errors import (
    ConvoyError,
    InputError,
    LastingStorageError,
    OutageError,
    StorageError,
)

OUTAGE_PAUSES = (0.5, 1, 2, 4, 8, 15, 30)
_OUTAGE_SECONDS = 60  # It bounds the wait for a store whose every refusal is slow to come.
_STALE_TRIES = 5
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")

T = TypeVar("T")


class MissingFileError(LastingStorageError):
    """The store works, but does not hold the file."""


class DamagedFileError(InputError):
    """A stored file is not what was written."""


def lack_of_space(error: BaseException) -> str | None:
    """Return the system's words for it.

    TensorFlow and HDF5 keep those, but not the error's number.
    """
    texts = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    number = getattr(error, "errno", None)
    said = f"{error} {os.strerror(number) if isinstance(number, int) else ''}"
    return next((text for text in texts if text in said), None)


def _is_denied(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "errno", None) == errno.EROFS
        # gcsfs has no class for 403, and keeps the code only of a 401.
        or (type(error) is OSError and str(error).startswith("Forbidden"))
        or getattr(error, "code", None) == 401
        or type(error).__name__ in _NO_CREDENTIALS
    )


@contextlib.contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Turn whatever a store's client raises into a message with the cause."""
    try:
        yield
    except ConvoyError:
        raise
    except Exception as error:
        cause = lack_of_space(error) or getattr(error, "strerror", None)
        cause = cause or f"{type(error).__name__}: {error}"
        message = f"cannot {action} {url}: {' '.join(cause.splitlines())}"
        if lack_of_space(error):
            raise LastingStorageError(f"{message}; free some space, then run again") from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise MissingFileError(message) from error
        if isinstance(error, IsADirectoryError):
            raise InputError(f"{message}; name a file") from error
        if _is_denied(error):
            raise LastingStorageError(f"{message}; check the permissions") from error
        raise StorageError(f"{message}; check the store, then run again") from error


def reopening(look: Callable[[], T]) -> T:
    """NFS answers ESTALE where another host has just replaced the file. A new look finds it."""
    for _ in range(_STALE_TRIES - 1):
        try:
            return look()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return look()


def outlasting(call: Callable[[], T]) -> T:
    """Wait a minute for the store, since the failure of a cluster's node would end the job."""
    pauses, deadline = iter(OUTAGE_PAUSES), time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return call()
        except LastingStorageError:
            raise
        except StorageError as error:
            if (pause := next(pauses, None)) is None or time.monotonic() > deadline:
                raise OutageError(str(error)) from error
            time.sleep(pause)
