"""The files that a program opens for writing, as every worker does at about the same time.

A file that is written anew appears whole, and the chief's version wins. What the others append is
held back until all have come to the same point, and counts only where no lower rank has written.
"""

import contextlib
import filecmp
import io
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfx_convoy.run.events import Assignment
from tfx_convoy.training import patching
from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.frontends.program.files import drafts, writers
from tfx_convoy.training.frontends.program.state.coding import LostError

MOST_KEPT_BYTES = 64 << 20
_OURS = os.path.dirname(os.path.dirname(patching.__file__))
_open, _remove = open, os.remove


class OwnFiles:
    def __init__(self, given: Assignment, is_reading: Callable[[], bool]) -> None:
        self._is_reading = is_reading
        self._given, self._began = given, time.time() - 0.05  # A file's clock is coarse.
        self._is_alone = given.job.distribution.workers == 1
        self._open_files = weakref.WeakValueDictionary[str, Any]()
        self._drafts: dict[str, int] = {}
        self._copies: dict[str, str] = {}
        """By path, it has this worker's version where that is not the published one."""
        self._appended: dict[str, str] = {}
        """By path, it has a file with what this worker has held back."""
        self._published: dict[str, tuple[int, int]] = {}
        self._written, self._owned = set[str](), set[str]()
        self._emptied: dict[str, None] = {}
        self._early, self._touched = list[str](), set[str]()

    @contextlib.contextmanager
    def managing(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(writers.opening(self._open))
            stack.enter_context(writers.drafting(self._draft_for_a_library))
            for name in () if self._is_alone else ("replace", "rename", "remove", "unlink"):
                stack.enter_context(patching.wrapping(os, name, self._move))
            yield

    def _is_the_programs(self) -> bool:
        """What is written while a batch is made is no repeat of what another worker writes."""
        if threading.current_thread() is threading.main_thread():
            for frame, _ in traceback.walk_stack(sys._getframe(2)):
                if (file := frame.f_code.co_filename) in self._given.job.module.paths:
                    return not self._is_reading()
                if file.startswith(_OURS) and file not in (patching.__file__, writers.__file__):
                    break
        return False

    def _open(
        self, own: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **more: Any
    ) -> Any:
        writes = "w" in mode or "a" in mode
        if isinstance(file, int) or not (writes or self._drafts or self._copies):
            return own(file, mode, *args, **more)
        path = os.path.realpath(os.fsdecode(file))
        if "x" in mode or more.get("opener") or not self._is_the_programs():
            return own(file, mode, *args, **more)
        if not writes:
            draft = drafts.name_of(self._drafts[path]) if path in self._drafts else file
            return own(self._copies.get(path, draft), mode, *args, **more)
        if not self._is_plain(path):
            return own(file, mode, *args, **more)
        self._written.add(path)
        self._touched.add(path)
        self._emptied |= {path: None} if "w" in mode else {}
        is_direct = self._is_alone or path in self._owned or ("a" in mode and not self._given.rank)
        if not is_direct:
            more["opener"] = lambda *_: self._hold_back(path) if "a" in mode else self._draft(path)
        self._open_files[path] = opened = own(file, mode, *args, **more)
        if not is_direct and "w" in mode:
            self._finish_on_close(opened, path)
        return opened

    def _draft_for_a_library(self, file: str) -> writers.Draft | None:
        path = os.path.realpath(file)
        is_direct = self._is_alone or path in self._owned or "://" in file
        if is_direct or not (self._is_the_programs() and self._is_plain(path)):
            return None
        self._written.add(path)
        descriptor = self._draft(path)

        def finish() -> None:
            if self._drafts.get(path) == descriptor:
                self._finish(path, self._drafts.pop(path))
            os.close(descriptor)

        return writers.Draft(drafts.name_of(descriptor), finish)

    def _is_plain(self, path: str) -> bool:
        """Anything else is left to `open`, with its errors."""
        try:  # One look only, since another worker may publish the file at any time.
            mode = os.lstat(path).st_mode
            is_free = stat.S_ISREG(mode) and bool(mode & stat.S_IWUSR)
        except OSError:
            is_free = True
        is_free = is_free and os.access(os.path.dirname(path), os.W_OK)
        return is_free and not path.startswith((self._given.scratch_folder, "/proc/", "/sys/"))

    def _draft(self, path: str) -> int:
        for held in (self._copies, self._appended):
            held.pop(path, None)
        self._drafts[path] = descriptor = drafts.new_draft(path)
        return descriptor

    def _hold_back(self, path: str) -> int:
        if path not in self._appended:
            descriptor, self._appended[path] = tempfile.mkstemp()
            os.close(descriptor)
        return os.open(self._appended[path], os.O_RDWR | os.O_APPEND)

    def _finish_on_close(self, opened: Any, path: str) -> None:
        """Each layer of a file closes the one below it, so the lowest is closed last."""
        buffer = getattr(opened, "buffer", opened)
        raw = getattr(buffer, "raw", buffer)
        known, descriptor = weakref.ref(raw), raw.fileno()

        def close() -> None:
            try:
                if self._drafts.get(path) == descriptor:
                    self._finish(path, self._drafts.pop(path))
            finally:
                if (file := known()) is not None:
                    io.FileIO.close(file)

        raw.close = close

    def _finish(self, path: str, descriptor: int) -> None:
        """Another worker's version stays, unless it is from before this attempt."""
        draft = drafts.name_of(descriptor)
        with drafts.locked(path):
            if not self._given.rank or self._may_replace(path):
                drafts.publish(descriptor, path)
                self._published[path] = _identity(path)
            elif not filecmp.cmp(draft, path, shallow=False):
                self._copies[path] = shutil.copyfile(draft, f"{tempfile.mkdtemp()}/copy")

    def _may_replace(self, path: str) -> bool:
        is_old = not os.path.exists(path) or os.path.getmtime(path) < self._began
        return is_old or self._published.get(path) == _identity(path)

    def _move(self, own: Callable[..., None], *paths: Any, **more: Any) -> None:
        """The chief moves or removes its own version, and may have done so already."""
        whole = [os.path.realpath(os.fsdecode(each)) for each in paths]
        if more or not whole or whole[0] not in self._written - self._owned:
            return own(*paths, **more)
        source, *target = whole
        if not self._given.rank:
            self._written.update(target)
            with drafts.locked(source):
                return own(*paths)
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(self._copies.pop(source, source), os.O_RDONLY)
            for path in target:
                self._written.add(path)
                shutil.copyfile(
                    drafts.name_of(descriptor), drafts.name_of(draft := drafts.new_draft(path))
                )
                self._finish(path, draft)
                os.close(draft)
            os.close(descriptor)
        with drafts.locked(source), contextlib.suppress(FileNotFoundError):
            if self._published.get(source) == _identity(source):
                _remove(source)
        return None

    def settle(self, workers: Reducer) -> None:
        """All workers call it at the same point, and each file then goes to its lowest writer."""
        self._flush()
        if not self._given.rank:
            self._publish_open_files({*self._drafts})
        waiting = {*self._drafts, *self._appended, *self._copies} - self._owned
        if not workers.all_gather(np.array(bool(waiting))).any():
            return
        own = os.fsencode("\0".join(self._written))
        lists = [os.fsdecode(broadcast_bytes(workers, own, n)) for n in range(workers.size - 1)]
        taken = {path for each in lists[: workers.rank] for path in each.split("\0")}
        for path in waiting - taken:
            self._take(path)
        for path in waiting & taken:
            self._copies.pop(path, None)
            self._drafts.pop(path, None)
            if path in self._appended:
                _remove(self._appended.pop(path))

    def _take(self, path: str) -> None:
        """No lower rank writes it, so this worker does from now on."""
        self._owned.add(path)
        self._publish_open_files({path} & self._drafts.keys())
        if path in self._copies:
            shutil.copyfile(self._copies.pop(path), path)
        if path in self._appended:
            with _open(self._appended.pop(path), "rb") as held, _open(path, "ab") as file:
                shutil.copyfileobj(held, file)
                if (opened := self._open_files.get(path)) and not opened.closed:
                    os.dup2(file.fileno(), opened.fileno(), inheritable=False)

    def _publish_open_files(self, paths: set[str]) -> None:
        for path in paths:
            with drafts.locked(path):
                drafts.publish(self._drafts.pop(path), path)

    def _flush(self) -> None:
        for path, opened in list(self._open_files.items()):
            if not opened.closed:
                opened.flush()
                self._touched.add(path)

    def note_fit(self) -> None:
        self._touched = set()

    def note_train_begin(self) -> None:
        """A restart empties these files again, and then passes over the hooks that filled them."""
        self._early = [*self._emptied]

    def remembered(self) -> list[Any]:
        """Return the content of each file that the hooks have added to, with its place."""
        self._flush()
        self._publish_open_files({*self._drafts})
        found, left = [], MOST_KEPT_BYTES
        for number, path in enumerate(self._early):
            if path in self._touched and os.path.isfile(path):
                left -= os.path.getsize(path)
                found.append([number, path, np.fromfile(path, np.uint8) if left >= 0 else None])
        return found

    def bring_back(self, remembered: list[Any]) -> None:
        """A path with the time in it is known by its place."""
        self._flush()
        for number, stored, content in remembered if not self._given.rank else ():
            if content is None:
                raise LostError(stored)
            path = stored if stored in self._early else next(iter(self._early[number:]), None)
            if path:
                self._touched.add(path)
                with _open(
                    drafts.name_of(self._drafts[path]) if path in self._drafts else path, "wb"
                ) as file:
                    file.write(content)
                if (opened := self._open_files.get(path)) and not opened.closed:
                    opened.seek(0, os.SEEK_END)


def _identity(path: str) -> tuple[int, int]:
    facts = os.stat(path)
    return facts.st_ino, facts.st_mtime_ns
