"""All that a run must remember besides its step, and how every replica comes to hold it."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import Recipe
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training import function_internals, graphs, keras_internals
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.keras_internals import key_of
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.step.devices import Devices


class VariableBlock(NamedTuple):
    """Values of one variable that a worker holds."""

    variable: int
    start: tuple[int, ...]
    values: NDArray[Any]


def as_logs(values: dict[str, Any]) -> dict[str, Any]:
    arrays = {name: np.asarray(value, np.float64) for name, value in values.items()}
    return {name: array if array.ndim else float(array) for name, array in arrays.items()}


def as_metrics(values: dict[str, Any]) -> Metrics:
    """JSON has no NaN, so that becomes None."""

    def plain(array: NDArray[Any]) -> float | list[float | None] | None:
        numbers = [each if math.isfinite(each) else None for each in array.ravel().tolist()]
        return numbers if array.ndim else numbers[0]

    return {name: plain(np.asarray(value, np.float64)) for name, value in values.items()}


class _TfVariable:
    """A tf.Variable with as much of a Keras variable's interface as the state needs."""

    def __init__(self, variable: tf.Variable) -> None:
        self.value, self.numpy, self.assign = variable, variable.numpy, variable.assign
        self.path = variable.name.removesuffix(":0")
        self.shape, self.dtype = tuple(variable.shape), variable.dtype.name


class _JaxVariable:
    """Its `value` is the Keras variable, which on JAX is all that lasts through an assignment."""

    def __init__(self, variable: keras.Variable) -> None:
        self.value, self.numpy, self.assign = variable, variable.numpy, variable.assign
        self.path, self.shape, self.dtype = variable.path, variable.shape, variable.value.dtype.name


class State:
    """Variables that are saved, restored, and kept alike on all workers."""

    def __init__(self, model: keras.Model, devices: Devices) -> None:
        self.model, self.devices = model, devices
        self.hold([], [])

    def hold(self, listed: list[keras.Variable], others: list[tf.Variable]) -> None:
        """Each of the `others` only if it is not there yet."""
        known = {id(variable.value.handle) for variable in listed if others}
        rest = {id(v.handle): v for v in others if id(v.handle) not in known}
        self.variables: list[Any] = [*listed, *map(_TfVariable, rest.values())]
        self._comparison: Any = None

    @property
    def is_sharded(self) -> bool:
        return bool(self.devices.mesh and self.devices.mesh.state.shardings)

    def refresh_copies(self, changed: Sequence[bool] | None = None) -> None:
        """Call it after a change that no step has made, to the variables that `changed` marks."""
        pairs = zip(self.variables, changed or (), strict=False)
        self.devices.refresh({key_of(each.value) for each, is_changed in pairs if not is_changed})

    def take_from_chief(self, workers: Reducer, which: Sequence[bool] | None = None) -> None:
        for index, variable in enumerate(self.variables if workers.size > 1 else ()):
            if which is None or which[index]:
                variable.assign(workers.broadcast(np.asarray(variable.numpy())))

    def snapshot(self) -> list[Any]:
        """Return the values, which share the variables' memory until those are assigned."""
        return [variable.value.read_value() for variable in self.variables]

    def watch(self) -> Callable[[], NDArray[np.bool_]]:
        """Return a function that tells, for each variable, whether it has changed since now.

        A read shares the variable's memory, so only one that is then assigned gets copied.
        """
        if not self.variables:
            return lambda: np.zeros(0, bool)
        if self._comparison is None:

            def compare(*before: Any) -> Any:
                pairs = zip(before, self.snapshot(), strict=True)
                return tf.stack([tf.reduce_any(tf.not_equal(*pair)) for pair in pairs])

            specs = [tf.TensorSpec(v.shape, v.dtype) for v in self.variables]
            self._comparison = graphs.trace(self.snapshot), graphs.trace(compare, *specs)
        (reader, changed), call = self._comparison, function_internals.call_with_captures
        before = call(reader, [], reader.captured_inputs)
        return lambda: np.asarray(call(changed, before, changed.captured_inputs))

    def blocks(self) -> Iterator[VariableBlock]:
        """Yield each variable whole. The values may be the variables' own memory."""
        for index, variable in enumerate(self.variables):
            own = variable.value  # Its read_value would take ten times as long.
            tensor = tf.raw_ops.ReadVariableOp(resource=own.handle, dtype=own.dtype)
            is_plain = (
                "CPU" in tensor.device and np.dtype(tensor.dtype.as_numpy_dtype).kind in "fiu"
            )
            values = np.asarray(memoryview(tensor) if is_plain else tensor.numpy())
            yield VariableBlock(index, (0,) * values.ndim, values)

    def own_blocks(self) -> Iterator[VariableBlock]:
        """Yield what this worker saves. The slices of a sharded variable are shared out."""
        mesh = self.devices.mesh if self.is_sharded else None
        for index, _, values in self.blocks():
            variable = self.variables[index].value
            for region in (
                mesh.state.own_regions(variable) if mesh else [(*map(range, values.shape),)]
            ):
                box: Any = (*(slice(side.start, side.stop) for side in region), ...)
                yield VariableBlock(index, tuple(side.start for side in region), values[box])


class JaxState(State):
    """That of a program on Keras's JAX back end, whose arrays never change in place."""

    def hold(self, listed: list[keras.Variable], others: list[keras.Variable]) -> None:
        self.variables = [*map(_JaxVariable, [*listed, *others])]

    def snapshot(self) -> list[Any]:
        return [variable.value.value for variable in self.variables]

    def watch(self) -> Callable[[], NDArray[np.bool_]]:
        before = self.snapshot()
        return lambda: np.array([*map(operator.is_not, before, self.snapshot())], bool)

    def blocks(self) -> Iterator[VariableBlock]:
        for index, values in enumerate(map(np.asarray, self.snapshot())):
            yield VariableBlock(index, (0,) * values.ndim, values)


class RunState(State):
    """A model module's. The data position and the seeds follow from the step, and are not in it."""

    def __init__(
        self, model: keras.Model, recipe: Recipe, devices: Devices, survey: Survey
    ) -> None:
        super().__init__(model, devices)
        replicas = devices.replicas
        self._warmup_steps = recipe.warmup_steps
        factor = {"none": 1.0, "linear": float(replicas), "sqrt": math.sqrt(replicas)}
        # Saved, so that a resume on another worker count keeps the run's rate.
        self._rate_scale = self._own_variable(
            "rate_scale", np.array(factor[recipe.rate_scaling], np.float32)
        )
        self._epoch_loss = self._own_variable("epoch_loss_sum_and_steps", np.zeros(2))
        self.list_variables(survey)

    def list_variables(self, survey: Survey) -> None:
        """Again after a callback has changed what the step is."""
        model, self._optimizers = self.model, survey.optimizers
        self._last_logs = {
            name: self._own_variable(f"log_{number}", np.zeros(shape, np.float32))
            for number, (name, shape) in enumerate(survey.log_shapes.items())
        }
        listed = [*model.weights, *(model.optimizer.variables if model.optimizer else ())]
        listed += [self._rate_scale, self._epoch_loss]
        listed += {id(v): v for v in model.metrics_variables}.values()
        listed += self._last_logs.values()
        self.hold(listed, survey.captured)

    def _own_variable(self, name: str, value: NDArray[Any]) -> Any:
        return keras.Variable(value, dtype=value.dtype.name, trainable=False, name=name)

    @property
    def rate_scale(self) -> Any:
        return self._rate_scale.value

    def rate_factor(self, step: Any) -> Any:
        """What multiplies the optimizer's learning rate in the step that starts at `step`."""
        warmed = tf.cast(step + 1, tf.float32) / max(1, self._warmup_steps)
        return self.rate_scale * tf.minimum(warmed, 1)

    def learning_rate(self, step: int) -> float | None:
        """The first optimizer's."""
        if not self._optimizers:
            return None
        return float(
            tf.cast(self._optimizers[0].learning_rate, tf.float32) * self.rate_factor(step)
        )

    def count_loss(self, loss: Any) -> None:
        self._epoch_loss.value.assign_add([loss, 1])

    def count_losses(self, losses: Sequence[float]) -> None:
        """Do the same on the host. They are added in turn, so their grouping changes no bit."""
        total, steps = self._epoch_loss.numpy()
        self._epoch_loss.assign(np.array([np.cumsum([total, *losses])[-1], steps + len(losses)]))

    def note_logs(self, logs: Any) -> None:
        """In a step that makes logs of its own."""
        for name, variable in self._last_logs.items():
            variable.assign(tf.cast(logs[name], tf.float32))

    def logs(self) -> dict[str, Any]:
        """The training metrics of this epoch so far, as `fit` would give them to a callback."""
        if self._last_logs:
            last = {name: variable.numpy() for name, variable in self._last_logs.items()}
            logs = keras_internals.epoch_logs(self.model, last)
        else:
            total, steps = self._epoch_loss.numpy()
            logs = self.model.get_metrics_result() | {"loss": total / max(1, steps)}
        return as_logs(logs)

    def begin_epoch(self) -> None:
        self._epoch_loss.assign(np.zeros(2))
        self.model.reset_metrics()
