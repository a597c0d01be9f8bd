"""Runs many steps in one call of a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfx_convoy.data.feed import Feed
from tfx_convoy.training import graphs
from tfx_convoy.training.diagnostics.audit import AuditLog
from tfx_convoy.training.step.devices import Devices, ReplicaStep
from tfx_convoy.training.step.program import StepsResult
from tfx_convoy.training.step.state import RunState

OneStep = Callable[..., Any]
"""From the batch, the replica's number, the step, and its wishes to pause and to stop.

To the loss, the seconds in exchanges, and whether all pause, all stop, and the step was finite.
"""


class StepLoop:
    def __init__(
        self,
        steps: Sequence[OneStep],
        feeds: Sequence[Feed],
        state: RunState,
        devices: Devices,
        audit: Callable[[Any, Any, Any], None] | None,
    ) -> None:
        """There is a step and a feed for each device. Those with one step share a trace."""
        self._state = state
        self._audit = audit
        shared = {
            step: ReplicaStep(self._fetch, step, feed.iterator_spec, feed.batch_spec)
            for step, feed in zip(steps, feeds, strict=True)
        }
        self._run = devices.trace_steps([shared[step] for step in steps], self._loop)

    def __call__(
        self, iterators: Sequence[Any], step: int, pause_at: int, *, stop: bool
    ) -> StepsResult:
        arguments = tf.constant(step, tf.int64), tf.constant(pause_at, tf.int64), tf.constant(stop)
        reached, sums, _, stopped, finite = (x.numpy() for x in self._run(iterators, *arguments))
        loss_sum, *seconds = sums.tolist()
        mean_loss = loss_sum / int(reached - step)
        return StepsResult(int(reached), mean_loss, bool(finite), bool(stopped), *seconds)

    def _fetch(self, iterator: Any, replica: Any, step: Any) -> tuple[Any, Any]:
        _, asked = graphs.clocked(step)
        with tf.control_dependencies([asked]):
            ids, batch = Feed.split(iterator.get_next())
        batch, arrived = graphs.clocked(batch)
        if self._audit:
            self._audit(step + 1, replica, ids)
        return batch, arrived - asked

    def _loop(self, advance: Callable[..., Any], first_step: Any, pause_at: Any, stop: Any) -> Any:
        def one_step(step: Any, sums: Any, *_: Any) -> tuple[Any, ...]:
            waited, loss, exchanged, *flags = advance(step, step + 1 >= pause_at, stop)
            loss, *seconds = (tf.cast(x, tf.float64) for x in (loss, waited, exchanged))
            self._state.count_loss(loss)
            return step + 1, sums + [loss, *seconds], *flags  # noqa: RUF005

        return tf.while_loop(
            lambda _step, _loss, paused, stopped, finite: finite & ~(paused | stopped),
            one_step,
            (first_step, tf.zeros(3, tf.float64), False, False, True),
            parallel_iterations=1,
        )


def auditing(
    log: AuditLog | None, slots: list[range] | None = None
) -> Callable[[Any, Any, Any], None] | None:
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
