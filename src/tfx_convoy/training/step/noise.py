"""Makes `tf.random` draw as `keras.random` does: alike on each replica, and after a restart."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.patching import wrapping

_OF_NORMALS = "shape mean stddev dtype seed name"
_PARAMETERS = {
    "categorical": "logits num_samples dtype seed name",
    "normal": _OF_NORMALS,
    "shuffle": "value seed name",
    "truncated_normal": _OF_NORMALS,
    "uniform": "shape minval maxval dtype seed name",
}


@contextlib.contextmanager
def from_the_runs_seed(replica: Any = None) -> Iterator[None]:
    """With `replica`, the trace is of that replica's rows, and its draws are its own."""

    def seed() -> Any:
        drawn = keras_internals.draw_seed()
        return drawn if replica is None else tf.random.fold_in(drawn, replica)

    def draw(name: str, _: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= zip(_PARAMETERS[name].split(), args, strict=False)
        given = {key: value for key, value in kwargs.items() if value is not None}
        if name == "shuffle":
            return tf.random.experimental.stateless_shuffle(given["value"], seed())
        return getattr(tf.random, f"stateless_{name}")(**given | {"seed": seed()})

    def dropout(_: Any, x: Any, rate: Any, noise_shape: Any = None, *__: Any, **___: Any) -> Any:
        return tf.nn.experimental.stateless_dropout(x, rate, seed(), noise_shape=noise_shape)

    with contextlib.ExitStack() as stack:
        for api in (tf, tf.compat.v2):  # Keras 2 takes its functions from the second.
            for name in _PARAMETERS:
                stack.enter_context(wrapping(api.random, name, functools.partial(draw, name)))
            stack.enter_context(wrapping(api.nn, "dropout", dropout))
        yield
