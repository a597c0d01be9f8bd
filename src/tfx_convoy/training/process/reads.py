"""Tells which local files the user's code opens for reading."""

import contextlib
import functools
import os
import site
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.run.events import Assignment
from tfx_convoy.training.patching import wrapping

_OF_THE_SYSTEM = "/proc", "/sys", "/dev", "/etc", "/usr/share", "/usr/lib", "/var/run", "/run"
_NATIVE_READERS = (
    (tf.lookup.TextFileInitializer, "__init__"),
    (tf.io.gfile.GFile, "__init__"),
    (keras.Model, "load_weights"),
)
_listeners: list[Callable[[Any], None]] = []


@functools.cache
def _listen_to_python() -> None:
    """An audit hook cannot be removed, so one serves all."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            for listener in _listeners:
                listener(arguments[0])

    sys.addaudithook(hook)


@contextlib.contextmanager
def watching_reads(given: Assignment, note: Callable[[str], None]) -> Iterator[None]:
    """Show `note` each path, but for those of code, of the system, and of the run and its data."""
    folders = [*_OF_THE_SYSTEM, sys.prefix, sys.base_prefix, site.getusersitepackages()]
    folders += [given.job.run_dir, given.scratch_folder, os.path.expanduser("~/.keras")]
    folders += [each.url for each in given.job.pinned_inputs.values() if each]
    starts, inputs = tuple(f"{folder}/" for folder in folders), set(given.job.input_urls)

    def listener(file: Any) -> None:
        if isinstance(file, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(file))
            is_code = path.endswith((".py", ".pyc"))
            if path.isprintable() and not (is_code or path.startswith(starts) or path in inputs):
                note(path)

    def reading(own: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        listener(next(iter([*args, *kwargs.values()]), None))
        return own(owner, *args, **kwargs)

    _listen_to_python()
    with contextlib.ExitStack() as stack:
        for owner, name in _NATIVE_READERS:
            stack.enter_context(wrapping(owner, name, reading))
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield
