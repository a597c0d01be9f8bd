"""Keras's saves write once, on the chief.

Any other worker saves to a folder of its own, and finds the file there if the program loads it
again. So no worker waits for another, and a save may stand behind `is_chief()`.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from tfx_convoy.training.patching import wrapping

_PATH_NAMES = ("filepath", "export_dir", "save_path")
Use = tuple[Any, str, int]
"""A function's owner and name, and the place of the path among its arguments."""


class Saves:
    def __init__(self, rank: int, scratch_folder: str) -> None:
        self.loads = 0
        """How often the program has loaded weights."""
        self.written: list[str] = []
        """The path of each save so far."""
        self.stand_ins: dict[str, str] = {}
        """By path, a copy of what the program would find there had it not been restarted."""
        self.before_writing: Callable[[str], None] = lambda _: None
        self._scratch_folder = scratch_folder
        self._own_folder = tempfile.mkdtemp(dir=scratch_folder) if rank else None

    def of_tensorflow(self) -> contextlib.AbstractContextManager[None]:
        loads = [(tf.train.Checkpoint, "restore", 1), (tf.train.Checkpoint, "read", 1)]
        return self._moved([(tf.saved_model, "save", 1)], [(tf.saved_model, "load", 0), *loads])

    def of_keras(self, keras: ModuleType) -> contextlib.AbstractContextManager[None]:
        saves: list[Use] = [(keras.Model, name, 1) for name in ("save", "save_weights", "export")]
        saves += [(keras.export.ExportArchive, "write_out", 1), (keras.saving, "save_weights", 1)]
        loads: list[Use] = [(keras.Model, "load_weights", 1), (keras.saving, "load_weights", 1)]
        loads += [(keras.Model, "set_weights", 1)]
        for owner in (keras.saving, keras.models):
            saves.append((owner, "save_model", 1))
            loads.append((owner, "load_model", 0))
        return self._moved(saves, loads)

    @contextlib.contextmanager
    def _moved(self, saves: list[Use], loads: list[Use]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for uses, move in ((saves, self._for_saving), (loads, self._for_loading)):
                for owner, name, place in (use for use in uses if hasattr(*use[:2])):
                    stack.enter_context(
                        wrapping(owner, name, functools.partial(_call, move, place))
                    )
            yield

    def _own_copy(self, path: Any) -> str | None:
        """None on the chief, and for a temporary file, which is this worker's already."""
        if not (self._own_folder and isinstance(path, str | os.PathLike)):
            return None
        whole = os.path.abspath(path)
        return None if whole.startswith(self._scratch_folder) else f"{self._own_folder}{whole}"

    def _for_saving(self, path: Any) -> Any:
        if isinstance(path, str | os.PathLike):
            self.before_writing(whole := os.path.abspath(path))
            self.written.append(whole)
            self.stand_ins.pop(whole, None)
        if copy := self._own_copy(path):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy or path

    def _for_loading(self, path: Any) -> Any:
        self.loads += path is not None
        if isinstance(path, str | os.PathLike) and os.path.abspath(path) in self.stand_ins:
            return self.stand_ins[os.path.abspath(path)]
        copy = self._own_copy(path)
        return copy if copy and any(os.path.exists(copy + end) for end in ("", ".index")) else path


def _call(
    move: Callable[[Any], Any], place: int, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    kwargs |= {name: move(kwargs[name]) for name in _PATH_NAMES if name in kwargs}
    return function(*(move(x) if n == place else x for n, x in enumerate(args)), **kwargs)
