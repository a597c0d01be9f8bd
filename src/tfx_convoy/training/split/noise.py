"""Random draws that do not depend on how the batch is split, and none at all for the check."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.split.rows import Rows, cut

_DRAWS = ("normal", "truncated_normal", "uniform")
_APIS = tf, tf.compat.v2  # Keras 2 takes its functions from the second
_PARAMETERS = {"uniform": ("minval", "maxval", "dtype", "seed", "name")}
_OF_NORMALS = ("mean", "stddev", "dtype", "seed", "name")


@contextlib.contextmanager
def from_the_runs_seed() -> Iterator[None]:
    """Have `tf.random` draw as `keras.random` does: alike on each replica, and after a restart."""

    def drawing(name: str) -> Callable[..., Any]:
        def draw(_: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
            kwargs |= zip(_PARAMETERS.get(name, _OF_NORMALS), args, strict=False)
            stateless = getattr(tf.random, f"stateless_{name}")
            return stateless(shape, **kwargs | {"seed": keras_internals.draw_seed()})

        return draw

    def dropout(_: Any, x: Any, rate: Any, noise_shape: Any = None, *__: Any, **___: Any) -> Any:
        seed = keras_internals.draw_seed()
        return tf.nn.experimental.stateless_dropout(x, rate, seed, noise_shape=noise_shape)

    with contextlib.ExitStack() as stack:
        for api in _APIS:
            for name in _DRAWS:
                stack.enter_context(wrapping(api.random, name, drawing(name)))
            stack.enter_context(wrapping(api.nn, "dropout", dropout))
        yield


@contextlib.contextmanager
def for_own_rows(rows: Rows, batches: int) -> Iterator[None]:
    """A draw with a row for each of the replica's is made for all rows, and then cut."""
    count = batches * rows.count

    def draw(stateless: Callable[..., Any], shape: Any, *args: Any, **kwargs: Any) -> Any:
        known = tf.zeros(shape).shape
        if not known.rank or known[0] != count:
            return stateless(shape, *args, **kwargs)
        bounds = (value for key, value in kwargs.items() if key not in ("seed", "dtype"))
        if any(isinstance(each, tf.Tensor) and each.shape.rank == known.rank for each in bounds):
            # They may differ by row, so the other rows cannot be drawn here.
            return stateless(shape, *args, **kwargs | {"seed": _own(kwargs["seed"], rows)})
        whole = tf.concat([[batches * rows.batch_size], tf.cast(shape, tf.int32)[1:]], 0)
        drawn = tf.ensure_shape(stateless(whole, *args, **kwargs), [None, *known[1:]])
        return cut(drawn, batches * rows.start, count)

    def dropout(
        _: Any, x: Any, rate: Any, seed: Any, rng_alg: Any = None, noise_shape: Any = None
    ) -> Any:
        own_seed = seed if x.shape[:1] == [count] else _own(seed, rows)

        def sample(shape: Any, dtype: Any) -> Any:
            return tf.random.stateless_uniform(shape, seed=own_seed, dtype=dtype)

        return tf.nn.experimental.general_dropout(x, rate, sample, noise_shape)

    with contextlib.ExitStack() as stack:
        for name in _DRAWS:
            stack.enter_context(wrapping(tf.random, f"stateless_{name}", draw))
        stack.enter_context(wrapping(tf.nn.experimental, "stateless_dropout", dropout))
        yield


def _own(seed: Any, rows: Rows) -> Any:
    """Where rows cannot be told apart, at least no two replicas draw the same."""
    return tf.random.fold_in(seed, tf.cast(rows.replica, tf.int32))


@contextlib.contextmanager
def off() -> Iterator[None]:
    """Every draw is its mean or its lower bound, and dropout drops nothing."""

    def constant(stateless: Callable[..., Any], shape: Any, *args: Any, **kwargs: Any) -> Any:
        drawn = stateless(shape, *args, **kwargs)
        low = kwargs.get("mean", kwargs.get("minval", 0))
        return tf.zeros_like(drawn) + tf.cast(low, drawn.dtype)

    with contextlib.ExitStack() as stack:
        stack.enter_context(from_the_runs_seed())
        for name in _DRAWS:
            stack.enter_context(wrapping(tf.random, f"stateless_{name}", constant))
        dropout = wrapping(tf.nn.experimental, "stateless_dropout", lambda _, x, *a, **k: x)
        stack.enter_context(dropout)
        yield
