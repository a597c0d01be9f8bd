"""Traces a step on the global batch for each of a worker's devices, with its layers split."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.split import noise, updates
from tfx_convoy.training.split.check import Split
from tfx_convoy.training.split.rows import Rows
from tfx_convoy.training.split.splitter import Splitter, Tables
from tfx_convoy.training.step.devices import Devices, Lane
from tfx_convoy.training.step.program import OWN_CHOICE_OF_XLA, Reporter

T = TypeVar("T")
Splits = dict[int, Split]


class SplitTracing:
    def __init__(
        self,
        job: JobSpec,
        survey: Survey,
        devices: Devices,
        workers: Reducer,
        reporter: Reporter,
        tables: Tables,
    ) -> None:
        self.survey = survey
        self.devices = devices
        self.reporter = reporter
        self.job = job
        self._workers = workers
        self._tables = tables

    def compiled_if_asked(self, model: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        if model.jit_compile and self.devices.replicas == 1:
            if not self.job.distribution.xla:
                self.reporter.notice(OWN_CHOICE_OF_XLA)
            step = tf.function(step, jit_compile=True, autograph=False)
        elif model.jit_compile:
            self.reporter.notice("jit_compile is off: XLA cannot hold the exchanges in this step.")
        return step

    def for_each_lane(
        self, function: Callable[..., Any], rows: int, splits: Splits
    ) -> dict[Lane, Callable[..., Any]]:
        """`function` first takes a way to its `Rows`. Lanes with as many rows share a result."""
        slots = self.devices.placement.slots(rows)
        made = {
            count: functools.partial(function, functools.partial(Rows, self.devices, slots, count))
            for count in map(len, slots)
        }
        lanes = self.devices.lanes(side_by_side=bool(splits))
        return {lane: made[len(slots[lane.start])] for lane in lanes}

    @contextlib.contextmanager
    def splitting(self, rows: Rows, splits: Splits) -> Iterator[Splitter]:
        self.devices.restart_keys()
        splitter = Splitter(rows, self.survey, splits, self._tables)
        fusing = updates.fused() if self.job.distribution.xla else contextlib.nullcontext()
        with noise.from_the_runs_seed(), fusing, splitter.tracing():
            yield splitter
        if splits and not splitter.calls:
            self.reporter.notice(
                f"{WARNING}The step calls its layers only inside a tf.function or a loop. Each "
                "replica computes the whole batch, so the model is that of one worker, and comes "
                "no sooner."
            )

    def split_if_possible(self, trace: Callable[[Splits], T], splits: Splits, problem: str) -> T:
        """Without any split the step is right whatever it does, so that is the way out."""
        if splits:
            results, cause = [], "it fails on another worker"
            try:
                results.append(trace(splits))
            except Exception as error:
                traceback.print_exc()
                cause = _gist(error)
            self.reporter.enter("waiting")
            has_failed = self._workers.sum(np.array([not results], np.int64))[0]
            self.reporter.enter("building")
            if not has_failed:
                return results[0]
        with blaming_module(self.job.module, problem):
            result = trace({})
        if splits:
            self.reporter.notice(
                f"{WARNING}The step cannot be split, since {cause}. Each replica computes the "
                "whole batch, so the model is that of one worker, and comes no sooner."
            )
        return result


def _gist(error: BaseException) -> str:
    """Keras wraps an error in one of the same type for each layer on its way."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    own = next((line for line in lines if not line.startswith("Exception encountered")), "")
    return f"{own.replace(chr(27) + '[1m', '').replace(chr(27) + '[0m', ''):.300}"


def numbers_in(logs: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (logs or {}).items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    try:
        return bool(tf.convert_to_tensor(value).dtype != tf.string)
    except (TypeError, ValueError):
        return False


def loss_in(logs: dict[str, Any]) -> Any:
    """The one to show: `loss` or `total_loss`, or else the sum of those with loss in their name."""
    named = sorted(key for key in logs if key in ("loss", "total_loss"))[:1]
    named = named or [key for key in logs if "loss" in key and _is_number(logs[key])]
    return sum(tf.reduce_mean(tf.cast(logs[key], tf.float32)) for key in named)
