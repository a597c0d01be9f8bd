"""The graph of a call: while it trains on one batch, a worker reads the next.

That one's checksum is compared in the step's own exchange. If the next batch differs between
workers, or has another size, the call ends, and hands it back.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfx_convoy.training import graphs
from tfx_convoy.training.inputs import batches
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import Lane

_SHIFTS = np.arange(0, 32, 7)  # A float32 holds the sum of 1,024 squares of such digits exactly.
_VOTES = 1 + 2 * len(_SHIFTS)
VOTES = _VOTES + 1
"""A replica says whether it lacks a next batch, gives its checksum, and counts itself."""


class Totals(NamedTuple):
    """They leave the graph as one vector of floats, which costs less than six tensors."""

    steps: float
    is_finite: float
    history: float
    """The checksum of all batches so far."""
    has_next: float
    input_seconds: float
    exchange_seconds: float


def vote(history: Any, *arrays: Any) -> tuple[Any, Any]:
    """The workers' digits are all alike just if the mean of their squares is the mean's square."""
    checksum = batches.checksum(*arrays)
    digits = (checksum >> _SHIFTS) & 127
    votes = np.concatenate([[0], digits, digits**2]).astype(np.float32)
    return np.int64(batches.chained(int(history), checksum)), votes


def run_steps(
    step: Step,
    declared: Any,
    lane: Lane,
    replica: Any,
    iterator: Any,
    steps: Any,
    history: Any,
    *first: Any,
) -> list[Any]:
    """Emit the loop. It returns `Totals`, two variables, the logs, and the next batch."""
    traced = step.traced
    wanted, given = graphs.tensors_in(traced.spec), graphs.tensors_in(declared)

    def read(history: Any, current: list[Any]) -> list[Any]:
        """Return whether there is a next batch, the history with it, the votes, and it."""
        nothing = [False, history, tf.one_hot(0, _VOTES), *current]

        def take(element: Any) -> list[Any]:
            tensors = batches.flat_batch(element.get_value())
            later, votes = tf.numpy_function(
                vote,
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
        batch = [tf.ensure_shape(x, spec.shape) for x, spec in zip(current, wanted, strict=True)]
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
