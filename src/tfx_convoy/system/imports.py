"""Imports TensorFlow and TFX sooner, in the processes that are ours."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Garbage collections during those imports would add a quarter to their time."""
    gc.disable()
    try:
        yield
    finally:
        # Later collections would visit it all, and in a fork copy every inherited page.
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def without(*names: str) -> Iterator[None]:
    """In the block, these seem not to be installed. They can be imported afterwards."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def for_serving() -> Iterator[None]:
    """TensorFlow imports Keras and JAX if it finds them, and a SavedModel needs neither."""
    with uncollected(), without("jax", "keras", "tf_keras"):
        yield
