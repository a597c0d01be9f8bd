"""Runs many of a program's steps in one call, with a graph for each size of batch.

While it trains on one batch, a worker reads the next. That one's checksum is compared in the step's
own exchange. If the next batch differs between workers, or has another size, the call ends.
"""

import functools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import keras
import numpy as np
import tensorflow as tf

from tfx_convoy.errors import InputError
from tfx_convoy.training import digests, graphs, keras_internals
from tfx_convoy.training.collectives.reducer import broadcast_bytes
from tfx_convoy.training.frontends.program import adapted, stand_ins
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs import batches
from tfx_convoy.training.inputs.batches import Batch
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.model.survey import Surveyor, overrides
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import INDEX, Lane
from tfx_convoy.training.step.kept_loop import KeptLoop
from tfx_convoy.training.step.per_replica import PerReplica
from tfx_convoy.training.step.state import as_logs
from tfx_convoy.training.step.tracing import Method, TracedStep, Tracer

_MOST_SIZES = 16
_SHIFTS = np.arange(0, 32, 7)  # A float32 holds the sum of 1,024 squares of such digits exactly.
_VOTES = 1 + 2 * len(_SHIFTS)


class Ran(NamedTuple):
    steps: int
    logs: dict[str, Any]
    is_finite: bool
    history: int
    """The checksum of all batches so far."""
    read_ahead: list[Any] | None
    input_seconds: float
    exchange_seconds: float
    has_compiled: bool


class Runners:
    """A model's runner lasts as long as the function of Keras's own that it stands for.

    So a later `fit` uses it again, unless the program has compiled the model in between.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Any, ProgramRunner]] = {}

    @classmethod
    def of(cls, model: Any) -> "Runners":
        """It is set past Keras's tracking, which would try to save it with the model."""
        return cast(Runners, vars(model).setdefault("_tfx_convoy_runners", cls()))

    def get(
        self, session: Session, model: Any, batch: Batch, method: Method, stock: Any
    ) -> "ProgramRunner":
        if method not in self._kept or self._kept[method][0] is not stock:
            self._kept[method] = stock, ProgramRunner(session, model, batch, method)
        return self._kept[method][1]

    def forget(self) -> None:
        self._kept.clear()


def _without_static_rows() -> AbstractContextManager[None]:
    """Keras weights each output's loss by the batch size only if its own trace would know that."""

    def update(own: Callable[..., Any], metric: Any, values: Any, sample_weight: Any = None) -> Any:
        is_size = isinstance(sample_weight, int) and metric.name.endswith("_loss")
        return own(metric, values, None if is_size else sample_weight)

    return wrapping(keras.metrics.Mean, "update_state", update)


def _vote(history: Any, *arrays: Any) -> tuple[Any, Any]:
    """The workers' digits are all alike just if the mean of their squares is the mean's square."""
    checksum = batches.checksum(*arrays)
    digits = (checksum >> _SHIFTS) & 127
    votes = np.concatenate([[0], digits, digits**2]).astype(np.float32)
    return np.int64(batches.chained(int(history), checksum)), votes


class ProgramRunner:
    """Every worker must make the same calls, with the same batches."""

    def __init__(self, session: Session, model: Any, batch: Batch, method: Method) -> None:
        """This builds the model and its optimizer."""
        self.sizes: list[int] = []
        """The sizes of batch that are split."""
        self._session, self._model, self._tracer = session, model, Tracer(model, method)
        self._is_training = method == "train_step"
        self._problem = CANNOT_TRAIN if self._is_training else CANNOT_EVALUATE
        self._loops: dict[Any, tuple[Callable[..., Any], list[str]]] = {}
        self._has_lanes = False
        self._by_lengths: dict[Any, Any] = {}
        if self._is_training:
            adapted.normalize_as_chief(model, session.workers)
        session.agent.enter("building")
        surveyor = Surveyor(model)
        self._tracer.patches = [_without_static_rows] if self._hides_rows(batch.spec) else []
        with blaming_module(session.job.module, self._problem):
            self._first = self._tracer.trace(batch.spec_with_rows, batch.rows, surveyor)
        survey = surveyor.survey_of(traced := self._first.function)
        if session.workers.size > 1:
            self._check_constants(traced)
        # The statistics have a digest of their own, since noise in the data changes them.
        left_out = {np.asarray(each).tobytes() for each in adapted.statistics(model)}
        is_wanted = session.is_chief and self._is_training
        digest = digests.of_trace(traced, left_out) if is_wanted else ""
        session.agent.enter("waiting")
        self.digest = broadcast_bytes(session.workers, digest.encode()).decode()
        own = map(keras_internals.tf_variable, model.variables)  # Keras 2 lists vocabularies too.
        self.variables = [each for each in own if isinstance(each, tf.Variable)]
        self.variables += [*survey.captured, *survey.generators]
        self._captured, self._is_per_replica = survey.captured, self._relies_on_its_strategy()

    def _hides_rows(self, declared: Any, *, is_first_size: bool = True) -> bool:
        """Keras traces on its first batch as it is, and on further sizes without their number."""
        if int(self._model.steps_per_execution or 1) == 1:
            return not is_first_size
        return all(x.shape[0] is None for x in tf.nest.flatten(declared) if x and x.shape.rank)

    def forget_traces(self) -> None:
        """Call it if a layer's statistics have changed, since a trace has them as constants."""
        self._first = self._tracer.trace(self._first.spec, self._first.rows)
        self._loops, self._by_lengths = {}, {}

    def _relies_on_its_strategy(self) -> bool:
        model, replicas = self._model, self._session.devices.replicas
        is_own = any(overrides(model, name) for name in (self._tracer.method, "compute_loss"))
        told = stand_ins.replicas_of(model) if is_own else 1
        if told not in (1, replicas):
            raise InputError(
                f"the model has a step of its own under a strategy of {told} replicas, but the run "
                f"has {replicas}; pass --shards {told}, which fixes their number"
            )
        return told > 1

    def _check_constants(self, traced: Any) -> None:
        """Refuse a model whose constants differ between workers, since they cannot be broadcast."""
        words = zlib.crc32(repr(adapted.vocabularies(self._model)).encode())
        own = np.array([graphs.constants_checksum(traced), words])
        self._session.agent.enter("waiting")
        if (self._session.workers.all_gather(own) != own).any():
            raise InputError(
                "the model has a constant or a vocabulary that differs between workers, as one "
                "from default_rng() or from adapt on random data does; give that a seed"
            )

    def run(self, batch: Batch, iterator: Any, steps: int, history: int = 0) -> Ran:
        """Train on `batch`, and then on at most `steps` - 1 more from the iterator."""
        count, agent = len(self._loops), self._session.agent
        if (key := (id(batch.spec), batch.lengths)) not in self._by_lengths:
            self._by_lengths[key] = self._loop_for(batch, iterator), batch.spec
        (loop, names), _ = self._by_lengths[key]
        # Lanes on threads cannot share an iterator, and other data needs the chief's batch anyway.
        steps = 1 if batch.is_dealt or self._has_lanes else steps
        numbers = [
            tf.constant(n, tf.int64) for n in (steps, batches.chained(history, batch.checksum))
        ]
        agent.is_reading = steps > 1
        totals, _, _, *rest = loop(iterator, *numbers, *batch.tensors)
        agent.is_reading = False
        done, is_finite, history, has_next, *seconds = totals.numpy().tolist()
        logs = as_logs(dict(zip(names, rest, strict=False)))
        ahead = rest[len(names) :] if has_next else None
        return Ran(
            int(done),
            logs,
            bool(is_finite),
            int(history),
            ahead,
            seconds[0],
            seconds[1],
            len(self._loops) > count,
        )

    def _loop_for(self, batch: Batch, iterator: Any) -> tuple[Callable[..., Any], list[str]]:
        session, rows, spec = self._session, batch.rows, batch.spec_with_rows
        if rows not in self.sizes and len(self.sizes) >= _MOST_SIZES and not self._is_per_replica:
            rows, spec = 1, batch.spec
            if session.devices.replicas > 1:
                session.agent.notice(
                    f"The batches have more than {_MOST_SIZES} sizes. Each worker computes all of "
                    "one that has a further size, which gives the same model."
                )
        elif rows not in self.sizes:
            self.sizes.append(rows)
        if (key := repr((spec, batch.spec, iterator.element_spec))) not in self._loops:
            session.agent.enter("building")
            with blaming_module(session.job.module, self._problem):
                self._loops[key] = self._built(spec, rows, batch.spec, iterator.element_spec)
            session.agent.enter("compiling")
        return self._loops[key]

    def _built(
        self, spec: Any, rows: int, declared: Any, elements: Any
    ) -> tuple[Callable[..., Any], list[str]]:
        session, devices = self._session, self._session.devices
        traced: TracedStep | Callable[[list[range], int], TracedStep] = self._first
        hides = self._hides_rows(declared, is_first_size=rows == self._first.rows)
        self._tracer.patches = [_without_static_rows] if hides else []
        if self._is_per_replica:
            traced = functools.partial(self._trace_of_replica, spec)
        elif repr(spec) != repr(self._first.spec):
            traced = self._tracer.trace(spec, rows)
        compiles = bool(self._model.jit_compile)
        step = Step(
            traced,
            rows,
            devices,
            session.job.distribution,
            votes=_VOTES + 1,
            jit_compile=compiles,
            may_fuse=self._is_training,
        )
        for text in step.notices() if self._is_training else ():
            session.agent.notice(text)
        self._has_lanes |= len(step.lanes) > 1
        specs = tf.data.IteratorSpec(elements), INDEX, INDEX, *graphs.tensors_in(declared)
        loops = step.for_each_lane(functools.partial(self._steps, step, declared))
        folder = session.assignment.scratch_folder if self._is_training and not compiles else None
        key = folder and (digests.of_trace(step.traced.function), repr(specs))
        kept = KeptLoop(folder, step, key, functions=[_vote])
        return devices.running_each(
            kept.or_traced(lambda: devices.traces(loops, *specs))
        ), step.traced.log_names

    def _trace_of_replica(self, spec: Any, slots: list[range], rows: int) -> TracedStep:
        def replica(number: Any) -> tuple[PerReplica, list[Any]]:
            return PerReplica(self._model, slots, rows, number), self._captured

        return self._tracer.trace(spec, slots[-1].stop, replica=replica)

    def _steps(
        self,
        step: Step,
        declared: Any,
        lane: Lane,
        replica: Any,
        iterator: Any,
        steps: Any,
        history: Any,
        *first: Any,
    ) -> list[Any]:
        """Return the totals for `run`, two more loop variables, the logs, and the next batch."""
        traced = step.traced
        wanted, given = graphs.tensors_in(traced.spec), graphs.tensors_in(declared)

        def read(history: Any, current: list[Any]) -> list[Any]:
            """Return whether there is a next batch, the history with it, the votes, and it."""
            nothing = [False, history, tf.one_hot(0, _VOTES), *current]

            def take(element: Any) -> list[Any]:
                tensors = batches.flat_batch(element.get_value())
                later, votes = tf.numpy_function(
                    _vote,
                    [history, *batches.comparable(tensors)],
                    [tf.int64, tf.float32],
                    stateful=False,
                )
                fits = _has_rows(graphs.shaped_like(declared, tensors), traced.spec)
                votes = tf.where(fits, tf.ensure_shape(votes, [_VOTES]), tf.one_hot(0, _VOTES))
                return [True, tf.ensure_shape(later, []), votes, *tensors]

            element = iterator.get_next_as_optional()
            return list(tf.cond(element.has_value(), lambda: take(element), lambda: nothing))

        def one_step(totals: Any, history: Any, _: Any, *rest: Any) -> list[Any]:
            done, current = totals[0] + 1, list(rest[len(traced.log_names) :])
            _, asked = graphs.clocked(done)
            with tf.control_dependencies([asked]):
                found = tf.cond(
                    done < tf.cast(steps, tf.float64),
                    lambda: read(history, current),
                    lambda: [False, history, tf.one_hot(0, _VOTES), *current],
                )
            has_next, later, votes, *following = found
            votes, arrived = graphs.clocked(votes)
            batch = [
                tf.ensure_shape(x, spec.shape) for x, spec in zip(current, wanted, strict=True)
            ]
            stepped = step.emit(lane, replica, batch, votes=tf.concat([votes, [1.0]], 0))
            misfits, sums, squares, count = tf.split(
                tf.cast(stepped.votes, tf.float64), [1, len(_SHIFTS), len(_SHIFTS), 1]
            )
            goes_on = stepped.is_finite & tf.reduce_all(
                tf.concat([misfits, sums**2 - count * squares], 0) == 0
            )
            facts = [tf.cast(each, tf.float64) for each in (stepped.is_finite, history, has_next)]
            seconds = totals[4] + arrived - asked, totals[5] + stepped.exchange_seconds
            return [tf.stack([done, *facts, *seconds]), later, goes_on, *stepped.logs, *following]

        logs = [tf.zeros([], each.dtype) for each in traced.function.outputs[2:]]
        shapes = [[6], [], [], *[None] * len(logs), *(spec.shape for spec in given)]
        return list(
            tf.while_loop(
                lambda _totals, _history, goes_on, *_: goes_on,
                one_step,
                [tf.zeros(6, tf.float64), history, steps > 0, *logs, *first],
                [*map(tf.TensorShape, shapes)],
                parallel_iterations=1,
            )
        )


def _has_rows(batch: Any, spec: Any) -> Any:
    """Tell whether the batch has as many rows as the spec says, in each of its leaves."""
    fits = tf.constant(True)
    for leaf, own in zip(tf.nest.flatten(batch), tf.nest.flatten(spec), strict=True):
        if leaf is not None and own.shape.rank and own.shape[0] is not None:
            rows = leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
            fits &= tf.equal(rows, own.shape[0])
    return fits
