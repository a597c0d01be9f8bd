"""Files on a local disk, `s3://` or `gs://`, with writes that appear whole or not at all."""

import contextlib
import copy
import itertools
import os
import posixpath
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from tfx_convoy.documents import Document
from tfx_convoy.errors import LastingStorageError, StorageError
from tfx_convoy.storage import gcs
from tfx_convoy.storage.failures import DamagedFileError, MissingFileError, reopening, reporting
from tfx_convoy.storage.files import (
    BUFFER_BYTES,
    absolute,
    file_system,
    is_local,
    is_on_disk,
    open_input,
)
from tfx_convoy.storage.permissions import PUBLIC
from tfx_convoy.system.scratch import scratch_folder

_CHEAPER_THAN_A_REQUEST = 16 << 10  # It counts the bytes of a gap between two ranges.
_PARTIAL = ".partial-"
_PARTIAL_MARK = re.compile(rf"(?<![^/]){re.escape(_PARTIAL)}[0-9a-f]{{8}}-(?=[^/]+$)")
_REQUESTS_AT_ONCE = 16
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_CONFLICT_PAUSES = (0.1, 0.3, 1.0)
HIDDEN = ".tfx-convoy"  # It holds our own files, inside a folder that other programs read.

DocumentT = TypeVar("DocumentT", bound=Document)
T = TypeVar("T")
ResultT = TypeVar("ResultT")


@contextlib.contextmanager
def local_copy(url: str) -> Iterator[str]:
    """Yield a path at which TensorFlow can read the folder: its own, or that of a passing copy."""
    source = Store(url)
    # TensorFlow takes the path of a model's variables for a pattern.
    if source.is_local and set(source.root).isdisjoint("*?[\\"):
        yield source.root
        return
    with scratch_folder() as (folder, _):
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
        self._fs, self._root_path = file_system(url)
        self._mode = PUBLIC

    def with_mode(self, mode: int) -> Self:
        """Return the same folder, in which new local files get no more rights than these."""
        restricted = copy.copy(self)
        restricted._mode = mode
        return restricted

    @property
    def is_on_disk(self) -> bool:
        return is_on_disk(self.root)

    def at_once(self, request: Callable[[T], ResultT], items: Iterable[T]) -> list[ResultT]:
        """On an object store, the requests wait for their answers side by side."""
        if self.is_local:
            return [*map(request, items)]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "convoy_request") as pool:
            return [*pool.map(request, items)]

    def url(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _path(self, name: str) -> str:
        return f"{self._root_path}/{name}" if name else self._root_path

    def exists(self, name: str) -> bool:
        with reporting("look for", self.url(name)):
            try:
                reopening(lambda: self._fs.info(self._path(name)))
            except (FileNotFoundError, NotADirectoryError):
                return False
        return True

    def is_folder(self, name: str) -> bool:
        with reporting("look for", self.url(name)):
            return bool(self._fs.isdir(self._path(name)))

    def files(self, folder: str) -> dict[str, int]:
        """Return the size of each file below a folder, by its path from there."""
        path = self._path(folder)
        # By default fsspec takes a local folder that it cannot list for an empty one.
        options = {"on_error": _raise_unless_missing} if self.is_local else {}
        with reporting("list", self.url(folder)):
            found = reopening(lambda: self._fs.find(path, detail=True, **options))
        return {
            name.removeprefix(f"{path}/"): int(info["size"])
            for name, info in sorted(found.items())
            if info["type"] == "file" and name.startswith(f"{path}/") and not name.endswith("/")
        }

    def children(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly in a folder."""
        with reporting("list", self.url(folder)):
            try:
                paths = reopening(lambda: self._fs.ls(self._path(folder), detail=False))
            except FileNotFoundError:
                return []
        own = self._path(folder)
        return sorted(posixpath.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != own)

    def read(self, name: str) -> bytes:
        with reporting("read", self.url(name)):
            return bytes(reopening(lambda: self._fs.cat_file(self._path(name))))

    def read_document(
        self, name: str, kind: type[DocumentT], *, replaceable: bool = False
    ) -> DocumentT | None:
        """Return None if the file is missing, or if it is damaged and can be made again."""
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
        """Yield a stream whose content appears under `name` only if the block succeeds."""
        write = self._write_file if self.is_local else self._write_object
        with reporting("write", self.url(name)), write(self._path(name)) as stream:
            yield stream

    @contextlib.contextmanager
    def _write_file(self, path: str) -> Iterator[BinaryIO]:
        folder, base = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        partial = f"{folder}/{_PARTIAL}{uuid.uuid4().hex[:8]}-{base}"
        try:
            with open(os.open(partial, _NEW_FILE, self._mode), "wb") as stream:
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
        stream = self._fs.open(path, "wb", block_size=BUFFER_BYTES)
        try:
            yield stream
            self._guard()
        except BaseException:
            with contextlib.suppress(Exception):
                stream.discard()
            stream.closed = True  # Closing would commit what was written so far.
            raise
        stream.close()

    def write(self, name: str, data: bytes) -> None:
        with self.writer(name) as stream:
            stream.write(data)

    def create(self, name: str) -> bool:
        """Make a file whose content means nothing. Of several callers, exactly one is told True."""
        if not self.is_local:
            return self._create_object(name)
        path = Path(self._path(name))
        with reporting("write", self.url(name)):
            os.makedirs(path.parent, exist_ok=True)
            try:
                path.touch(exist_ok=False)  # fsspec would look and then write, so two could win.
            except FileExistsError:
                return False
        return True

    def _create_object(self, name: str) -> bool:
        """After a refusal the content tells who won, since the refusal itself cannot.

        Stores word it differently, S3 may refuse both of two racers, and a client that repeats
        a request whose answer was lost is refused by its own first try.
        """
        if self._is_gcs:
            gcs.check_not_zonal(self._fs, self._root_path)
        token, pauses = uuid.uuid4().hex.encode(), iter(_CONFLICT_PAUSES)
        while True:
            try:
                with reporting("write", self.url(name)):
                    self._fs.pipe_file(self._path(name), token, mode="create")
                return True
            except LastingStorageError:
                raise
            except StorageError:
                with contextlib.suppress(MissingFileError):
                    return self.read(name) == token
                if (pause := next(pauses, None)) is None:
                    raise
                time.sleep(pause)

    @property
    def _is_gcs(self) -> bool:
        return self.root.startswith("gs://")

    def copy_from(self, source: "Store", source_name: str, name: str) -> None:
        with open_input(source.url(source_name)) as data, self.writer(name) as stream:
            while True:
                with reporting("read", source.url(source_name)):
                    chunk = data.read(BUFFER_BYTES)
                if not chunk:
                    return
                stream.write(chunk)

    def is_linked(self, name: str) -> bool:
        """Tell whether it is a link, or lies behind one. The root itself may be one."""
        parts = name.split("/") if self.is_local and name else []
        paths = (self._path("/".join(parts[: count + 1])) for count in range(len(parts)))
        return ".." in parts or any(map(os.path.islink, paths))

    def delete_file(self, name: str) -> None:
        """We make no links, so neither a link nor what lies behind one is ever deleted."""
        self._guard()
        if not self.is_linked(name):
            with reporting("delete", self.url(name)), contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))

    def delete_files(self, folder: str, names: Iterable[str]) -> None:
        """Delete these from a folder, and then the folders that this has left empty."""
        paths = [posixpath.join(folder, name) for name in names]
        self.at_once(self.delete_file, paths)
        if self._is_gcs:
            gcs.delete_empty_folders(self._fs, self._path(folder), self._guard)
        elif self.is_local:
            inner = {str(each) for path in paths for each in Path(path).parents}
            inner = {each for each in inner - {"."} if Path(each).is_relative_to(folder)}
            for each in sorted(inner | ({folder} if paths else set()), reverse=True):
                if not self.is_linked(each):
                    with contextlib.suppress(OSError):  # It holds something else, or is gone.
                        os.rmdir(self._path(each))

    def files_like(self, folder: str, pattern: str) -> dict[str, int]:
        """List the `files` whose path fits a regular expression, or will once written."""
        wanted, found = re.compile(pattern, re.DOTALL), self.files(folder).items()
        return {name: size for name, size in found if wanted.fullmatch(_PARTIAL_MARK.sub("", name))}

    def delete_like(self, folder: str, pattern: str) -> None:
        """Delete only our own, since people may have put files into the folder."""
        self.delete_files(folder, self.files_like(folder, pattern))

    def delete_empty_folders(self) -> None:
        for folder, _, _ in os.walk(self.root, topdown=False) if self.is_local else ():
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def move_folder(self, folder: str, target: str, last: str) -> None:
        """Where it has to be copied, the file `last` arrives last, and is the first to go."""
        if self.is_on_disk and not self.is_linked(folder):
            self._guard()
            with reporting("move", self.url(folder)):
                os.makedirs(os.path.dirname(self._path(target)), exist_ok=True)
                os.rename(self._path(folder), self._path(target))
            return
        names = sorted(self.files(folder), key=lambda name: name == last)
        for name in names:
            self.copy_from(self, f"{folder}/{name}", f"{target}/{name}")
        self.delete_file(f"{folder}/{last}")
        self.delete_files(folder, names)

    def delete_unfinished(self) -> None:
        """Delete what killed writers have left in this folder. None may be at work in it."""
        for name in self.children("") if self.is_local else ():
            if _PARTIAL_MARK.match(name):
                self.delete_file(name)

    def delete_folder(self, folder: str) -> None:
        """Delete all that is in it. It is only for a passing folder that no one else knows of."""
        if self.is_linked(folder) or (not folder and self.is_local and os.path.islink(self.root)):
            return
        self.delete_files(folder, self.files(folder))
        if self.is_local:
            self._guard()
            shutil.rmtree(self._path(folder), ignore_errors=True)
