"""Runs many of a program's steps in one call, with a graph for each size of batch."""

import abc
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.errors import InputError
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.frontends.program import adapted
from tfx_convoy.training.frontends.program.runners.many_steps import Loop
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.batches import Batches
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.model.module import CANNOT_EVALUATE, CANNOT_TRAIN, blaming_module
from tfx_convoy.training.step.state import as_logs
from tfx_convoy.training.step.tracing import Method

_MOST_SIZES = 16


class Ran(NamedTuple):
    steps: int
    is_finite: bool
    logs: dict[str, Any]
    dealing_seconds: float
    exchange_seconds: float
    has_compiled: bool


class ProgramRunner(abc.ABC):
    """Every worker must make the same calls, with the same batches."""

    digest: str
    """It tells the training step from any other."""
    variables: list[Any]
    """They are all that the step uses."""

    def __init__(self, session: Session, model: Any, method: Method) -> None:
        self.sizes: list[int] = []
        """The sizes of batch that are split."""
        self._session, self._model, self._method = session, model, method
        self._is_training, self._is_per_replica = method == "train_step", False
        self._problem = CANNOT_TRAIN if self._is_training else CANNOT_EVALUATE
        self._loops: dict[str, Loop] = {}
        self._by_lengths: dict[Any, tuple[Loop, Any]] = {}
        if self._is_training:
            adapted.normalize_as_chief(model, session.workers)

    @abc.abstractmethod
    def _built(self, spec: Any, rows: int, declared: Any) -> Loop:
        """`declared` is the spec as the data has it, with no number of rows filled in."""

    def forget_traces(self) -> None:
        """Call it if a layer's statistics have changed, since a trace has them as constants."""
        self._loops, self._by_lengths = {}, {}

    def run(self, feed: Feed, batch: Batches, steps: int) -> Ran:
        """Take so many steps on the next of these batches, unless one is not finite."""
        count = len(self._loops)
        if (key := (id(batch.spec), batch.lengths)) not in self._by_lengths:
            with feed.between_reads():
                self._by_lengths[key] = self._loop_for(batch), batch.spec
        loop, started = self._by_lengths[key][0], time.monotonic()
        dealt = batch.dealt(self._session.workers, loop.cut)
        seconds = time.monotonic() - started
        ends = [tf.constant(n, tf.int64) for n in (batch.done, batch.done + steps)]
        vector, *values = loop.run(*ends, *dealt)
        steps, is_finite, exchange = np.asarray(vector).tolist()
        logs = as_logs(dict(zip(loop.log_names, values, strict=True)))
        return Ran(int(steps), bool(is_finite), logs, seconds, exchange, len(self._loops) > count)

    def _loop_for(self, batch: Batches) -> Loop:
        session, rows, spec = self._session, batch.rows, batch.spec_with_rows
        is_bounded = not (self._is_per_replica or session.devices.mesh)
        if rows not in self.sizes and len(self.sizes) >= _MOST_SIZES and is_bounded:
            rows, spec = 1, batch.spec
            if session.devices.replicas > 1:
                session.agent.notice(
                    f"The batches have more than {_MOST_SIZES} sizes. Each worker computes all of "
                    "one that has a further size, which gives the same model."
                )
        elif rows not in self.sizes:
            self.sizes.append(rows)
        if (key := repr((spec, batch.spec))) not in self._loops:
            session.agent.enter("building")
            with self._tracing(rows):
                self._loops[key] = self._built(spec, rows, batch.spec)
            session.agent.enter("compiling")
        return self._loops[key]

    @contextlib.contextmanager
    def _tracing(self, rows: int) -> Iterator[None]:
        session, name = self._session, f"{self._method} {rows}"
        with blaming_module(session.job.module, self._problem), session.tracing(name):
            yield

    def _check_constants(self, own: NDArray[Any]) -> None:
        """Refuse a model whose constants differ between workers, since they cannot be broadcast."""
        self._session.agent.enter("waiting")
        if (self._session.workers.all_gather(own) != own).any():
            raise InputError(
                "the model has a constant or a vocabulary that differs between workers, as one "
                "from default_rng() or from adapt on random data does; give that a seed"
            )

    def _warn_of_an_uneven_batch(self, rows: int) -> None:
        """An epoch's last batch is often shorter, and costs too little to tell of."""
        replicas = self._session.devices.replicas
        if self._is_training and rows % replicas and rows == self.sizes[0]:
            self._session.agent.notice(
                f"{WARNING}The batch of {rows} does not divide by the mesh's {replicas} replicas, "
                "so each computes all of it. Choose a multiple of that as the batch size."
            )
