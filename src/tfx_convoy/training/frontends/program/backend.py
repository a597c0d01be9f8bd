"""Refuses a choice of back end that a program makes only once Keras has been loaded for it."""

import builtins
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfx_convoy.errors import InputError
from tfx_convoy.training.patching import wrapping

_LOADING_KERAS = "keras", "tensorflow", "tf_keras"


def _choices() -> tuple[str, bool]:
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return os.environ.get("KERAS_BACKEND") or "tensorflow", is_legacy


def _check_backend(name: str) -> None:
    if name != keras.backend.backend():
        raise InputError(
            f"the program picks Keras's {name} back end, when Keras is loaded for "
            f"{keras.backend.backend()} already; set KERAS_BACKEND to tensorflow or jax in your "
            "shell, or to a literal value at the top level of a script"
        )


@contextlib.contextmanager
def checking_choice(user_files: set[str]) -> Iterator[None]:
    """Under plain Python, the variables count as they stand at the program's first such import."""
    was_legacy, first_import = _choices()[1], contextlib.ExitStack()

    def load(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_theirs = len(args) > 1 and (args[1] or {}).get("__file__") in user_files
        if is_theirs and args[0].startswith(_LOADING_KERAS):
            first_import.close()
            backend, is_legacy = _choices()
            _check_backend(backend)
            if is_legacy != was_legacy:
                raise InputError(
                    "the program sets TF_USE_LEGACY_KERAS only as it runs, when TensorFlow is "
                    "loaded already; set it to a literal value at the top level of the script"
                )
        return own(*args, **kwargs)

    first_import.enter_context(wrapping(builtins, "__import__", load))
    with (
        first_import,
        wrapping(keras.config, "set_backend", lambda _, backend: _check_backend(backend)),
    ):
        yield
