"""The ways in which libraries write a file without looking up the built-in `open`."""

import contextlib
import functools
import io
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
import wrapt
from numpy.lib import _datasource

from tfx_convoy.training.patching import replacing, wrapping


class Draft(NamedTuple):
    path: str
    finish: Callable[[], None]


Drafter = Callable[[str], Draft | None]
"""Takes a file that is to be written anew, and returns its stand-in if it needs one."""


@contextlib.contextmanager
def opening(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap `open`, also where a module has kept it under a name of its own, as tarfile has."""
    original = open
    modules = [each for each in list(sys.modules.values()) if type(each) is type(sys)]
    holders = [(x, name) for x in modules for name, value in vars(x).items() if value is original]
    with contextlib.ExitStack() as stack:
        stack.enter_context(wrapping(sys.modules["builtins"], "open", wrapper))
        for module, name in holders:
            if module.__name__ in sys.stdlib_module_names - {"_io", "tokenize"}:
                stack.enter_context(replacing(module, name, open))
        stack.enter_context(mock.patch.dict(_datasource._file_openers._file_openers, {None: open}))  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def drafting(drafter: Drafter) -> Iterator[None]:
    """Have writers in native code write to drafts."""
    with contextlib.ExitStack() as stack:

        def take_over(writer: type, path_name: str, default_mode: str | None = None) -> None:
            """`default_mode` is given for a class that can also read."""
            begin = functools.partial(_begin, drafter, path_name, default_mode)
            stack.enter_context(wrapping(writer, "__init__", begin))
            for name in ("close", "__exit__"):
                stack.enter_context(wrapping(writer, name, _end))

        take_over(tf.io.TFRecordWriter, "path")
        take_over(tf.io.gfile.GFile, "name", "r")
        stack.enter_context(wrapping(tf.io, "write_file", functools.partial(_write_file, drafter)))
        wrapt.register_post_import_hook(lambda h5py: take_over(h5py.File, "name", "r"), "h5py")
        wrapt.register_post_import_hook(
            lambda parquet: take_over(parquet.ParquetWriter, "where"), "pyarrow.parquet"
        )
        yield


def _begin(
    drafter: Drafter,
    path_name: str,
    default_mode: str | None,
    init: Callable[..., None],
    /,
    writer: Any,
    *args: Any,
    **named: Any,
) -> None:
    file, *rest = (named.pop(path_name), *args) if path_name in named else args
    mode = "w" if default_mode is None else named.get("mode", rest[0] if rest else default_mode)
    is_new = isinstance(file, str | os.PathLike) and mode in ("w", "wb", "w+", "wb+")
    is_local = not (named.get("filesystem") or named.get("driver"))
    if draft := drafter(os.fsdecode(file)) if is_new and is_local else None:
        # HDF5 asks for the real path of a file, and a draft has none yet.
        is_hdf5 = type(writer).__module__.startswith("h5py")
        file = io.FileIO(draft.path, "w+") if is_hdf5 else draft.path
    init(writer, file, *rest, **named)
    if draft:
        # What a dropped writer still flushes goes to the same file, which has its name by then.
        writer.tfx_convoy_finish = weakref.finalize(writer, draft.finish)


def _end(close: Callable[..., Any], writer: Any, *args: Any, **named: Any) -> Any:
    try:
        return close(writer, *args, **named)
    finally:
        getattr(writer, "tfx_convoy_finish", lambda: None)()


def _write_file(
    drafter: Drafter, write: Callable[..., Any], filename: Any, *args: Any, **named: Any
) -> Any:
    draft = drafter(filename) if isinstance(filename, str) and tf.executing_eagerly() else None
    if not draft:
        return write(filename, *args, **named)
    try:
        return write(draft.path, *args, **named)
    finally:
        draft.finish()
