"""One replica's rows of a batch, inside a graph, and the sums that join them to the others'.

Gradients follow one rule. Each replica seeds its backward pass with its share of the rows, and the
gradient of a sum is a sum. So the replicas' gradients of any value add up to the true one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.step.devices import Devices


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor | tf.SparseTensor | tf.RaggedTensor)


def batches_in(arguments: Any, batch_size: int) -> int | None:
    """How many batches long the tensors are, such as 2 for real and fake rows; None if unalike."""
    tensors = [each for each in keras.tree.flatten(arguments) if is_tensor(each)]
    if any(each.shape.rank is None for each in tensors):
        return None
    # Parsing does not tell a sparse or a ragged tensor its number of rows.
    sizes = {
        each.shape[0] or (0 if isinstance(each, tf.Tensor) else batch_size)
        for each in tensors
        if each.shape.rank
    }
    size = sizes.pop() if len(sizes) == 1 else 0
    return int(size // batch_size) if size and size % batch_size == 0 else None


def cut(arguments: Any, start: Any, count: int) -> Any:
    """Those rows of each tensor, and of what is attached to it."""

    def rows_of(value: Any) -> Any:
        if not is_tensor(value) or not value.shape.rank:
            return value
        if isinstance(value, tf.RaggedTensor):
            return value[start : start + count]
        begin = tf.cast(tf.stack([start, *[0] * (value.shape.rank - 1)]), tf.int64)
        if isinstance(value, tf.SparseTensor):
            part = tf.sparse.slice(value, begin, tf.concat([[count], value.dense_shape[1:]], 0))
            part.set_shape([count, *value.shape[1:]])
            return part
        size = tf.constant([count, *(-1 if n is None else n for n in value.shape[1:])], tf.int64)
        return tf.ensure_shape(tf.slice(value, begin, size), [count, *value.shape[1:]])

    return keras.tree.map_structure(lambda each: with_attached(rows_of, each), arguments)


def with_attached(move: Callable[[Any], Any], tensor: Any) -> Any:
    """`move(tensor)`, with its mask and its logits moved alike."""
    attached = keras_internals.attached_to(tensor)
    return keras_internals.attach(move(tensor), {name: move(x) for name, x in attached.items()})


def _on_the_wire(dtype: Any) -> Any:
    return (tf.float64 if dtype == tf.float64 else tf.float32) if dtype.is_floating else tf.int64


class Rows:
    def __init__(self, devices: Devices, slots: list[range], count: int, replica: Any) -> None:
        """`count` is the length of this replica's slots, which a trace must know."""
        self.replica = replica
        self.count = count
        self.batch_size = slots[-1].stop
        self.share = count / self.batch_size
        self.start = tf.gather([each.start for each in slots], replica)
        self.seconds: list[Any] = []
        """Of each exchange."""
        self._devices = devices

    def sum(self, tensors: Sequence[Any], backward: Callable[..., Any] | None = None) -> list[Any]:
        """Differentiable. `backward` may stand in for the sum of the gradients."""
        is_real = [tensor.dtype.is_floating for tensor in tensors]
        real = [tensor for tensor, flag in zip(tensors, is_real, strict=True) if flag]

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def total(*parts: Any) -> Any:
            def gradient(*given: Any) -> Any:
                pairs = zip(given, parts, strict=True)
                dense = [
                    tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in pairs
                ]
                return (backward or self.sum)(dense)

            return self._exchange(parts), gradient

        reals = iter(tf.nest.flatten(total(*real)) if real else ())
        others = iter(self._exchange([t for t in tensors if not t.dtype.is_floating]))
        return [next(reals if flag else others) for flag in is_real]

    def _exchange(self, tensors: Sequence[Any]) -> list[Any]:
        """In one buffer for each type."""
        totals = list(tensors)
        for dtype in dict.fromkeys(_on_the_wire(tensor.dtype) for tensor in tensors):
            group = {n: t for n, t in enumerate(tensors) if _on_the_wire(t.dtype) == dtype}
            parts = [tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in group.values()]
            flat, before = graphs.clocked(tf.concat(parts, 0))
            total, after = graphs.clocked(tf.ensure_shape(self._devices.sum(flat), flat.shape))
            self.seconds.append(after - before)
            sizes = [tf.size(part) if part.shape[0] is None else part.shape[0] for part in parts]
            for (place, like), part in zip(group.items(), tf.split(total, sizes), strict=True):
                part = tf.cast(tf.reshape(part, tf.shape(like)), like.dtype)
                totals[place] = tf.ensure_shape(part, like.shape)
        return totals

    def among_zeros(self, tensor: Any, batches: int) -> Any:
        """These rows in their place in the global batch, so that a sum gathers them."""
        if not tensor.shape[1:].is_fully_defined():
            tensor = self._checked_alike(tensor)
        dtype = tensor.dtype
        values = tensor if dtype.is_floating else tf.cast(tensor, tf.int64)
        places = batches * self.start + tf.range(batches * self.count)
        whole = tf.math.unsorted_segment_sum(values, places, batches * self.batch_size)
        return tf.ensure_shape(
            tf.cast(whole, dtype), [batches * self.batch_size, *tensor.shape[1:]]
        )

    def _checked_alike(self, tensor: Any) -> Any:
        """Buffers of different sizes would make the exchange hang, or mix up their contents."""
        shape = tf.shape(tensor, tf.int64)[1:]
        (total,) = self._exchange([tf.stack([shape, shape**2])])
        is_alike = tf.reduce_all(total[0] ** 2 == total[1] * self._devices.replicas)
        message = "the shape of a layer's output depends on its rows; pad it to a fixed length"
        with tf.control_dependencies([tf.debugging.Assert(is_alike, [message])]):
            return tf.identity(tensor)

    def gather_slices(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """A table's gradient, of which only the used rows travel."""
        numbers, count = tf.cast(gradient.indices, tf.int64), tf.size(gradient.indices, tf.int64)
        (counts,) = self.sum([tf.scatter_nd([[self.replica]], [count], [self._devices.replicas])])
        places = tf.reduce_sum(counts[: self.replica]) + tf.range(count)
        padded = [
            tf.math.unsorted_segment_sum(each, places, tf.reduce_sum(counts))
            for each in (gradient.values, numbers)
        ]
        values, numbers = self.sum(padded)
        numbers = tf.cast(numbers, gradient.indices.dtype)
        return tf.IndexedSlices(values, numbers, gradient.dense_shape)
