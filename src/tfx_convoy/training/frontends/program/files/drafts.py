"""A file that gets its name only once it is whole, so that no worker reads half of another's."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator


def new_draft(path: str) -> int:
    """Return its descriptor. It lies on the file system of `path` if that can hide it."""
    try:
        return os.open(os.path.dirname(path), os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def name_of(descriptor: int) -> str:
    """Return a path by which this process can open the draft again."""
    return f"/proc/self/fd/{descriptor}"


def publish(descriptor: int, path: str) -> None:
    """What is written to the descriptor afterwards goes to the published file."""
    beside = f"{os.path.dirname(path)}/.{uuid.uuid4().hex}"
    try:  # With a folder's descriptor, Python makes the call that follows the link.
        os.link(name_of(descriptor), beside, src_dir_fd=descriptor)
    except OSError:
        shutil.copyfile(name_of(descriptor), beside)
        place, copy = os.lseek(descriptor, 0, os.SEEK_CUR), os.open(beside, os.O_RDWR)
        os.dup2(copy, descriptor, inheritable=False)
        os.close(copy)
        os.lseek(descriptor, place, os.SEEK_SET)
    with contextlib.suppress(OSError):
        shutil.copymode(path, beside)
    os.replace(beside, path)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Keep other workers from publishing in its folder, where the file system has locks."""
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
