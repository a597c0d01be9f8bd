"""Random layers draw from (seed, step, replica), so they have no state to save."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.data.order import scramble
from tfx_convoy.training import keras_internals


def key_for(seed: int, own_seed: int, replicas: int) -> Any:
    """Two words for each replica. Two layers that were given the same seed still draw alike."""
    words = scramble(seed, np.arange(replicas)[:, None], own_seed % 2**64, np.arange(2))
    return (words >> np.uint64(34)).astype(np.int64)


class Seeds:
    def __init__(self, model: keras.Model, seed: int, replicas: int) -> None:
        self.states = keras_internals.seed_states(model)
        self._keys = [key_for(seed, int(state.numpy()[0]), replicas) for state in self.states]

    def set_for(self, step: Any, replica: Any) -> None:
        for state, keys in zip(self.states, self._keys, strict=True):
            key = tf.gather(keys, replica)
            # Keras counts a generator's draws in the second word, so the step goes in the first.
            state.assign(tf.cast(key + tf.cast(step, tf.int64) * [1, 0], state.dtype))
