"""Has a program find the files that a finished fit has saved, although the fit is passed over.

A later fit may write over such a file, as each fold of a cross-validation does with its best
weights. The chief then keeps a copy in the run directory first.
"""

import os
import tempfile
from collections.abc import Iterable

from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store
from tfx_convoy.storage.marks import content_marks
from tfx_convoy.training import digests
from tfx_convoy.training.frontends.program.saves import Saves

Marks = dict[str, str]
"""Of the content at each path."""


def marks_of(paths: Iterable[str]) -> Marks:
    """A save may also be a folder, or the common start of a checkpoint's file names."""
    found = {}
    for path in dict.fromkeys(paths):
        inside = [f"{path}/{name}" for name in Store(path).files("")]
        if marks := content_marks([path, f"{path}.index", *inside]):
            found[path] = digests.of_parts(marks.values())
    return found


def _copy_name(mark: str) -> str:
    return f"{rundir.FITS}/files/{mark}"


class SavedFiles:
    def __init__(self, run: RunDirectory, saves: Saves, *, is_chief: bool) -> None:
        self._run = run
        self._saves = saves
        self._of_ended_fits: Marks = {}
        if is_chief:
            saves.before_writing = self._keep_copy

    def note_end(self, marks: Marks) -> None:
        self._of_ended_fits |= marks

    def replaced_among(self, marks: Marks) -> list[str] | None:
        """For the chief: the paths that hold something else now. None if one has no copy."""
        now = marks_of(marks)
        replaced = [path for path, mark in marks.items() if now.get(path) != mark]
        has_copies = all(
            path in now and self._run.exists(_copy_name(marks[path])) for path in replaced
        )
        return replaced if has_copies else None

    def bring_back(self, marks: Marks, replaced: list[str]) -> None:
        """From now on, a load of one of these paths gets what that fit has saved."""
        for path, mark in marks.items():
            self._saves.stand_ins.pop(path, None)
            if path in replaced:
                folder, name = Store(tempfile.mkdtemp()), os.path.basename(path)
                folder.copy_from(self._run, _copy_name(mark), name)
                self._saves.stand_ins[path] = folder.url(name)

    def _keep_copy(self, path: str) -> None:
        mark = self._of_ended_fits.pop(path, None)
        if mark and os.path.isfile(path) and marks_of([path]) == {path: mark}:
            self._run.copy_from(Store(path), "", _copy_name(mark))
