"""Iterators over a dataset's flat tensors, and the counters by which datasets reshuffle."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.training import dataset_internals

State = NDArray[np.uint8]
_NUMBER = [tf.TensorSpec([], tf.int64)]
_LONG_WAY = 2000
_FAIL_ON_OUTSIDE_STATE = 2


def layout(specs: Sequence[tf.TensorSpec]) -> dict[str, Any]:
    """Return the two attributes that every op of tf.data has."""
    return {"output_types": [x.dtype for x in specs], "output_shapes": [x.shape for x in specs]}


class FlatIterator:
    def __init__(self, variant: Any, specs: Sequence[tf.TensorSpec]) -> None:
        self._layout = {
            "output_types": [each.dtype.as_datatype_enum for each in specs],
            "output_shapes": [None if x.shape.rank is None else x.shape.as_list() for x in specs],
        }
        with tf.device("CPU:0"):
            self._handle = tf.raw_ops.AnonymousIteratorV3(**self._layout)
            tf.raw_ops.MakeIterator(dataset=variant, iterator=self._handle)

    def next(self) -> list[Any] | None:
        try:
            return list(tf.raw_ops.IteratorGetNext(iterator=self._handle, **self._layout))
        except tf.errors.OutOfRangeError:
            return None

    def skip(self, count: int) -> None:
        """It stops at the end. Only a long way makes up for the tracing of a loop."""

        def pass_over(left: Any) -> Any:
            found = tf.raw_ops.IteratorGetNextAsOptional(iterator=self._handle, **self._layout)
            return [tf.where(tf.raw_ops.OptionalHasValue(optional=found), left - 1, 0)]

        def loop() -> Any:
            return tf.while_loop(lambda left: left > 0, pass_over, [tf.constant(count, tf.int64)])

        if count > _LONG_WAY:
            with tf.device("CPU:0"):
                tf.function(loop, autograph=False)()
            return
        while count and self.next() is not None:
            count -= 1

    def state(self) -> State:
        """It raises if a part of the state is outside the iterator, as a generator's is."""
        variants = tf.raw_ops.SerializeIterator(
            resource_handle=self._handle, external_state_policy=_FAIL_ON_OUTSIDE_STATE
        )
        return np.frombuffer(tf.io.serialize_tensor(variants).numpy(), np.uint8)

    def restore(self, state: State) -> None:
        variants = tf.io.parse_tensor(state.tobytes(), tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=self._handle, serialized=variants)


class SeedCounter:
    """Gives a dataset new seeds for each pass, just as the one that it would make for itself.

    No op reads or sets the count. But a shuffle's iterator saves and restores it, so a shuffle of
    one number owns the counter, and lends it out.
    """

    def __init__(self, seed: Any, seed2: Any) -> None:
        with tf.device("CPU:0"):
            self._owner = tf.raw_ops.ShuffleDatasetV3(
                input_dataset=tf.raw_ops.RangeDataset(start=0, stop=1, step=1, **layout(_NUMBER)),
                buffer_size=1,
                seed=seed,
                seed2=seed2,
                seed_generator=tf.raw_ops.DummySeedGenerator(),
                **layout(_NUMBER),
            )
            self._probe = FlatIterator(self._owner, _NUMBER)  # This draws the first seeds.
            self.set(
                np.frombuffer(dataset_internals.before_any_shuffle(bytes(self.get())), np.uint8)
            )
            text = tf.raw_ops.DatasetToGraphV2(input_dataset=self._owner).numpy()
            values = (x.attr["value"].tensor for x in tf.compat.v1.GraphDef.FromString(text).node)
            handle = next(each for each in values if each.dtype == tf.resource.as_datatype_enum)
            self.handle = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)

    def get(self) -> State:
        return self._probe.state()

    def set(self, state: State) -> None:
        self._probe.restore(state)
