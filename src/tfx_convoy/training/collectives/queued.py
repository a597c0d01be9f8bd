"""Runs all-reduces that a graph starts early and collects later, in the order of their starts."""

import collections
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training.collectives.reducer import Reducer


class QueuedReductions:
    """Over a network, a thread does them meanwhile. Nothing else may use the reducer until then."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer
        self._thread = ThreadPoolExecutor(1, "convoy_sums")
        self._results: collections.deque[Callable[[], NDArray[Any]]] = collections.deque()
        self.python_functions: list[Callable[..., Any]] = [self._start, self._finish]

    def start(self, vector: Any, after: Any, *, scatters: bool) -> Any:
        """Return a token. Only such tokens order the starts, which the backward pass can await."""
        given = [vector, scatters, after]
        return tf.ensure_shape(tf.numpy_function(self._start, given, tf.bool, stateful=False), [])

    def finish(self, token: Any, like: tf.TensorSpec) -> Any:
        return tf.ensure_shape(tf.numpy_function(self._finish, [token], like.dtype), like.shape)

    def _start(self, vector: NDArray[Any], scatters: bool, _: bool) -> np.bool_:
        reducer = self._reducer
        work = functools.partial(reducer.reduce_scatter if scatters else reducer.all_reduce, vector)
        self._results.append(self._thread.submit(work).result if reducer.is_remote else work)
        return np.True_

    def _finish(self, _: bool) -> NDArray[Any]:
        return self._results.popleft()()
