"""Tells a bucket that is mounted as a folder from a real file system."""

import functools
import os
import re
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_BUCKET_DRIVERS = ("gcsfuse", "s3fs", "mountpoint-s3", "goofys", "blobfuse2")


@functools.cache
def _mounts(table: Path) -> list[tuple[str, bool]]:
    """List each mount point, and whether a bucket is there. Later ones hide earlier ones."""
    found = []
    for line in table.read_text(errors="surrogateescape").splitlines():
        source, point, kind = line.split()[:3]
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
        driver = kind.removeprefix("fuse.") if kind != "fuse" else source
        found.append((point, driver in _BUCKET_DRIVERS))
    return found


def is_in_bucket(path: str) -> bool:
    place = Path(os.path.realpath(path))
    holding = [each for each in reversed(_mounts(MOUNTS)) if place.is_relative_to(each[0])]
    return max(holding, key=lambda each: len(each[0]), default=("", False))[1]
