"""Opens and lists single files, by their path or URL."""

import contextlib
import hashlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from tfx_convoy.errors import InputError, require_extra, require_utf8
from tfx_convoy.storage import mounts
from tfx_convoy.storage.failures import reporting

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

BUFFER_BYTES = 8 << 20
# Each scheme has an extra and a module.
_OBJECT_STORES = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs")}

ByteRanges = Sequence[tuple[int, int]]


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def is_on_disk(url: str) -> bool:
    """Tell whether appends, renames and frequent writes are cheap.

    In a mounted bucket they are not.
    """
    return is_local(url) and not mounts.is_in_bucket(absolute(url))


def absolute(url: str | Path) -> str:
    text = str(url)
    if is_local(text):
        text = os.path.abspath(os.path.expanduser(text.removeprefix("file://")))
    require_utf8("the path", text)
    return text if is_local(text) else text.rstrip("/")


def file_system(url: str) -> tuple["AbstractFileSystem", str]:
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), absolute(url)
    scheme, _, path = absolute(url).partition("://")
    if scheme not in _OBJECT_STORES:
        raise InputError(f"{url} is on an unknown kind of store; use a path, s3:// or gs://")
    require_extra(*_OBJECT_STORES[scheme], purpose=f"{scheme}://")
    from tfx_convoy.storage.client_internals import client_for  # asyncio is slow to import.

    return client_for(scheme), path


def _stamp(info: dict[str, object]) -> str:
    return str(info.get("ETag") or info.get("etag") or info["mtime"])


def _check_usable(path: str) -> None:
    require_utf8("the path", path)
    if os.path.islink(path) and not os.path.exists(path):
        raise InputError(
            f"{path} is a broken link to {os.readlink(path)!r}; mend the link, or remove it"
        )


def find_entries(pattern: str) -> tuple[list[tuple[str, int, str]], list[str]]:
    """List each file that a path or pattern names, with size and stamp, and the folders."""
    fs, path = file_system(pattern)
    prefix = "" if is_local(pattern) else pattern.partition("://")[0] + "://"
    with reporting("list", pattern):
        if fs.isfile(path) or (not prefix and os.path.islink(path) and not os.path.isdir(path)):
            names = [path]
        else:
            names = fs.ls(path, detail=False) if fs.isdir(path) else fs.glob(path)
        # As in a shell, a pattern passes over hidden files.
        names = [n for n in names if n == path or not posixpath.basename(n).startswith(".")]
        for name in () if prefix else names:
            _check_usable(name)
        entries = [(prefix + n, fs.info(os.path.realpath(n) if not prefix else n)) for n in names]
    files = [(url, int(i["size"]), _stamp(i)) for url, i in entries if i["type"] == "file"]
    folders = {url.rstrip("/") for url, info in entries if info["type"] == "directory"}
    return files, sorted(folders - {absolute(pattern)})


def find_files(pattern: str) -> list[tuple[str, int, str]]:
    return find_entries(pattern)[0]


def write_mark(url: str) -> str:
    """Return what changes with each write, even if `cp -p` puts the old time back."""
    fs, path = file_system(url)
    with reporting("read", url):
        if not is_local(url):
            return _stamp(fs.info(path))
        facts = os.stat(path)
    return f"{facts.st_size}-{facts.st_ino}-{facts.st_mtime_ns}-{facts.st_ctime_ns}"


@contextlib.contextmanager
def open_input(url: str, *, reads_ahead: bool = True) -> Iterator[BinaryIO]:
    fs, path = file_system(url)
    options = {"block_size": BUFFER_BYTES} if reads_ahead else {"cache_type": "none"}
    with reporting("read", url), fs.open(path, "rb", **options) as stream:
        yield stream


def file_digest(url: str, ranges: ByteRanges | None = None) -> str:
    """Hash all its bytes, or those from each start to its stop."""
    digest = hashlib.sha256()
    with open_input(url, reads_ahead=False) as stream:
        for start, stop in ranges or [(0, stream.seek(0, os.SEEK_END))]:
            stream.seek(start)
            for offset in range(start, stop, BUFFER_BYTES):
                digest.update(stream.read(min(BUFFER_BYTES, stop - offset)))
    return digest.hexdigest()
