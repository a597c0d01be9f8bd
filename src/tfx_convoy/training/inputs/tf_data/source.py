"""A tf.data pipeline as a source. Keras makes one of arrays and of generators too."""

import functools
import math
import time
import zlib
from typing import Any

import tensorflow as tf

from tfx_convoy.system.linux import anonymous_bytes
from tfx_convoy.training import dataset_internals, digests, function_internals, graphs
from tfx_convoy.training.inputs.source import (
    Element,
    Place,
    Source,
    checksum,
    flat_batch,
    without_absent,
)
from tfx_convoy.training.inputs.tf_data import caches, noise, skeleton
from tfx_convoy.training.inputs.tf_data.iterators import FlatIterator
from tfx_convoy.training.inputs.tf_data.stages import MAPS, PYTHON, Stage, stage_of, stages_in

MOST_STATE_BYTES = 256 << 20
_MOST_TO_TRY_BYTES = 1 << 30
"""A cache of unknown length is no larger than the process, and its first state shows the rest."""
_LEAST_SECONDS, _SHARE = 0.1, 1 / 20  # of reading between two states, and of it spent on one
_WRITES = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "IteratorGetNext"}


class DatasetSource(Source):
    def __init__(self, dataset: Any, threads: int) -> None:
        self.spec = without_absent(dataset.element_spec)
        self._dataset, self._most_threads, self.reorders = dataset, threads, True
        self._variant = tf.data.experimental.to_variant(dataset)
        # The feed reads ahead itself, and never past the end of an epoch.
        while (last := stage_of(self._variant)).kind == "prefetch":
            self._variant = last.inputs[0]
        self._stages = stages_in(self._variant)
        self._counters = caches.counters_in(self._variant)
        self._caches = caches.Caches(self._variant)
        self._length = int(tf.raw_ops.DatasetCardinality(input_dataset=self._variant))
        self.runs_python = any(each.has_op(PYTHON) for each in self._stages)
        self._iterator: FlatIterator | None = None
        self._element_bytes = self._index = 0
        self._plan(defers_python=True)

    def _plan(self, *, defers_python: bool) -> None:
        specs = dataset_internals.flat_specs(self._dataset.element_spec)
        rewriter = skeleton.Rewriter(self._most_threads, defers_python)
        with tf.device("CPU:0"):
            part = rewriter.part(self._variant, specs)
            self._specs = part.specs or specs
            self._skeleton = _with_options(part.skeleton, self._specs, self._options())
            self._finish = self._finisher(part, specs)
        self.is_lazy, self.unshared = bool(part.finish), rewriter.unshared
        self.threads = self._most_threads if skeleton.is_thread_safe(part) else 1
        self._deferred = part.deferred
        self._mark: int | None = None
        called = (x for each in part.deferred if each.has_op(PYTHON) for x in each.functions)
        self.python = [*map(function_internals.python_functions_in, called)]
        rest = [each for each in self._stages if each not in part.deferred]
        self.can_seek = not any(map(_has_state_outside, rest))
        self._reads_variables = any(map(skeleton.reads_variables, rest))
        self._has_state = self.can_seek and all(map(_is_restored_right, rest))

    def _options(self) -> tf.data.Options:
        """Any order is one that the program has allowed, and all workers need the same."""
        asked, options = self._dataset.options(), tf.data.Options()
        options.deterministic = True
        options.experimental_optimization.inject_prefetch = False
        threads = asked.threading.private_threadpool_size
        options.threading.private_threadpool_size = threads or self._most_threads
        # On one core the tuner's thread may miss its cancellation, and a pass ends a minute late.
        options.autotune.enabled = bool(asked.autotune.enabled)
        return options

    def _finisher(self, part: skeleton.Part, specs: list[tf.TensorSpec]) -> Any:
        def finish(*tensors: Any) -> list[Any]:
            made = part.finish([*tensors]) if part.finish else tensors
            return flat_batch(dataset_internals.structured(self._dataset.element_spec, [*made]))

        if not part.finish and all(each.dtype != tf.variant for each in specs):
            return list
        function = graphs.trace(finish, *self._specs)
        call = functools.partial(function_internals.call_with_captures, function)
        executor = "" if skeleton.has_control_flow(function) else "SINGLE_THREADED_EXECUTOR"

        def run(tensors: list[Any]) -> list[Any]:
            with tf.device("CPU:0"), tf.experimental.function_executor_type(executor):
                return list(call(tensors, function.captured_inputs))

        return run

    def begin_pass(self) -> None:
        fillings, counts = self.end_pass(), self._counts()
        self._place = {"index": 0, "caches": fillings, "start": counts}
        self._place |= {"counts": counts, "iterator": None}
        self._iterator, self._has_ended = self._new_iterator(), False
        self._index, self._seconds, self._wait = 0, 0.0, _LEAST_SECONDS

    def _new_iterator(self) -> FlatIterator:
        return FlatIterator(self._skeleton, self._specs)

    def end_pass(self) -> Any:
        """A prefetch would have found the end of a whole pass, which completes a cache."""
        if self._iterator:
            if self._index == self._length and not self._has_ended:
                self.read()
            self._iterator = None
            self._caches.note_pass(self._place["start"], self._index + self._has_ended)
        return self._caches.fillings

    def refill(self, fillings: Any) -> None:
        self._iterator = None
        self._caches.fill(fillings, self._new_iterator)

    def _counts(self) -> list[Any]:
        return [each.get() for each in self._counters]

    def mark(self) -> int:
        if self._mark is None:
            # A stored iterator has the names of its files, so those must not have changed.
            held = [(x, each) for each in self._stages for x in each.constants]
            given = (x for x, each in held if each in self._deferred or x.dtype == tf.string)
            traces = (
                (each.number, digests.of_trace(x))
                for each in self._deferred
                for x in each.functions
            )
            self._mark = zlib.crc32(digests.of_parts(traces).encode(), checksum(given))
        return self._mark

    def read(self) -> Element | None:
        assert self._iterator
        started = time.monotonic()
        if (tensors := self._iterator.next()) is None:
            self._has_ended = True
            return None
        self._index += 1
        self._seconds += time.monotonic() - started
        if self._index == 1:
            own = (each for each in tensors if each.dtype != tf.variant)
            self._element_bytes = sum(len(tf.io.serialize_tensor(each).numpy()) for each in own)
        return Element(checksum(tensors) if self.is_lazy else 0, lambda: self._finish(tensors))

    def place(self, *, after_hooks: bool) -> Place:
        """A hook may have moved a shuffle on, or changed a variable that a filter reads."""
        is_outdated = after_hooks and (self._reads_variables or bool(self._counters))
        if self._has_state and self._index and (self._seconds > self._wait or is_outdated):
            held = _held_bytes(self._variant, self._element_bytes)
            is_bounded = math.isinf(held) and anonymous_bytes() < _MOST_TO_TRY_BYTES
            self._has_state = held < MOST_STATE_BYTES or is_bounded
            if self._has_state:
                self._note_state()
        return self._place

    def _note_state(self) -> None:
        assert self._iterator
        started, counts = time.monotonic(), self._counts()
        try:
            state = self._iterator.state()
        except tf.errors.OpError:
            self._has_state = False
            return
        self._has_state = state.nbytes < MOST_STATE_BYTES
        # A thread of the pipeline may have begun a new shuffle in between.
        if self._has_state and [*map(bytes, counts)] == [*map(bytes, self._counts())]:
            self._place = self._place | {"index": self._index, "counts": counts, "iterator": state}
            self._seconds, self._wait = (
                0,
                max(_LEAST_SECONDS, (time.monotonic() - started) / _SHARE),
            )

    def seek(self, place: Place, index: int) -> None:
        """A stored iterator has its caches in it."""
        self.refill(place["caches"] if place["iterator"] is None else [])
        caches.set_counts(self._counters, place["counts"])
        self.begin_pass()
        assert self._iterator
        if place["iterator"] is not None:
            self._iterator.restore(place["iterator"])
            caches.set_counts(self._counters, place["counts"])
        self._iterator.skip(index - place["index"])
        self._place, self._index, self._caches.fillings = place, index, place["caches"]

    def keep_order(self, index: int | None) -> None:
        self._plan(defers_python=False)
        if index is not None:
            start = {"index": 0, "caches": [], "counts": self._place["start"], "iterator": None}
            self.seek(self._place | start, index)


def _with_options(variant: Any, specs: list[tf.TensorSpec], options: tf.data.Options) -> Any:
    given = tf.data.experimental.from_variant(variant, tuple(specs)).with_options(options)
    return tf.data.experimental.to_variant(given)


def _has_state_outside(stage: Stage) -> bool:
    """Keras 2 shuffles arrays with a plain draw, but makes only one pass over all epochs."""
    if stage.kind in MAPS and stage.counter:
        return stage.has_op(PYTHON)
    draws = stage.is_the_programs and stage.has_op(noise.DRAWS)
    return stage.kind in ("unknown", "generator") or draws or stage.has_op(PYTHON | _WRITES)


def _is_restored_right(stage: Stage) -> bool:
    """A restored `sample_from_datasets` forgets which inputs have ended, and then never ends.

    A cache's file may be incomplete after a restart, or on another machine.
    """
    if stage.kind == "cache":
        return bool(stage.arguments["filename"] == "")
    if stage.kind != "directed_interleave" or stage.arguments.get("stop_on_empty_dataset"):
        return True
    lengths = (tf.raw_ops.DatasetCardinality(input_dataset=each) for each in stage.inputs[1:])
    return all(each == tf.data.INFINITE_CARDINALITY for each in lengths)


def _held_bytes(variant: Any, element_bytes: float) -> float:
    """Estimate what shuffles and caches hold, given the size of the pipeline's elements."""
    stage, held = stage_of(variant), 0.0
    if "batch_size" in stage.arguments:
        element_bytes /= max(1, int(stage.arguments["batch_size"]))
    if stage.kind.startswith(("shuffle", "cache")):
        counts = [tf.raw_ops.DatasetCardinality(input_dataset=stage.inputs[0])]
        counts += [stage.arguments.get("buffer_size", -1)]
        most = min((int(n) for n in counts if n >= 0), default=math.inf)
        held = most * max(1, element_bytes)
    return held + sum(_held_bytes(each, element_bytes) for each in stage.inputs)
