"""Makes a short text that changes when a local file's content does."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable

_READ_BYTES = 256 << 20  # It is the total, so that a large data set is not read once more for this.


def content_marks(paths: Iterable[str], salt: str = "") -> dict[str, str]:
    """Mark those that name a file.

    Once enough has been read, its size and time stand for a file.
    """
    marks, left = {}, _READ_BYTES
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # Any text may be given.
            if stat.S_ISREG((facts := os.stat(path)).st_mode):
                if (left := left - facts.st_size) < 0:
                    marks[path] = f"{facts.st_size}-{facts.st_mtime_ns}"
                    continue
                with open(path, "rb") as file:
                    digest = hashlib.file_digest(file, lambda: hashlib.sha256(salt.encode()))
                marks[path] = digest.hexdigest()
    return marks
