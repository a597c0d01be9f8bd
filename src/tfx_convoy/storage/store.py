"""Files on a local disk, `s3://` or `gs://`, with writes that appear whole or not at all."""

import contextlib
import errno
import hashlib
import itertools
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tfx_convoy.documents import Document
from tfx_convoy.errors import (
    ConvoyError,
    InputError,
    LastingStorageError,
    StorageError,
    require_extra,
)

_OBJECT_STORES = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs")}  # scheme: (extra, module)
_BUFFER_BYTES = 8 << 20
_CHEAPER_THAN_A_REQUEST = 16 << 10  # bytes of a gap between two ranges
_PARTIAL = ".partial-"
HIDDEN = ".tfx-convoy"  # our own files, inside a folder that other programs read

DocumentT = TypeVar("DocumentT", bound=Document)


class MissingFileError(LastingStorageError):
    """The store works, but does not hold the file."""


class DamagedFileError(InputError):
    """A stored file is not what was written."""


def is_local(url: str) -> bool:
    return "://" not in url or url.startswith("file://")


def absolute(url: str | Path) -> str:
    text = str(url)
    if is_local(text):
        return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))
    return text.rstrip("/")


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    if is_local(url):
        return fsspec.filesystem("file"), absolute(url)
    scheme, _, path = absolute(url).partition("://")
    if scheme not in _OBJECT_STORES:
        raise InputError(f"{url} is on an unknown kind of store; use a path, s3:// or gs://")
    require_extra(*_OBJECT_STORES[scheme], purpose=f"{scheme}://")
    # Other processes write to the same folders, so a cached listing would be wrong.
    return fsspec.filesystem(scheme, use_listings_cache=False), path


@contextlib.contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Turn whatever a store's client raises into a message with the cause."""
    try:
        yield
    except ConvoyError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        message = f"cannot {action} {url}: {cause}"
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise LastingStorageError(f"{message}; free some space, then run again") from error
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            raise MissingFileError(message) from error
        if isinstance(error, IsADirectoryError):
            raise InputError(f"{message}; name a file") from error
        if isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS:
            raise LastingStorageError(f"{message}; check the permissions") from error
        raise StorageError(f"{message}; check the store, then run again") from error


def find_files(pattern: str) -> list[tuple[str, int, str]]:
    """The URL, size and write stamp of each file that a path, folder or pattern names."""
    fs, path = _file_system(pattern)
    prefix = "" if is_local(pattern) else pattern.partition("://")[0] + "://"
    with reporting("list", pattern):
        if fs.isfile(path):
            names = [path]
        else:
            names = fs.ls(path, detail=False) if fs.isdir(path) else fs.glob(path)
        # As in a shell, a pattern passes over hidden files.
        names = [n for n in names if n == path or not posixpath.basename(n).startswith(".")]
        entries = [(n, fs.info(os.path.realpath(n) if not prefix else n)) for n in names]
    return [
        (
            prefix + name,
            int(info["size"]),
            str(info.get("ETag") or info.get("etag") or info["mtime"]),
        )
        for name, info in entries
        if info["type"] == "file"
    ]


@contextlib.contextmanager
def open_input(url: str) -> Iterator[BinaryIO]:
    fs, path = _file_system(url)
    with reporting("read", url), fs.open(path, "rb", block_size=_BUFFER_BYTES) as stream:
        yield stream


def file_digest(url: str) -> str:
    digest = hashlib.sha256()
    with open_input(url) as stream:
        while chunk := stream.read(_BUFFER_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def local_copy(url: str) -> Iterator[str]:
    """A path at which TensorFlow can read the folder: its own, or that of a passing copy."""
    source = Store(url)
    # TensorFlow takes the path of a model's variables for a pattern.
    if source.is_local and set(source.root).isdisjoint("*?[\\"):
        yield source.root
        return
    with tempfile.TemporaryDirectory(prefix="tfx-convoy-") as folder:
        for name in source.files(""):
            Store(folder).copy_from(source, name, name)
        yield folder


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _read_range(descriptor: int, start: int, stop: int) -> bytes:
    data = os.pread(descriptor, stop - start, start)
    is_short = 0 < len(data) < stop - start  # Linux reads at most 2 GB at a time
    return data + _read_range(descriptor, start + len(data), stop) if is_short else data


class Store:
    """A folder whose files are named by relative paths.

    `guard` is called just before each change becomes visible, and may refuse it by raising.
    """

    def __init__(self, url: str, guard: Callable[[], None] = lambda: None) -> None:
        self.root = absolute(url)
        self.is_local = is_local(url)
        self._guard = guard
        self._fs, self._root_path = _file_system(url)

    def url(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _path(self, name: str) -> str:
        return f"{self._root_path}/{name}" if name else self._root_path

    def exists(self, name: str) -> bool:
        with reporting("look for", self.url(name)):
            try:
                self._fs.info(self._path(name))
            except (FileNotFoundError, NotADirectoryError):
                return False
        return True

    def files(self, folder: str) -> dict[str, int]:
        """The size of each file below a folder, by its path from there."""
        path = self._path(folder)
        # By default fsspec takes a local folder that it cannot list for an empty one.
        options = {"on_error": _raise_unless_missing} if self.is_local else {}
        with reporting("list", self.url(folder)):
            found = self._fs.find(path, detail=True, **options)
        return {
            name.removeprefix(f"{path}/"): int(info["size"])
            for name, info in sorted(found.items())
            if info["type"] == "file" and name.startswith(f"{path}/") and not name.endswith("/")
        }

    def children(self, folder: str) -> list[str]:
        """The names of the files and folders directly in a folder."""
        with reporting("list", self.url(folder)):
            try:
                paths = self._fs.ls(self._path(folder), detail=False)
            except FileNotFoundError:
                return []
        own = self._path(folder)
        return sorted(posixpath.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != own)

    def read(self, name: str) -> bytes:
        with reporting("read", self.url(name)):
            return bytes(self._fs.cat_file(self._path(name)))

    def read_document(
        self, name: str, kind: type[DocumentT], *, replaceable: bool = False
    ) -> DocumentT | None:
        """None if the file is missing, or if it is damaged and can be made again."""
        try:
            return kind.from_bytes(self.read(name), self.url(name))
        except MissingFileError:
            return None
        except ValueError as error:
            if replaceable:
                return None
            reason = str(error).splitlines()[0]
            raise DamagedFileError(
                f"{self.url(name)} is damaged ({reason}); restore it, or use a new run directory"
            ) from None

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Read each (name, start, stop); on an object store, all at the same time."""
        if self.is_local:
            chunks = []
            for name, group in itertools.groupby(ranges, key=lambda item: item[0]):
                with reporting("read", self.url(name)), open(self._path(name), "rb", 0) as file:
                    chunks += [_read_range(file.fileno(), a, b) for _, a, b in group]
            return chunks
        requests: list[tuple[str, int, int]] = []
        served_by = []
        for name, start, stop in ranges:
            last_name, first, last_stop = requests[-1] if requests else ("", 0, 0)
            if name == last_name and 0 <= start - last_stop <= _CHEAPER_THAN_A_REQUEST:
                requests[-1] = (name, first, stop)
            else:
                requests.append((name, start, stop))
            served_by.append(len(requests) - 1)
        names, starts, stops = map(list, zip(*requests, strict=True))
        answers = self._fs.cat_ranges([self._path(name) for name in names], starts, stops)
        for name, answer in zip(names, answers, strict=True):
            if isinstance(answer, Exception):
                with reporting("read", self.url(name)):
                    raise answer
        return [
            answers[index][start - requests[index][1] : stop - requests[index][1]]
            for index, (_, start, stop) in zip(served_by, ranges, strict=True)
        ]

    @contextlib.contextmanager
    def writer(self, name: str) -> Iterator[BinaryIO]:
        """A stream whose content appears under `name` only if the block succeeds."""
        write = self._write_file if self.is_local else self._write_object
        with reporting("write", self.url(name)), write(self._path(name)) as stream:
            yield stream

    @contextlib.contextmanager
    def _write_file(self, path: str) -> Iterator[BinaryIO]:
        folder, base = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        partial = f"{folder}/{_PARTIAL}{uuid.uuid4().hex[:8]}-{base}"
        try:
            with open(partial, "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            self._guard()
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        # Without this a power cut could keep a later manifest and lose this file's name.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _write_object(self, path: str) -> Iterator[BinaryIO]:
        stream = self._fs.open(path, "wb", block_size=_BUFFER_BYTES)
        try:
            yield stream
            self._guard()
        except BaseException:
            with contextlib.suppress(Exception):
                stream.discard()
            stream.closed = True  # closing would commit what was written so far
            raise
        stream.close()

    def write(self, name: str, data: bytes) -> None:
        with self.writer(name) as stream:
            stream.write(data)

    def create(self, name: str) -> bool:
        """Make an empty file. Of several callers, exactly one is told True."""
        path = self._path(name)
        with reporting("write", self.url(name)):
            if self.is_local:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                if self.is_local:  # fsspec would look and then write, so that two could win
                    Path(path).touch(exist_ok=False)
                else:
                    self._fs.pipe_file(path, b"", mode="create")
            except FileExistsError:
                return False
        return True

    def copy_from(self, source: "Store", source_name: str, name: str) -> None:
        with open_input(source.url(source_name)) as data, self.writer(name) as stream:
            while True:
                with reporting("read", source.url(source_name)):
                    chunk = data.read(_BUFFER_BYTES)
                if not chunk:
                    return
                stream.write(chunk)

    def delete_file(self, name: str) -> None:
        self._guard()
        with reporting("delete", self.url(name)), contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def delete_folder(self, folder: str) -> None:
        for name in self.files(folder):
            self.delete_file(posixpath.join(folder, name))
        if self.is_local:
            self._guard()
            shutil.rmtree(self._path(folder), ignore_errors=True)
