"""Imports TensorFlow and TFX sooner, in the processes that are ours."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Garbage collections during those imports would add a quarter to their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # or later ones would visit it all, and in a fork copy every inherited page
        gc.enable()
