"""A PyDataset, a Sequence or arrays as a source. Its skeleton is the order of its batches."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfx_convoy.training import dataset_internals
from tfx_convoy.training.fit_internals import Indexed
from tfx_convoy.training.inputs.source import Element, Place, Source, flat_batch, without_absent


class IndexedSource(Source):
    def __init__(self, data: Indexed, element_spec: Any) -> None:
        self.spec = without_absent(element_spec)
        self.is_lazy = self.can_seek = self.runs_python = True
        self.python = [] if data.dataset is None else [data.dataset]
        self.threads, self.unshared = max(1, data.workers), []
        self._data, self.reorders = data, False
        self._order: Sequence[Any] | None = None
        self._index = 0

    def begin_pass(self) -> None:
        self._order, self._index = None, 0

    def mark(self) -> int:
        """Keras draws the order only once a pass is read."""
        self._order = self._data.order() if self._order is None else self._order
        return 0

    def read(self) -> Element | None:
        assert self._order is not None
        if self._index >= len(self._order):
            return None
        key, self._index = self._order[self._index], self._index + 1
        if np.ndim(key):
            return Element(zlib.crc32(key.tobytes()), functools.partial(self._make, key))
        return Element(int(key) % 2**32, functools.partial(self._make, int(key)))

    def _make(self, key: Any) -> list[Any]:
        tensors = dataset_internals.converted(self._data.fetch(key), self._data.signature)
        return flat_batch(self._data.weighted(tensors))

    def place(self, *, after_hooks: bool) -> Place:
        order = self._order
        if isinstance(order, list):
            self._order = order = np.array(order)  # type: ignore[assignment]
        return {"order": len(order) if isinstance(order, range) else order}

    def seek(self, place: Place, index: int) -> None:
        order = place["order"]
        self._order, self._index = range(order) if isinstance(order, int) else order, index

    def keep_order(self, index: int | None) -> None:
        self._index = index or 0
