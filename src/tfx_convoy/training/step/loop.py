"""Runs many steps in one call of a graph."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from tfx_convoy.data.feed import Feed
from tfx_convoy.training import graphs
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.step.devices import FLAG, INDEX, Devices, Lane
from tfx_convoy.training.step.program import StepsResult
from tfx_convoy.training.step.state import RunState

Fetch = Callable[[Any], tuple[Any, Any]]
"""From a replica's number to its batch, and the seconds of waiting for that."""
OneStep = Callable[..., Any]
"""From a `Fetch` for each feed, the first replica, the step, and the wishes to pause and stop.

To the loss, the seconds for input and for exchanges, and whether all pause, all stop, and the step
was finite.
"""


Feeds = Mapping[Lane, Sequence[Feed]]
Audit = Callable[[Any, Any, Any], None]


class StepLoop:
    def __init__(self, loops: Mapping[Lane, Any], feeds: Feeds, devices: Devices) -> None:
        """`loops` are what `trace_loops` has made, here or in an earlier worker."""
        self.loops = loops
        self.feeds = [feed for own in feeds.values() for feed in own]
        self._feed_counts = {lane: len(own) for lane, own in feeds.items()}
        self._run = devices.running_each(loops)

    def __call__(
        self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool
    ) -> StepsResult:
        """There is an iterator for each of `feeds`."""
        rest = iter(iterators)
        own = {lane: [next(rest) for _ in range(n)] for lane, n in self._feed_counts.items()}
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, sums, _, stopped, finite = (x.numpy() for x in self._run(*arguments, own=own))
        loss_sum, *seconds = sums.tolist()
        mean_loss = loss_sum / int(reached - step)
        return StepsResult(int(reached), mean_loss, bool(finite), bool(stopped), *seconds)


def trace_loops(
    steps: Mapping[Lane, OneStep],
    feeds: Feeds,
    state: RunState,
    devices: Devices,
    audit: Audit | None,
    around: Callable[[Any], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> StepLoop:
    """Lanes with one step share a trace. `around` is given how many steps are asked for."""

    def fetch(iterator: Any, step: Any, replica: Any) -> tuple[Any, Any]:
        _, asked = graphs.clocked(step)
        with tf.control_dependencies([asked]):
            ids, batch = Feed.split(iterator.get_next())
        batch, arrived = graphs.clocked(batch)
        if audit:
            audit(step + 1, replica, ids)
        return batch, arrived - asked

    def loop(
        advance: OneStep, replica: Any, iterators: Any, first: Any, pause_at: Any, stop: Any
    ) -> Any:
        def one_step(step: Any, sums: Any, *_: Any) -> tuple[Any, ...]:
            fetches = [functools.partial(fetch, iterator, step) for iterator in iterators]
            results = advance(fetches, replica, step, step + 1 >= pause_at, stop)
            loss, *seconds = (tf.cast(x, tf.float64) for x in results[:3])
            state.count_loss(loss)
            return step + 1, sums + [loss, *seconds], *results[3:]  # noqa: RUF005

        with around(pause_at - first):
            return tf.while_loop(
                lambda _step, _loss, paused, stopped, finite: finite & ~(paused | stopped),
                one_step,
                (first, tf.zeros(3, tf.float64), first >= pause_at, False, True),
                parallel_iterations=1,
            )

    loops = {step: functools.partial(loop, step) for step in steps.values()}
    by_lane = {lane: loops[step] for lane, step in steps.items()}
    specs = {lane: [feed.iterator_spec for feed in own] for lane, own in feeds.items()}
    return StepLoop(devices.traces(by_lane, INDEX, INDEX, FLAG, own=specs), feeds, devices)


def auditing(log: AuditLog | None, slots: list[range] | None = None) -> Audit | None:
    """`slots` are each replica's rows, where every feed reads the whole batch."""
    if log is None:
        return None
    first, last = log.steps

    def note(step: Any, replica: Any, ids: Any) -> None:
        log.note(step, replica, ids[slots[replica]] if slots else ids)

    def note_if_due(step: Any, replica: Any, ids: Any) -> None:
        def call() -> None:
            tf.numpy_function(note, [step, replica, ids], [])

        tf.cond((first <= step) & (step <= last), call, lambda: None)

    return note_if_due
