"""A module's random layers draw from the seed and the step, so they have no state to save."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.data.order import scramble


def key_for(seed: int, own_seed: int) -> Any:
    """Return two words. Two layers that were given the same seed still draw alike."""
    words = scramble(seed, 0, own_seed % 2**64, np.arange(2))
    return (words >> np.uint64(34)).astype(np.int64)


class Seeds:
    def __init__(self, generators: Sequence[tuple[Any, int]], seed: int) -> None:
        """Each generator is its state, and the seed that it was made with."""
        self.states = [state for state, _ in generators]
        self._keys = [key_for(seed, own_seed) for _, own_seed in generators]

    def set_for(self, step: Any) -> None:
        for state, key in zip(self.states, self._keys, strict=True):
            # Keras counts a generator's draws in the second word, so the step goes in the first.
            state.assign(tf.cast(tf.cast(step, tf.int64) * [1, 0] + key, state.dtype))
