"""The training step and evaluation as XLA programs over the global batch."""

import time
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.data.feed import Feed
from tfx_convoy.data.packed import PackedSplit
from tfx_convoy.errors import InputError
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.training import keras_internals
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.model.survey import inner_optimizers
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.step.runner import Reporter, StepsResult
from tfx_convoy.training.step.seeds import key_for
from tfx_convoy.training.step.state import as_metrics
from tfx_convoy.training.step.xla.mesh import Mesh
from tfx_convoy.training.step.xla.state import MeshState

ONLY_TENSORFLOW = "which strategy keras-distribution cannot run, nor tpu; choose another strategy"


class _Scope(keras.StatelessScope):  # type: ignore[misc]
    """JAX would take any other variable for a constant, and drop what is assigned to it."""

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) not in self.state_mapping:
            self._refuse(variable)
        return super().get_current_value(variable)

    def add_update(self, update: Any) -> None:
        if id(update[0]) not in self.state_mapping:
            self._refuse(update[0])
        super().add_update(update)

    def _refuse(self, variable: Any) -> None:
        raise InputError(
            f"the step uses {variable.path}, a variable outside the model, {ONLY_TENSORFLOW}, "
            "or make it a weight of a layer"
        )


def _values(variables: Sequence[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _shardings(variables: Sequence[Any]) -> list[Any]:
    return [value.sharding for value in _values(variables)]


class MeshStep:
    def __init__(self, job: JobSpec, state: MeshState, mesh: Mesh, audit: AuditLog | None) -> None:
        self._recipe = job.training
        self._state = state
        self._mesh = mesh
        self._audit = audit
        self._model = model = state.model
        self._seeds = keras_internals.seed_states(model)[:-1]  # JAX bars the one with no owner
        self._keys = [key_for(self._recipe.seed, int(s.numpy()[0])) for s in self._seeds]
        self._groups = (
            model.trainable_weights,
            model.non_trainable_weights,
            model.optimizer.variables,
            model.metrics_variables,
        )
        self._read_only = self._seeds
        same = mesh.replicated
        carried = ([_shardings(group) for group in self._groups], same)
        self._run = jax.jit(self._one_step, donate_argnums=0, out_shardings=(carried, same))

    def trace(self, batch_spec: Any) -> None:
        """So that what JAX cannot run is told before the first step. The call reuses the trace."""
        rows = self._recipe.global_batch_size
        zeros = tf.nest.map_structure(lambda s: s and tf.zeros(s.shape, s.dtype), batch_spec)
        self._run.trace(*self._arguments(0), self._mesh.spread(zeros, rows))

    def _arguments(self, step: int) -> tuple[Any, Any]:
        mesh = self._mesh
        carried = [_values(group) for group in self._groups], mesh.on_all(np.array(step, np.int32))
        return carried, (_values(self._read_only), mesh.on_all(np.asarray(self._state.rate_scale)))

    def __call__(
        self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool
    ) -> StepsResult:
        mesh, rows = self._mesh, self._recipe.global_batch_size
        pauses, stops = mesh.workers.all_gather(np.array([pause_at, stop], np.int64)).T
        last = step + 1 if stops.any() else int(pauses.min())

        carried, fixed = self._arguments(step)
        figures, waited = [], 0.0
        for number in range(step, last):
            asked = time.monotonic()
            ids, batch = Feed.split(next(iterators[0]))
            waited += time.monotonic() - asked
            self._note(number + 1, ids)
            carried, figure = self._run(carried, fixed, mesh.spread(batch, rows))
            figures.append(figure)
            mesh.steps_begun += 1
        for group, values in zip(self._groups, carried[0], strict=True):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)

        losses, rates = np.array(jax.device_get(figures), np.float64).T
        self._state.last_rate = rates[-1]
        for done, loss in enumerate(losses, 1):
            if not np.isfinite(loss):
                return StepsResult(step + done, loss, False, False, waited, 0)
            self._state.count_loss(loss)
        return StepsResult(last, losses.mean(), True, bool(stops.any()), waited, 0)

    def _note(self, step: int, ids: Any) -> None:
        if self._audit and self._audit.steps[0] <= step <= self._audit.steps[1]:
            own = self._mesh.own_replicas
            for replica, some in zip(own, np.split(ids.numpy(), len(own)), strict=True):
                self._audit.note(step, replica, some)

    def _one_step(self, carried: Any, fixed: Any, batch: Any) -> Any:
        model, optimizer = self._model, self._model.optimizer
        ((trained, others, moments, sums), step), (read_only, rate_scale) = carried, fixed
        variables = [variable for group in (*self._groups, self._read_only) for variable in group]

        def scope_for(weights: Any, **options: Any) -> Any:
            values = [*weights, *others, *moments, *sums, *read_only]
            return _Scope(list(zip(variables, values, strict=True)), **options)

        def loss_of(weights: Any) -> Any:
            with scope_for(weights, collect_losses=True) as scope:
                for state, key in zip(self._seeds, self._keys, strict=True):
                    state.assign((key + step * np.array([1, 0])).astype(state.dtype))
                inputs, labels, sample_weights = batch
                outputs = keras_internals.call_model(model, inputs, training=True)
                loss = keras_internals.compute_loss(
                    model, inputs, labels, outputs, sample_weights, training=True
                ).mean()
                scaled = optimizer.scale_loss(loss)
                keras_internals.update_compiled_metrics(model, labels, outputs, sample_weights)
            return scaled, (
                loss,
                *([*map(scope.get_current_value, self._groups[n])] for n in (1, 3)),
            )

        gradients, (loss, new_others, new_sums) = jax.grad(loss_of, has_aux=True)(trained)
        factor = rate_scale * jax.numpy.minimum((step + 1) / max(1, self._recipe.warmup_steps), 1)
        with scope_for(trained):
            rate = (
                keras.ops.convert_to_tensor(inner_optimizers(optimizer)[0].learning_rate) * factor
            )
        with keras_internals.learning_rate_times(factor):
            trained, moments = optimizer.stateless_apply(moments, gradients, trained)
        return ([trained, new_others, moments, new_sums], step + 1), jax.numpy.stack([loss, rate])


class MeshEvaluation:
    """Each row once, as in Keras's own `evaluate`. Every worker must call `run`."""

    def __init__(
        self, user_model: UserModel, mesh: Mesh, reporter: Reporter, batch_size: int
    ) -> None:
        self._model = model = user_model.model
        self._mesh = mesh
        self._reporter = reporter
        self._batch_size = batch_size
        self._parse = tf.function(user_model.features.parse, [tf.TensorSpec([None], tf.string)])
        self._step = jax.jit(
            self._one_batch,
            out_shardings=(_shardings(model.metrics_variables), mesh.replicated),
        )

    def run(self, data: PackedSplit, count: int) -> Metrics:
        model, mesh, reporter = self._model, self._mesh, self._reporter
        reporter.enter("compiling")
        model.reset_metrics()
        sums, total = _values(model.metrics_variables), 0.0
        for start in range(0, count, self._batch_size):
            rows = min(self._batch_size, count - start)
            if rows < self._batch_size:
                reporter.enter("compiling")
            own = mesh.own_rows(rows)
            records = data.read(data.in_file_order(range(start + own.start, start + own.stop)))
            batch = mesh.spread(self._parse(tf.constant(records)), rows)
            sums, loss = self._step(_values(model.variables), sums, batch)
            total += float(loss) * rows
            reporter.enter("evaluating")
        for variable, value in zip(model.metrics_variables, sums, strict=True):
            variable.assign(value)
        results = dict(model.get_metrics_result()) | {"loss": total / count}
        return as_metrics(results)

    def _one_batch(self, values: Any, sums: Any, batch: Any) -> Any:
        model, (inputs, labels, weights) = self._model, batch
        pairs = zip([*model.variables, *model.metrics_variables], [*values, *sums], strict=True)
        with _Scope(list(pairs), collect_losses=True) as scope:
            outputs = keras_internals.call_model(model, inputs, training=False)
            loss = keras_internals.compute_loss(
                model, inputs, labels, outputs, weights, training=False
            )
            model.compute_metrics(inputs, labels, outputs, weights)
        return [scope.get_current_value(v) for v in model.metrics_variables], loss.mean()
