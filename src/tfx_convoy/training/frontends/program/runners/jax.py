"""Runs the steps of a program on Keras's JAX back end, whose `train_step` is a JAX function."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program.runners import many_steps
from tfx_convoy.training.frontends.program.runners.base import ProgramRunner
from tfx_convoy.training.frontends.program.runners.many_steps import Loop
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.batches import Batches, Cut
from tfx_convoy.training.model.survey import flattened_logs
from tfx_convoy.training.step.tracing import Method, rows_in
from tfx_convoy.training.step.xla.state import on_host


class JaxRunner(ProgramRunner):
    def __init__(self, session: Session, model: Any, batch: Batches, method: Method) -> None:
        super().__init__(session, model, method)
        assert session.devices.mesh
        self._mesh = session.devices.mesh
        leaves = tf.nest.flatten(batch.spec)
        if odd := [
            x for x in leaves if x and (type(x) is not tf.TensorSpec or x.dtype == tf.string)
        ]:
            raise InputError(
                f"on the JAX back end a batch must be dense numbers, but it has {odd[0]}; "
                "convert that in the dataset's map"
            )
        self._groups = [model.trainable_variables, model.non_trainable_variables]
        self._groups += [model.optimizer.variables] if self._is_training else []
        self._groups += [model.metrics_variables]
        self.variables = [*{id(x): x for group in self._groups for x in group}.values()]
        self.digest = self._digest(batch) if self._is_training else ""

    def _digest(self, batch: Batches) -> str:
        """It is that of one device's program, so it holds for any mesh."""

        def shaped(shape: Any, dtype: Any) -> Any:
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

        own = json.dumps([each.shape for each in batch.made[0] or ()]).encode()
        shapes = json.loads(broadcast_bytes(self._session.workers, own, max(0, batch.owners[0])))
        kinds = (spec.dtype.as_numpy_dtype for spec in graphs.tensors_in(batch.spec))
        state = [shaped(each.shape, each.value.dtype) for each in self.variables]
        given = [*map(shaped, shapes, kinds)]
        with self._tracing(batch.rows):
            text = jax.jit(self._step_for(batch.spec, [])).lower(state, given).as_text()
        digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        self._check_constants(np.frombuffer(digest.encode(), np.uint8))
        return digest

    def _step_for(self, spec: Any, log_names: list[str]) -> Callable[..., Any]:
        """Tracing it fills in the names of the logs."""

        def step(values: list[Any], arrays: list[Any]) -> tuple[list[Any], list[Any]]:
            by_variable = dict(zip(map(id, self.variables), values, strict=True))
            state = tuple([by_variable[id(each)] for each in group] for group in self._groups)
            logs, state = getattr(self._model, self._method)(
                state, graphs.shaped_like(spec, arrays)
            )
            for group, after in zip(self._groups, state, strict=True):
                by_variable.update(zip(map(id, group), after, strict=True))
            log_names[:] = logs = flattened_logs(logs)
            return [*by_variable.values()], [*logs.values()]

        return step

    def _built(self, spec: Any, rows: int, declared: Any) -> Loop:
        mesh, names = self._mesh, list[str]()
        step = jax.jit(self._step_for(spec, names), donate_argnums=0, out_shardings=mesh.replicated)
        is_split = [each and not rows % mesh.replicas for each in rows_in(spec, rows)]
        self._warn_of_an_uneven_batch(rows)

        def run(start: Any, stop: Any, *dealt: Any) -> list[Any]:
            values, logs = mesh.state.arrays(self.variables), list[Any]()
            for batch in many_steps.batches_in(dealt, int(start), int(stop)):
                pairs = zip(batch, is_split, strict=True)
                placed = [mesh.spread(array) if cut else mesh.on_all(array) for array, cut in pairs]
                jax.block_until_ready(logs)  # The watchdog sees a step begin only when it does.
                mesh.steps_begun += 1
                with contextlib.nullcontext() if names else self._tracing(rows):
                    values, logs = step(values, placed)
            mesh.state.store(self.variables, values)
            mesh.state.pull()
            found = [*map(on_host, logs)]
            return [[int(stop - start), all(np.isfinite(x).all() for x in found), 0], *found]

        slots, ranks = mesh.slots(rows), range(mesh.placement.workers)
        return Loop(run, Cut(tuple(slots[mesh.group_of(n)] for n in ranks), (*is_split,)), names)
