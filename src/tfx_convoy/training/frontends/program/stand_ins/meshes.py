"""Takes the place of the calls by which a program on JAX would join processes and spread itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfx_convoy.training.patching import replacing


@contextlib.contextmanager
def installed(notice: Callable[[str], None]) -> Iterator[None]:
    import jax  # It is an extra.

    def ignored(name: str, *_: Any, **__: Any) -> None:
        notice(f"{name} has no effect: the run shares out each batch, and replicates the weights.")

    @contextlib.contextmanager
    def scope(distribution: Any) -> Iterator[None]:
        ignored(f"{type(distribution).__name__}.scope")
        yield

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (jax.distributed, "initialize"),
            (keras.distribution, "initialize"),
            (keras.distribution, "set_distribution"),
        ):
            stand_in = functools.partial(ignored, f"{owner.__name__}.{name}")
            stack.enter_context(replacing(owner, name, stand_in))
        for kind in (keras.distribution.DataParallel, keras.distribution.ModelParallel):
            stack.enter_context(replacing(kind, "scope", scope))
        yield
