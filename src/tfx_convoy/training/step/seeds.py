"""Random layers draw from (seed, step, replica), so they have no state to save."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.data.order import scramble


def key_for(seed: int, own_seed: int, replicas: int) -> Any:
    """Two words for each replica. Two layers that were given the same seed still draw alike."""
    words = scramble(seed, np.arange(replicas)[:, None], own_seed % 2**64, np.arange(2))
    return (words >> np.uint64(34)).astype(np.int64)


class Seeds:
    def __init__(self, generators: Sequence[tuple[Any, int]], seed: int, replicas: int) -> None:
        """Each generator is its state, and the seed that it was made with."""
        self.states = [state for state, _ in generators]
        self._keys = [key_for(seed, own_seed, replicas) for _, own_seed in generators]

    def set_for(self, step: Any, replica: Any) -> None:
        for state, keys in zip(self.states, self._keys, strict=True):
            key = tf.gather(keys, replica)
            # Keras counts a generator's draws in the second word, so the step goes in the first.
            state.assign(tf.cast(key + tf.cast(step, tf.int64) * [1, 0], state.dtype))
