"""A program's call: a loop over batches that lie one after another in memory."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfx_convoy.training import graphs
from tfx_convoy.training.inputs.batches import Cut
from tfx_convoy.training.step.builder import Step
from tfx_convoy.training.step.devices import INDEX, Devices, Lane

if TYPE_CHECKING:
    from tfx_convoy.training.step.xla.step import MeshStep


class Loop(NamedTuple):
    run: Callable[..., Any]
    """It takes what `input_specs` describes, and returns what `run_steps` does."""
    cut: Cut
    log_names: list[str]


def on_mesh(step: "MeshStep", has_rows: list[bool], workers: int, log_names: list[str]) -> Loop:
    def run(start: Any, stop: Any, *dealt: Any) -> list[Any]:
        losses, is_finite, logs = step.run(batches_in(dealt, int(start), int(stop)))
        return [[len(losses), is_finite, 0], *logs]

    is_cut = tuple(each and not step.needs_whole_batch for each in has_rows)
    return Loop(run, Cut((*map(step.rows_of, range(workers)),), is_cut), log_names)


def batches_in(dealt: Any, start: int, stop: int) -> Iterator[list[Any]]:
    """Yield the arrays of each batch from that place on, with no copy of any numbers."""
    values = [
        x.numpy() if x.dtype in (tf.string, tf.bfloat16) else np.asarray(memoryview(x))
        for x in dealt[::2]
    ]
    shapes = [each.numpy() for each in dealt[1::2]]
    ends = [np.cumsum([0, *each.prod(1)]) for each in shapes]
    for place in range(start, stop):
        parts = zip(values, ends, shapes, strict=True)
        yield [flat[at[place] : at[place + 1]].reshape(shape[place]) for flat, at, shape in parts]


def between_calls_of(mesh: Devices, hosts: Devices, loop: Loop) -> Loop:
    """Let a loop on the hosts' CPUs take turns with those on the mesh."""

    def run(*arguments: Any) -> Any:
        hosts.refresh()
        results = loop.run(*arguments)
        mesh.refresh()
        return results

    return loop._replace(run=run)


def cut_for(step: Step) -> Cut:
    """A worker gets only its own rows, unless some op of the step needs them all."""
    placement, has_rows = step.devices.placement, step.traced.has_rows
    if step.needs_whole_batch:
        return Cut((range(step.traced.rows),) * placement.workers, (False,) * len(has_rows))
    replicas = map(placement.replicas_of, range(placement.workers))
    rows = (range(step.slots[each[0]].start, step.slots[each[-1]].stop) for each in replicas)
    return Cut(tuple(rows), tuple(has_rows))


def input_specs(step: Step) -> list[tf.TensorSpec]:
    """The loop takes the first batch's place, the place after the last, and what has been dealt."""
    table = tf.TensorSpec([None, None], tf.int64)
    given = graphs.tensors_in(step.traced.spec)
    return [
        INDEX,
        INDEX,
        *(x for each in given for x in (tf.TensorSpec([None], each.dtype), table)),
    ]


def run_steps(
    step: Step, rank: int, lane: Lane, replica: Any, start: Any, stop: Any, *dealt: Any
) -> list[Any]:
    """It returns one vector, and then the logs. A step that is not finite is the last.

    The vector has the steps taken, whether the last was finite, and the seconds of the exchanges.
    """
    traced, cut = step.traced, cut_for(step)
    shapes = [
        tf.TensorShape([len(cut.rows[rank]), *spec.shape[1:]]) if is_cut else spec.shape
        for spec, is_cut in zip(graphs.tensors_in(traced.spec), cut.has_rows, strict=True)
    ]
    readers = [*map(_reader, shapes, dealt[::2], dealt[1::2])]

    def one_step(place: Any, _: Any, seconds: Any, *__: Any) -> list[Any]:
        batch = [read(place) for read in readers]
        stepped = step.emit(lane, replica, batch, first_row=cut.rows[rank].start)
        return [place + 1, stepped.is_finite, seconds + stepped.exchange_seconds, *stepped.logs]

    logs = [tf.zeros([], each.dtype) for each in traced.function.outputs[2:]]
    place, is_finite, seconds, *logs = tf.while_loop(
        lambda place, is_finite, *_: is_finite & (place < stop),
        one_step,
        [start, tf.constant(True), tf.zeros([], tf.float64), *logs],
        [*map(tf.TensorShape, [[], [], [], *[None] * len(logs)])],
        parallel_iterations=1,
    )
    return [tf.stack([tf.cast(x, tf.float64) for x in (place - start, is_finite, seconds)]), *logs]


def _reader(shape: tf.TensorShape, values: Any, shapes: Any) -> Any:
    """Return a function from a batch's place to its tensor."""
    if shape.is_fully_defined():
        stacked = tf.reshape(values, [tf.shape(shapes)[0], *shape])
        return lambda place: stacked[place]
    sizes = tf.reduce_prod(shapes, 1)
    starts = tf.cumsum(sizes, exclusive=True)

    def read(place: Any) -> Any:
        own = tf.slice(values, [starts[place]], [sizes[place]])
        return tf.ensure_shape(tf.reshape(own, shapes[place]), shape)

    return read
