"""Updates only those rows of an embedding table that a batch has used."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import keras
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs, keras_internals
from tfx_convoy.training.model.survey import inner_optimizers
from tfx_convoy.training.patching import wrapping

LARGE_TABLE = 1 << 18
"""Numbers. A smaller one travels and is updated whole in less than two more exchanges take."""

RowUpdate = Literal["equal", "lazy"]
"""Whether it only saves time, or is what the optimizer means."""


def unique_rows(numbers: Any) -> tuple[Any, Any]:
    """For XLA the result keeps its length. It ends in rows past the table, which XLA skips."""
    if not graphs.is_for_xla():
        return tuple(tf.unique(numbers))
    order = tf.argsort(numbers, stable=True)
    ordered = tf.sort(numbers)
    places = tf.cumsum(tf.pad(tf.cast(ordered[1:] != ordered[:-1], tf.int32), [[1, 0]]))
    count = tf.size(numbers)
    unique = tf.math.unsorted_segment_min(ordered, places, count)
    return unique, tf.math.unsorted_segment_sum(places, order, count)


def summed_rows(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    """Return the same gradient with each row once."""
    numbers, places = unique_rows(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(numbers))
    return tf.IndexedSlices(values, numbers, gradient.dense_shape)


def _add_to_rows(variable: Any, numbers: Any, change: Any) -> Any:
    """Return their new values. A row may come several times."""
    variable = keras_internals.tf_variable(variable)
    variable.scatter_add(tf.IndexedSlices(change, numbers))
    _keep_reads_cheap(variable)
    return _rows_of(variable, numbers)


def _add_to_unique_rows(variable: Any, numbers: Any, change: Any) -> Any:
    """Return their new values.

    On a large table this takes half the time of `scatter_add`, since a gather prefetches its rows.
    """
    # This zero holds the gather back. While a lookup still has the table, it would copy it all.
    zero = tf.cast(tf.reduce_any(change[:1] > float("inf")), numbers.dtype)
    return _set_rows(variable, numbers, _rows_of(variable, numbers + zero) + change)


def _set_rows(variable: Any, numbers: Any, rows: Any) -> Any:
    keras_internals.tf_variable(variable).scatter_update(tf.IndexedSlices(rows, numbers))
    _keep_reads_cheap(variable)
    return rows


def _rows_of(variable: Any, numbers: Any) -> Any:
    return keras_internals.tf_variable(variable).sparse_read(numbers)


def _keep_reads_cheap(variable: Any) -> None:
    """After a scatter, TensorFlow would copy the whole table for each of Keras's lookups."""
    tf.raw_ops.DisableCopyOnRead(resource=keras_internals.tf_variable(variable).handle)


@keras.saving.register_keras_serializable("tfx_convoy")
class LazyAdam(keras.optimizers.Adam):  # type: ignore[misc]
    """Adam, except that a table's rows and their moments rest while no batch uses them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if keras.backend.backend() != "tensorflow" or self.gradient_accumulation_steps:
            raise InputError(
                "LazyAdam cannot tell the used rows on Keras's JAX back end, or with "
                "gradient_accumulation_steps; use Adam there"
            )

    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        summed = [summed_rows(g) if isinstance(g, tf.IndexedSlices) else g for g in grads]
        with keras_internals.clipping_slices_by_their_values():
            return super().apply(summed, trainable_variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        dtype, numbers = variable.dtype, gradient.indices
        values, step = tf.cast(gradient.values, dtype), tf.cast(self.iterations + 1, dtype)
        mean, square, *largest = keras_internals.slots_of(self, variable)

        def move(slot: Any, towards: Any, share: float) -> Any:
            before = _rows_of(slot, numbers)
            return _set_rows(slot, numbers, before + (towards(before) - before) * share)

        first = move(mean, lambda _: values, 1 - self.beta_1)
        second = move(square, lambda _: tf.square(values), 1 - self.beta_2)
        if self.amsgrad:
            second = move(largest[0], lambda before: tf.maximum(before, second), 1)
        unbiased = [1 - tf.cast(beta, dtype) ** step for beta in (self.beta_1, self.beta_2)]
        rate = tf.cast(learning_rate, dtype) * tf.sqrt(unbiased[1]) / unbiased[0]
        _add_to_unique_rows(variable, numbers, -first * rate / (tf.sqrt(second) + self.epsilon))


def row_updates(optimizers: Iterable[keras.Optimizer]) -> dict[int, RowUpdate]:
    """By the id of its tf.Variable, each variable that is to get its gradient as slices."""
    found: dict[int, set[RowUpdate | None]] = {}
    for optimizer in (inner for outer in optimizers for inner in inner_optimizers(outer)):
        for variable in keras_internals.variables_known_to(optimizer):
            kinds = found.setdefault(id(keras_internals.tf_variable(variable)), set())
            kinds.add(_row_update(optimizer, variable))
    return {
        key: "lazy" if "lazy" in kinds else "equal"
        for key, kinds in found.items()
        if "lazy" in kinds or None not in kinds
    }


def _row_update(optimizer: Any, variable: Any) -> RowUpdate | None:
    if isinstance(optimizer, LazyAdam):
        return "lazy"
    kind = type(optimizer)
    if kind not in (keras.optimizers.Adagrad, keras.optimizers.SGD):
        return None
    moves_all = (
        getattr(optimizer, "momentum", 0)
        or optimizer.weight_decay
        or optimizer.use_ema
        or optimizer.gradient_accumulation_steps
        or getattr(variable, "constraint", None)
    )
    is_large = tf.TensorShape(variable.shape).num_elements() >= LARGE_TABLE
    return "equal" if is_large and not moves_all else None


def _adagrad(
    add: Callable[[Any, Any, Any], Any],
    own: Callable[..., None],
    optimizer: Any,
    gradient: Any,
    variable: Any,
    rate: Any,
) -> None:
    """Keras's own takes the root of the whole accumulator."""
    if not isinstance(gradient, tf.IndexedSlices):
        own(optimizer, gradient, variable, rate)
        return
    numbers, values = gradient.indices, tf.cast(gradient.values, variable.dtype)
    (accumulator,) = keras_internals.slots_of(optimizer, variable)
    root = tf.sqrt(add(accumulator, numbers, tf.square(values)) + optimizer.epsilon)
    add(variable, numbers, -tf.cast(rate, variable.dtype) * values / root)


def _sgd(own: Callable[..., None], optimizer: Any, gradient: Any, variable: Any, rate: Any) -> None:
    own(optimizer, gradient, variable, rate)
    if isinstance(gradient, tf.IndexedSlices):
        _keep_reads_cheap(variable)


@contextlib.contextmanager
def updating_rows(*, are_summed: bool) -> Iterator[None]:
    """Where rows may repeat, as in a program's `fit`, Keras's own way to clip them stays."""
    adagrad = functools.partial(_adagrad, _add_to_unique_rows if are_summed else _add_to_rows)
    with contextlib.ExitStack() as patches:
        patches.enter_context(wrapping(keras.optimizers.Adagrad, "update_step", adagrad))
        patches.enter_context(wrapping(keras.optimizers.SGD, "update_step", _sgd))
        if are_summed:
            patches.enter_context(keras_internals.clipping_slices_by_their_values())
        yield
