"""Folders and caches that one worker or attempt has made are no obstacle to another."""

import contextlib
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training import digests
from tfx_convoy.training.patching import wrapping

_IN_BETWEEN = "os", "pathlib", "pathlib._local", __name__, wrapping.__module__


class Folders:
    def __init__(self, given: Assignment, run: RunDirectory) -> None:
        self._given, self._run = given, run
        self._made: set[str] = set()
        self._caches: dict[str, str] = {}

    def managing(self) -> AbstractContextManager[None]:
        return wrapping(os, "mkdir", self._mkdir)

    def _note_of(self, path: str) -> str:
        """It is written before the thing itself, and says that this run has made that."""
        return f"{rundir.FITS}/made/{digests.of_parts([path])}"

    def _mkdir(self, mkdir: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or not self._must_be_new():
            return mkdir(path, *args, **kwargs)
        whole = os.path.abspath(os.fsdecode(path))
        if not os.path.lexists(whole):
            self._run.write(self._note_of(whole), b"")
        elif whole in self._made or not self._run.exists(self._note_of(whole)):
            return mkdir(path, *args, **kwargs)
        with contextlib.suppress(FileExistsError):
            mkdir(path, *args, **kwargs)
        return self._made.add(whole)

    def _must_be_new(self) -> bool:
        """Tell whether the program itself asks for a folder that is not there yet."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get("__name__") not in _IN_BETWEEN:
                return frame.f_code.co_filename in self._given.job.module.paths
            if frame.f_locals.get("exist_ok"):
                break
        return False

    def cache_name(self, name: str) -> str:
        """Only the chief writes the cache that the program names. The others keep their own."""
        if name not in self._caches:
            is_complete = tf.io.gfile.exists(f"{name}.index")
            is_own = bool(self._given.rank) and not is_complete
            self._caches[name] = f"{tempfile.mkdtemp()}/cache" if is_own else name
            if not (self._given.rank or is_complete):
                self._take_over_cache(name)
        return self._caches[name]

    def _take_over_cache(self, name: str) -> None:
        """A kill leaves a lock behind. One that another run has made is left alone."""
        note, lock = self._note_of(os.path.abspath(name)), f"{name}_0.lockfile"
        if not tf.io.gfile.exists(lock):
            self._run.write(note, b"")
        elif self._run.exists(note):
            for each in [*tf.io.gfile.glob(f"{name}_0.data-*.tempstate*"), lock]:
                tf.io.gfile.remove(each)
