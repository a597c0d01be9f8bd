"""Makes a program that seeds nothing do the same on each worker, and after a restart.

TensorFlow's global seed is left alone: with one, a `map` draws the same noise in every epoch.
"""

import collections
import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.training.fit_internals import has_global_seed
from tfx_convoy.training.function_internals import eager_seeds_from
from tfx_convoy.training.patching import wrapping

_seeds = random.Random(0)
_counts = collections.Counter[str]()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    def shuffle(
        own: Any, dataset: Any, buffer_size: Any, seed: Any = None, *rest: Any, **named: Any
    ) -> Any:
        # Inside another dataset's function, a seed would give the same order on each call.
        seed = _or_next(seed) if tf.executing_eagerly() else seed
        return own(dataset, buffer_size, seed, *rest, **named)

    def for_draw(seed: Any) -> Any:
        _counts["draws"] += 1
        # Such as a variable's initial value. Another thread would take its turn by chance.
        return _or_next(seed) if threading.current_thread() is threading.main_thread() else seed

    random.seed(seed)
    np.random.seed(seed)
    _seeds.seed(seed)
    with wrapping(tf.data.Dataset, "shuffle", shuffle), eager_seeds_from(for_draw):
        yield


def seeded_array_order() -> contextlib.AbstractContextManager[None]:
    """For while Keras 2 makes a dataset of arrays, which has one iterator for all epochs."""

    def shuffle(own: Callable[..., Any], value: Any, seed: Any = None, name: Any = None) -> Any:
        return own(value, _or_next(seed), name)

    return wrapping(tf.compat.v2.random, "shuffle", shuffle)


def draws() -> int:
    """Count those of `tf.random` outside a graph."""
    return _counts["draws"]


def _or_next(seed: Any) -> Any:
    is_unseeded = seed is None and not has_global_seed()
    return _seeds.randrange(1, 2**31 - 1) if is_unseeded else seed


def random_state() -> list[Any]:
    """With arrays, since the words of a tuple would be encoded one by one after every step."""
    ours, theirs = ((a, np.array(b), c) for a, b, c in (_seeds.getstate(), random.getstate()))
    return [theirs, np.random.get_state(), ours]


def is_state(state: list[Any]) -> bool:
    return all(map(np.array_equal, *map(tf.nest.flatten, (state, random_state()))))


def set_random_state(state: list[Any]) -> None:
    theirs, ours = ((a, tuple(map(int, b)), c) for a, b, c in state[::2])
    random.setstate(theirs)
    np.random.set_state(state[1])
    _seeds.setstate(ours)
