"""Makes of packed columns the tensors that `tf.io.parse_example` would make of their rows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.data.parquet.columns import Leaf
from tfx_convoy.data.parquet.pages import Layout, PackedRows
from tfx_convoy.data.sources import feature_lists
from tfx_convoy.data.sources.base import FeatureConfig, FeatureSpec
from tfx_convoy.data.sources.feature_lists import AnyTensor, Parsed


class ColumnBatcher:
    """Python cuts many steps' arrays at once. The graph then has little to do for each step."""

    def __init__(self, spec: FeatureSpec, layout: Layout, rows: int) -> None:
        self._spec, self._layout, self._rows = spec, layout, rows
        self.kinds = [kind for item in spec.values() for kind in _kinds(item, rows)]
        """Each array of one step has this type and this shape."""
        self._defaults = {
            name: tf.convert_to_tensor(item.default_value, item.dtype)
            for name, item in spec.items()
            if isinstance(item, tf.io.FixedLenFeature) and item.default_value is not None
        }

    def arrays(self, rows: PackedRows) -> Iterator[NDArray[Any]]:
        """Yield them in the order of `kinds`, each with an axis for the steps in front."""
        leaves = self._layout.leaves(rows)
        for name, item in self._spec.items():
            leaf = leaves[feature_lists.key_of(name, item)]
            if isinstance(item, tf.io.FixedLenFeature):
                yield self._dense(name, leaf).reshape(-1, self._rows, *item.shape)
            else:
                yield from self._lists(leaf)

    def _dense(self, name: str, leaf: Leaf) -> NDArray[Any]:
        values: NDArray[Any] = leaf.values.to_numpy(zero_copy_only=False)
        if name not in self._defaults:
            return values
        default = np.array(self._defaults[name].numpy(), values.dtype).ravel()
        dense = np.tile(default, (len(leaf.offsets) - 1, 1))
        dense[np.diff(leaf.offsets) > 0] = values.reshape(-1, len(default))
        return dense

    def _lists(self, leaf: Leaf) -> Iterator[NDArray[Any]]:
        """A step's values travel as one string, since their number differs from step to step."""
        edges = leaf.offsets[:: self._rows]
        yield (
            np.column_stack([leaf.offsets[:-1].reshape(-1, self._rows), edges[1:]])
            - edges[:-1, None]
        )
        if leaf.values.type != pa.large_binary():
            yield _strings(leaf.values.to_numpy(), edges)
            return
        yield _strings(pc.binary_length(leaf.values).to_numpy(), edges)
        by_step = pa.LargeListArray.from_arrays(np.ascontiguousarray(edges), leaf.values)
        yield pc.binary_join(by_step, pa.scalar(b"", leaf.values.type)).to_numpy(False)

    def features(self, arrays: Sequence[tf.Tensor]) -> Parsed:
        """Build those of one step, in the graph."""
        rest = iter(arrays)
        return {name: _feature(item, rest) for name, item in self._spec.items()}


def _kinds(item: FeatureConfig, rows: int) -> list[tuple[tf.DType, list[int]]]:
    if isinstance(item, tf.io.FixedLenFeature):
        return [(item.dtype, [rows, *item.shape])]
    strings = 2 if item.dtype == tf.string else 1
    return [(tf.int64, [rows + 1]), *((tf.string, []) for _ in range(strings))]


def _strings(numbers: NDArray[Any], edges: NDArray[np.int64]) -> NDArray[np.object_]:
    return np.array([numbers[a:b].tobytes() for a, b in itertools.pairwise(edges)], object)


def _feature(item: FeatureConfig, arrays: Iterator[tf.Tensor]) -> AnyTensor:
    if isinstance(item, tf.io.FixedLenFeature):
        return next(arrays)
    splits = next(arrays)
    if item.dtype == tf.string:
        lengths = tf.io.decode_raw(next(arrays), tf.int64)
        values = tf.strings.substr(next(arrays), tf.cumsum(lengths, exclusive=True), lengths)
    else:
        values = tf.io.decode_raw(next(arrays), item.dtype)
    values.set_shape([None])
    if isinstance(item, tf.io.VarLenFeature):
        return tf.RaggedTensor.from_row_splits(values, splits, validate=False).to_sparse()
    splits = tf.cast(splits, item.row_splits_dtype)
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
