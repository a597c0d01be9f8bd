"""TensorBoard summaries, in folders named as Keras's own callback names them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf


class Summaries:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}

    def write(self, group: str, step: int, values: Mapping[str, object]) -> None:
        # On a full disk the checkpoint's error is the one to show.
        with contextlib.suppress(tf.errors.OpError):
            if group not in self._writers:
                self._writers[group] = tf.summary.create_file_writer(f"{self._folder}/{group}")
            with self._writers[group].as_default(step):
                for name, value in values.items():
                    if isinstance(value, float):
                        tf.summary.scalar(name, value)
            self._writers[group].flush()
