"""Has a program find the files that a finished fit has saved, although the fit is passed over.

A later fit may write over such a file, as each fold of a cross-validation does with its best
weights. The chief then keeps a copy in the run directory first.
"""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterable

from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store
from tfx_convoy.storage.marks import content_marks
from tfx_convoy.training import digests
from tfx_convoy.training.frontends.program.files.saves import Saves
from tfx_convoy.training.frontends.program.state.coding import LostError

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


def _moved(path: str, moves: dict[str, str]) -> str:
    """A saver's path may have fields, such as {epoch}, which the file's name has filled in."""
    for old, new in moves.items():
        texts = [re.split(r"\{[^}]*\}", each) for each in (old, new)]
        match = re.fullmatch("(.*)".join(map(re.escape, texts[0])), path)
        if match and len(texts[0]) == len(texts[1]):
            return "".join(map(str.__add__, texts[1], [*match.groups(), ""]))
    return path


def _copy(old: str, new: str) -> None:
    os.makedirs(os.path.dirname(new), exist_ok=True)
    if os.path.isdir(old):
        shutil.copytree(old, new, dirs_exist_ok=True)
        return
    for end in (each.removeprefix(old) for each in glob.glob(f"{glob.escape(old)}*")):
        if re.fullmatch(r"|\.index|\.data-\d+-of-\d+", end):
            shutil.copyfile(old + end, new + end)


class SavedFiles:
    def __init__(self, run: RunDirectory, saves: Saves, *, is_chief: bool) -> None:
        self._run = run
        self._saves = saves
        self._of_ended_fits: Marks = {}
        self._is_chief = is_chief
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

    def bring_back(self, marks: Marks, replaced: list[str], moves: dict[str, str]) -> Marks:
        """From now on, a load gets what that fit has saved. Return the marks by the new paths.

        `moves` has the paths that the savers had and have, since those may hold the time.
        """
        found = {}
        for path, mark in marks.items():
            found[new := _moved(path, moves)] = mark
            self._saves.stand_ins.pop(new, None)
            if path in replaced:
                folder, name = Store(tempfile.mkdtemp()), os.path.basename(path)
                folder.copy_from(self._run, _copy_name(mark), name)
                self._saves.stand_ins[new] = folder.url(name)
            elif self._is_chief and not marks_of([path]):
                if not any(map(os.path.exists, marks)):  # A program may keep only its latest.
                    raise LostError(path)
            elif new != path and self._is_chief:
                _copy(path, new)
            elif new != path:
                self._saves.stand_ins[new] = path
        return found

    def _keep_copy(self, path: str) -> None:
        mark = self._of_ended_fits.pop(path, None)
        if mark and os.path.isfile(path) and marks_of([path]) == {path: mark}:
            self._run.copy_from(Store(path), "", _copy_name(mark))
