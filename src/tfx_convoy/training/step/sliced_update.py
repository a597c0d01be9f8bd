"""Each worker updates only its slice of a large weight, and then all gather the whole.

During a call, a worker holds only that slice of the optimizer's slots. They are whole between
calls, so checkpoints, callbacks and the state in memory know nothing of it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.training import keras_internals
from tfx_convoy.training.model.survey import overrides
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step.devices import Devices
from tfx_convoy.training.step.emitter import BUCKET_NUMBERS
from tfx_convoy.training.step.partition import markers
from tfx_convoy.training.step.tables import LazyAdam

NOT_SLICED = "Every worker does the whole update, despite --update sliced, since {}."
_NAMES = "Adadelta Adagrad Adam AdamW Adamax Ftrl Lion Nadam RMSprop SGD"
_BY_ELEMENT = (*(getattr(keras.optimizers, name) for name in _NAMES.split()), LazyAdam)


def obstacle(model: keras.Model, devices: Devices, *, has_batch_hooks: bool) -> str | None:
    """Say why no update can be sliced, if that is so."""
    optimizer = model.optimizer
    if not devices.is_plain_host:
        return "that takes several workers, each with one CPU device"
    if overrides(model, "train_step"):
        return "the model has its own train_step"
    if type(optimizer) not in _BY_ELEMENT:
        return f"{type(optimizer).__name__} is not known to work element by element"
    if optimizer.clipnorm or optimizer.global_clipnorm:
        return "clipping by a norm needs the whole gradient"
    if has_batch_hooks or model.steps_per_execution > 1:
        return "the calls are too short, for a batch hook or steps_per_execution"
    return None


class SlicedUpdate:
    def __init__(self, model: keras.Model, devices: Devices, *, is_wanted: bool) -> None:
        self.weights: list[Any] = []
        """Those that are sliced, as the trace of the step has found."""
        self._optimizer, self._reducer = model.optimizer, devices.reducer
        self._slots: list[Any] = []
        known = keras_internals.variables_known_to(self._optimizer) if is_wanted else []
        self._known = [weight for weight in known if math.prod(weight.shape) >= BUCKET_NUMBERS]
        self._stand_ins = {
            id(variable): self._stand_in(variable)
            for variable in (*self._known, *self._slots_of(self._known))
        }
        self.handles = [stand_in.handle for stand_in in self._stand_ins.values()]

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Have the optimizer of the step that is traced in the block see only slices."""

        def apply(own: Callable[..., Any], optimizer: Any, grads: Any, weights: Any) -> None:
            given = dict(zip(map(id, weights), grads, strict=True))
            self._choose(given)
            for weight in self.weights:
                given[id(weight)] = markers.own_slice(given[id(weight)], self._own(weight))
                self._cut(weight)
            pairs = [(each, self._stand_ins[id(each)]) for each in (*self.weights, *self._slots)]
            with keras_internals.standing_in(pairs):
                own(optimizer, list(given.values()), weights)
            for weight in self.weights:
                self._join(weight)

        return wrapping(keras.Optimizer, "apply", apply)

    def _choose(self, gradients: dict[int, Any]) -> None:
        """A table stays whole, since gathering it would cost what its used rows save."""
        read = {id(outer) for outer, _ in tf.compat.v1.get_default_graph().captures}
        # A slot is known as a weight's only by its shape.
        unfit = [each for each in self._slots_of(self._known) if id(each.value.handle) in read]
        unfit += [
            weight
            for weight in self._known
            if not isinstance(gradient := gradients.get(id(weight)), tf.Tensor)
            or "UnsortedSegmentSum" in (gradient.op.type, gradient.op.inputs[0].op.type)
            or weight.constraint
            or weight.overwrite_with_gradient
            or weight.dtype not in ("float32", "float64")
        ]
        shapes = {tuple(variable.shape) for variable in unfit}
        self.weights[:] = [weight for weight in self._known if tuple(weight.shape) not in shapes]
        self._slots = self._slots_of(self.weights)

    @contextlib.contextmanager
    def calling(self, steps: Any) -> Iterator[None]:
        """Wrap a call's loop in this. A call of no steps exchanges nothing."""

        def cut() -> None:
            for weight in self.weights:  # XLA cannot give a variable another shape
                self._cut(weight)
            for slot in self._slots:
                self._cut(slot)
                _release(slot.value, steps)

        def join() -> None:
            for slot in self._slots:
                self._join(slot)
            for variable in (*self._slots, *self.weights):
                _release(self._stand_ins[id(variable)], steps)

        if self.weights:
            tf.cond(steps > 0, cut, lambda: None)
        yield
        if self.weights:
            tf.cond(steps > 0, join, lambda: None)

    def _own(self, variable: Any) -> slice:
        return self._reducer.own_rows(math.prod(variable.shape))

    def _slots_of(self, weights: list[Any]) -> list[Any]:
        shapes = {tuple(weight.shape) for weight in weights}
        return [each for each in self._optimizer.variables if tuple(each.shape) in shapes]

    def _stand_in(self, variable: Any) -> tf.Variable:
        own = self._own(variable)
        # Its pages are not touched, and so take no memory.
        return tf.Variable(tf.raw_ops.Empty(shape=[own.stop - own.start], dtype=variable.dtype))

    def _cut(self, variable: Any) -> None:
        own = self._own(variable)
        _assign(self._stand_ins[id(variable)], tf.reshape(variable.value, [-1])[own])

    def _join(self, variable: Any) -> None:
        given = [self._stand_ins[id(variable)].read_value(), math.prod(variable.shape)]
        whole = tf.numpy_function(
            self._reducer.all_gather_rows, given, variable.value.dtype, name=markers.ALL_GATHER
        )
        _assign(variable.value, tf.reshape(whole, variable.shape))


def _assign(variable: tf.Variable, value: Any) -> None:
    """Assign it, whatever shape its last value had."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def _release(variable: tf.Variable, positive: Any) -> None:
    """Free its memory. The empty value's shape must not be known beforehand."""
    shape = tf.fill([variable.shape.rank], tf.cast(positive <= 0, tf.int32))
    _assign(variable, tf.zeros(shape, variable.dtype))
