"""Shares out `evaluate` and `predict` outside a fit, if all workers have made the same call."""

import contextlib
import functools
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_convoy.training import fit_internals, graphs, keras_internals
from tfx_convoy.training.frontends.program import data
from tfx_convoy.training.frontends.program.resume.fingerprint import digest_of_data, is_array_like
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.state.holders import crc
from tfx_convoy.training.frontends.program.validation import TestFunction
from tfx_convoy.training.inputs.batches import EVERYONE, Batches, exchanged
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.inputs.source import without_absent
from tfx_convoy.training.inputs.tf_data import noise
from tfx_convoy.training.model.survey import overrides
from tfx_convoy.training.patching import replacing
from tfx_convoy.training.step.partition import traits

LEAST_BATCHES = 16
"""Fewer are done sooner than the workers could agree on them."""
_DATA = "x", "y", "sample_weight"


def is_worth_sharing(method: str, model: Any, given: dict[str, Any]) -> bool:
    """A callback could stop one worker alone, and would see only a part of the work."""
    x, maker = given["x"], "make_test_function" if method == "evaluate" else "make_predict_function"
    if isinstance(x, tf.data.Dataset):
        count = int(x.cardinality())
    elif is_array_like(x):
        rows = getattr(next(iter(tf.nest.flatten(x)), None), "shape", None)
        count = (rows[0] or 0) // (given["batch_size"] or 32) if rows else 0
    else:
        has_length = hasattr(x, "__len__") and getattr(x, "num_batches", True)
        count = len(x) if has_length else -1
    count = min(count if count >= 0 else sys.maxsize, given["steps"] or sys.maxsize)
    is_plain = model.built and not (
        model.run_eagerly or given["callbacks"] or overrides(model, maker)
    )
    is_ready = model.optimizer if method == "evaluate" else int(model.steps_per_execution or 1) == 1
    return bool(is_plain and is_ready and count >= LEAST_BATCHES)


def signature(session: Session, method: str, model: Any, given: dict[str, Any]) -> list[int]:
    """Return a checksum of the call's lines, and one of its arguments, data and weights."""
    lines = [x.lineno for x in traceback.extract_stack() if x.filename in session.job.module.paths]
    weights = [crc(each.numpy()) for each in model.weights]
    defined = digest_of_data(session, [given.get(name) for name in _DATA])
    parts = [method, lines], [given["batch_size"], given["steps"], weights, defined]
    return [zlib.crc32(repr(each).encode()) for each in parts]


@contextlib.contextmanager
def shared(session: Session, method: str, model: Any, steps: int | None) -> Iterator[None]:
    """Inside this, Keras's own method runs on a feed."""
    with contextlib.ExitStack() as stack:

        def open_feed(dataset: Any, indexed: fit_internals.Indexed | None) -> Any:
            function = _predictor(model, dataset.element_spec) if method == "predict" else None
            if method == "predict" and not function:
                return dataset
            feed = data.open_feed(session, bool, dataset, indexed)
            stack.callback(feed.close)
            return _Predictions(session, feed, function, steps) if function else feed

        stack.enter_context(fit_internals.feeding(keras_internals.library_of(model), open_feed))
        if method == "evaluate":
            test = TestFunction(session, model, steps, is_watched=False)
            stack.enter_context(replacing(model, "test_function", test))
        else:
            model.make_predict_function()
            hand_on = functools.partial(_hand_on, model.predict_function)
            stack.enter_context(replacing(model, "predict_function", hand_on))
        yield


def _predictor(model: Any, element_spec: Any) -> Any:
    """Trace the step, unless one batch's result may depend on the batches before it."""
    spec, stock = without_absent(element_spec), id(model.predict_function.args[0])
    known = vars(model).setdefault("_tfx_convoy_predictors", _Traces())
    if (key := repr((spec, stock))) not in known.by_key:

        def step(*tensors: Any) -> Any:
            return model.predict_step(graphs.shaped_like(spec, tensors))

        try:
            function = tf.function(step, jit_compile=bool(model.jit_compile))
            traced = function.get_concrete_function(*graphs.tensors_in(spec))
        except Exception:  # It may need to know the size of a batch, and Keras then tells it.
            traced = None
        ops = [*noise.ops_in(traced.graph)] if traced else []
        has_state = any(traits.may_differ(op) or _writes(op) for op in ops)
        known.by_key[key] = None if has_state else traced
    return known.by_key[key]


class _Traces:
    """Keras would try to save a dict with the model."""

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}


def _writes(op: Any) -> bool:
    is_call = op.type.endswith(("PartitionedCall", "If", "Case", "While"))
    return traits.has_effect(op) and not is_call and op.type not in ("Assert", "DisableCopyOnRead")


class _Outputs:
    def __init__(self, values: Any) -> None:
        self.values = values


def _hand_on(stock: Callable[..., Any], given: Any) -> Any:
    """Keras 3 gives a list of batches, and Keras 2 the iterator."""
    found = next(given) if isinstance(given, _Predictions) else given
    found = found[0] if isinstance(found, list) else found
    return found.values if isinstance(found, _Outputs) else stock(given)


class _Predictions:
    """Keras takes it for the data. A worker predicts whole batches, and sends only the results."""

    def __init__(self, session: Session, feed: Feed, function: Any, steps: int | None) -> None:
        self._session, self._feed, self._function = session, feed, function
        self._steps = steps if steps and steps > 0 else None

    def __iter__(self) -> "_Predictions":
        iter(self._feed)
        self._outputs = self._each()
        return self

    def __next__(self) -> _Outputs:
        return next(self._outputs)

    def _each(self) -> Iterator[_Outputs]:
        feed = self._feed
        while batches := feed.peek(1, self._steps and self._steps - feed.index):
            outputs = self._predict(batches)
            feed.advance(batches.left)
            yield from map(_Outputs, outputs)

    def _predict(self, batches: Batches) -> list[Any]:
        workers, function, own = self._session.workers, self._function, list[Any]()
        turns = enumerate(batches.owners, self._feed.index)
        ranks = [turn % workers.size if rank == EVERYONE else rank for turn, rank in turns]
        for rank, arrays in zip(ranks, batches.made, strict=True):
            if rank == workers.rank:
                own += map(np.asarray, graphs.tensors_in(function(*map(tf.constant, arrays or ()))))
                self._session.agent.enter("evaluating")
        taken = [map(tf.constant, each) for each in exchanged(workers, [own] * workers.size)]
        return [graphs.shaped_like(function.structured_outputs, taken[rank]) for rank in ranks]
