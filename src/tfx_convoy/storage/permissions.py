"""Keeps a copy of data as private as its source."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from tfx_convoy.storage.files import absolute, is_local

PRIVATE, PUBLIC = 0o600, 0o666
_GROUP, _OTHERS = 0o060, 0o006


def mode_for_copy(sources: Iterable[str], target: str) -> int:
    """Return the widest mode under `target` that lets in no one whom a source keeps out."""
    mode = PUBLIC
    for source in sources if is_local(target) else ():
        try:
            mode &= _mode_for(_real(source), _real(target)) if is_local(source) else PRIVATE
        except OSError:  # Nothing says who may read it, as for a bucket.
            return PRIVATE
    return mode


def _real(url: str) -> Path:
    return Path(os.path.realpath(absolute(url)))


def _mode_for(source: Path, target: Path) -> int:
    group, mode = _group_of_new_files(target), PUBLIC
    # A folder that holds the target too guards both alike.
    folders = [each for each in source.parents if not target.is_relative_to(each)]
    for path, right in [(source, stat.S_IROTH), *((each, stat.S_IXOTH) for each in folders)]:
        facts = path.stat()
        group_may, others_may = facts.st_mode >> 3 & right, facts.st_mode & right
        if not (group_may and others_may):
            mode &= ~_OTHERS if group_may and facts.st_gid == group else ~(_GROUP | _OTHERS)
    return mode


def _group_of_new_files(target: Path) -> int:
    facts = next(each for each in (target, *target.parents) if each.is_dir()).stat()
    return facts.st_gid if facts.st_mode & stat.S_ISGID else os.getegid()


def restrict_folder(folder: str, mode: int) -> None:
    """Make it, and close it to those who could not read a file of that mode."""
    path = Path(absolute(folder))
    if is_local(folder) and mode != PUBLIC:
        path.mkdir(parents=True, exist_ok=True)
        if (facts := path.stat()).st_uid == os.geteuid():
            shut = (0 if mode & _GROUP else stat.S_IRWXG) | stat.S_IRWXO
            path.chmod(stat.S_IMODE(facts.st_mode) & ~shut)
