"""The private parts of `fit` in Keras 3 and Keras 2. test_as_when_run_alone.py pins each."""

import contextlib
import itertools
import random
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend import config
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from tfx_convoy.training import keras_internals
from tfx_convoy.training.patching import wrapping

_ADAPTERS = "tf_keras.src.engine.data_adapter"
_SHUFFLES_BY_EPOCH = hasattr(ArrayDataAdapter, "_tf_shuffle")
"""Keras 3.16 seeds a shuffle by the epoch, where 3.15 draws from the global generators."""
_NO_GLOBAL_SEED = tf.compat.v1.get_seed(0)[0]


class Execution(NamedTuple):
    """Keras would make one call of its train function here."""

    batch: int
    steps: int
    steps_left: int | None
    """How many the feed is asked for in this epoch from here on, if that is known."""


Executions = Generator[Execution, None, None]
"""Throw OutOfRangeError into it when the data has ended."""
Epochs = Generator[tuple[int, Executions], None, None]


class Bookmark(NamedTuple):
    """A place in a fit, after at least one call of its epoch."""

    epoch: int
    calls: int
    counters: list[Any]


class Indexed(NamedTuple):
    """A PyDataset or a Sequence, and what Keras would do with it."""

    dataset: Any
    workers: int
    signature: Any
    order: Callable[[], Sequence[Any]]
    """It lists what `fetch` takes for each batch, which is a number or an array of them."""
    fetch: Callable[[Any], Any]
    weighted: Callable[[Any], Any] = lambda batch: batch


OpenFeed = Callable[[Any, Indexed | None], Any]
"""Takes Keras's dataset, and returns what Keras is to iterate over in its place."""


def _indexed(adapter: Any) -> Indexed | None:
    """Batches that other processes make are left to Keras."""
    if isinstance(adapter, ArrayDataAdapter):
        return _arrays(adapter) if keras_internals.is_on_jax() or _has_no_seed(adapter) else None
    if (data := getattr(adapter, "py_dataset", None)) is None or data.use_multiprocessing:
        return None
    adapter.enqueuer = None

    def order() -> Sequence[int]:
        if data.num_batches is None or not adapter.shuffle:
            return range(sys.maxsize if data.num_batches is None else data.num_batches)
        draws = random.Random(adapter._epoch) if _SHUFFLES_BY_EPOCH else random
        draws.shuffle(numbers := list(range(data.num_batches)))
        return numbers

    fetch = lambda number: adapter._standardize_batch(data[number])  # noqa: E731
    return Indexed(data, data.workers, adapter._output_signature, order, fetch)


def has_global_seed() -> bool:
    return bool(tf.compat.v1.get_seed(0)[0] != _NO_GLOBAL_SEED)


def _has_no_seed(adapter: Any) -> bool:
    """Tell whether each worker would shuffle dense arrays in its own way, so that any will do."""
    if _SHUFFLES_BY_EPOCH or not adapter._shuffle or has_global_seed():
        return False
    specs = tf.nest.flatten(adapter.get_tf_dataset().element_spec)
    return not any(isinstance(x, tf.SparseTensorSpec | tf.RaggedTensorSpec) for x in specs)


def _arrays(adapter: Any) -> Indexed:
    """They are shuffled with NumPy, as on JAX. The order has each batch's rows, padded with -1."""
    count, size, total = adapter._size, adapter._batch_size, adapter._num_samples
    inputs = array_slicing.convert_to_sliceable(adapter._inputs, target_backend="numpy")

    def permutation(length: int, batch: int = 0) -> Any:
        draws = np.random.default_rng(adapter._epoch + batch) if _SHUFFLES_BY_EPOCH else np.random
        return draws.permutation(length)

    def order() -> Any:
        is_whole = adapter._shuffle and adapter._shuffle != "batch"
        rows = permutation(total) if is_whole else np.arange(total)
        for batch in range(count) if adapter._shuffle == "batch" else ():
            own = rows[batch * size : (batch + 1) * size]
            own[:] = own[permutation(len(own), batch)]
        return np.pad(rows, (0, count * size - total), constant_values=-1).reshape(count, size)

    def fetch(rows: Any) -> Any:
        cut = lambda each: each.convert_to_numpy(each[rows[rows >= 0]])  # noqa: E731
        return keras.tree.lists_to_tuples(keras.tree.map_structure(cut, inputs, none_is_leaf=False))

    return Indexed(None, 1, adapter.get_tf_dataset().element_spec, order, fetch)


def jax_test_function(model: Any, test: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """On JAX, `evaluate` takes the values out of the variables, and `test` needs them there."""
    groups = dict.fromkeys(
        ["trainable_variables", "non_trainable_variables", "metrics_variables"], True
    )

    def run(state: Any, iterator: Any) -> Any:
        model._jax_state, model._jax_state_synced = dict(zip(groups, state, strict=True)), False
        model.state_sync()
        return test(iterator), model._get_jax_state(**groups)

    return run


def feed_into(iterator: Any, open_feed: OpenFeed) -> Any:
    """Let one of Keras 3's epoch iterators read from a feed, and return that."""
    feed = open_feed(iterator._distributed_dataset, _indexed(iterator.data_adapter))
    iterator._distributed_dataset = feed
    return feed


def feed_into_handler(handler: Any, settings: dict[str, Any], open_feed: OpenFeed) -> Any:
    """Do the same for Keras 2, which also asks its dataset for the length in each epoch."""
    adapter, dataset, indexed = handler._adapter, handler._dataset, None
    if hasattr(adapter, "_keras_sequence") and not settings.get("use_multiprocessing"):
        data, weights = adapter._keras_sequence, settings.get("class_weight")
        module = sys.modules[type(handler).__module__]

        def order() -> Sequence[int]:
            if not adapter._shuffle_sequence:
                return range(len(data))
            random.shuffle(numbers := list(range(len(data))))
            return numbers

        def weighted(batch: Any) -> Any:
            return module._make_class_weight_map_fn(weights)(*batch) if weights else batch

        fetch = lambda number: adapter._standardize_batch(data[number])  # noqa: E731
        signature = adapter.get_dataset().element_spec
        indexed = Indexed(data, settings.get("workers", 1), signature, order, fetch, weighted)
    infer = handler._infer_steps
    handler._infer_steps = lambda steps, _: infer(steps, dataset)
    handler._dataset = open_feed(dataset, indexed)
    return handler._dataset


@contextlib.contextmanager
def feeding(library: Any, open_feed: OpenFeed) -> Iterator[None]:
    """Let the iterator that `evaluate` makes for itself read from a feed."""

    def make(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = own(*args, **kwargs)
        if library is keras:
            feed_into(args[0], open_feed)
        else:
            feed_into_handler(made, kwargs, open_feed)
        return made

    if library is keras:
        patch = wrapping(TFEpochIterator, "__init__", make)
    else:
        patch = wrapping(sys.modules[_ADAPTERS], "get_data_handler", make)
    with patch:
        yield


class FitData:
    """Keras's own iterators over the arguments of `fit`, so that the batches are just the same."""

    validation_feed: Any = None
    """It is opened by the first validation."""

    def __init__(self, model: Any, given: dict[str, Any], open_feed: OpenFeed) -> None:
        model._assert_compile_called("fit")
        self._model, self._given, self._open_feed = model, given, open_feed
        self.epochs = min(given["epochs"], config.max_epochs() or given["epochs"])
        if self.epochs < given["epochs"]:
            warnings.warn(f"Limiting epochs to {self.epochs}", stacklevel=1)
        training = self._split(array_slicing.train_validation_split, keras)
        self._iterator = self._iterator_for(
            training,
            given["batch_size"],
            given["steps_per_epoch"],
            given["shuffle"],
            given["class_weight"],
        )
        model._eval_epoch_iterator = None
        model._maybe_symbolic_build(iterator=self._iterator)
        self._iterator.reset()
        self.feed = feed_into(self._iterator, open_feed)
        self.steps: int | None = self._iterator.num_batches

    def _split(self, split: Callable[..., Any], library: Any) -> dict[str, Any]:
        given, names = self._given, ("x", "y", "sample_weight")
        training, held_out = tuple(given[name] for name in names), given["validation_data"]
        if given["validation_split"] and held_out is None:
            training, held_out = split(training, validation_split=given["validation_split"])
        self._validation: dict[str, Any] = {}
        if held_out is not None and (library is keras or held_out):
            self._validation = dict(
                zip(names, library.utils.unpack_x_y_sample_weight(held_out), strict=True)
            )
            self._validation["batch_size"] = given["validation_batch_size"] or given["batch_size"]
        return dict(zip(names, training, strict=True))

    def _iterator_for(
        self,
        data: dict[str, Any],
        size: Any,
        steps: Any,
        shuffle: Any = False,
        class_weight: Any = None,
    ) -> Any:
        return TFEpochIterator(
            **data | {"batch_size": size},
            steps_per_epoch=steps,
            shuffle=shuffle,
            class_weight=class_weight,
            distribute_strategy=getattr(
                self._model, "distribute_strategy", tf.distribute.get_strategy()
            ),
            steps_per_execution=self._model.steps_per_execution,
        )

    def counters(self) -> list[int | None]:
        """Return what Keras has counted, for `each_epoch` to go on from."""
        own = self._iterator
        return [own._steps_seen, own._num_batches, getattr(own.data_adapter, "_epoch", 0)]

    def each_epoch(self, start: Bookmark | None = None) -> Epochs:
        first = self._model._initial_epoch or self._given["initial_epoch"]
        for epoch in range(start.epoch if start else first, self.epochs):
            own = self._iterator
            if start and epoch == start.epoch:
                seen, own._num_batches, own.data_adapter._epoch = start.counters
                own._current_iterator, own.data_adapter._within_epoch = None, False
                passing = iter(own)._epoch_iterator
                next(itertools.islice(passing, start.calls - 1, None))
                own._steps_seen = seen
                yield epoch, self._executions(passing)
            else:
                yield epoch, self._executions(own)

    def _executions(self, passing: Any) -> Executions:
        own = self._iterator
        with own.catch_stop_iteration():
            for first, last, _ in passing:
                ends = [own.num_batches - first] if (own.num_batches or 0) > 0 else []
                ends += (
                    [own._num_batches - own._steps_seen + 1] if ends and own._num_batches else []
                )
                yield Execution(first, last + 1 - first, min(ends, default=None))

    def validates_after(self, epoch: int) -> bool:
        return bool(
            self._validation and self._model._should_eval(epoch, self._given["validation_freq"])
        )

    def validate(self, callback: Any) -> dict[str, Any]:
        """Call the model's own `evaluate`, as `fit` does."""
        model, steps = self._model, self._given["validation_steps"]
        listed = keras_internals.library_of(model).callbacks.CallbackList([callback], model=model)
        given = self._validation | self.open_validation() | {"steps": steps, "callbacks": listed}
        return dict(model.evaluate(**given, return_dict=True, _use_cached_eval_dataset=True))

    def open_validation(self) -> dict[str, Any]:
        """Return any further arguments of `evaluate`."""
        if not self.validation_feed:
            size, steps = self._validation["batch_size"], self._given["validation_steps"]
            self._validator = self._iterator_for(self._validation, size, steps)
            self.validation_feed = feed_into(self._validator, self._open_feed)
        self._model._eval_epoch_iterator = self._validator
        return {}

    def count_steps(self, steps: int) -> None:
        return

    def count_the_end_of_data(self, variables: list[tf.Variable]) -> None:
        return

    @property
    def feeds(self) -> list[Any]:
        return [each for each in (self.feed, self.validation_feed) if each]

    def close(self) -> None:
        self._model._eval_epoch_iterator = None


class Keras2FitData(FitData):
    def __init__(self, model: Any, given: dict[str, Any], open_feed: OpenFeed) -> None:
        self._open_feed = open_feed
        model._assert_compile_was_called()
        model._check_call_args("fit")
        self._model, self._given, self.epochs = model, given, given["epochs"]
        self._adapters = sys.modules[_ADAPTERS]
        self._queue = {
            name: given[name] for name in ("max_queue_size", "workers", "use_multiprocessing")
        }
        training = self._split(self._adapters.train_validation_split, sys.modules["tf_keras"])
        self._exits = contextlib.ExitStack()
        engine = sys.modules["tf_keras.src.engine.training_utils"]
        self._exits.enter_context(engine.RespectCompiledTrainableState(model))
        names = "batch_size steps_per_epoch initial_epoch epochs shuffle class_weight".split()  # noqa: SIM905
        self._handler, self.feed = self._handler_for(
            training | {name: given[name] for name in names}
        )
        self.steps = self._handler.inferred_steps
        model._train_counter.assign(0)

    def _handler_for(self, settings: dict[str, Any]) -> tuple[Any, Any]:
        own = {"model": self._model, "steps_per_execution": self._model._steps_per_execution}
        handler = self._adapters.get_data_handler(**settings, **self._queue, **own)
        return handler, feed_into_handler(handler, settings | self._queue, self._open_feed)

    def counters(self) -> list[int | None]:
        handler = self._handler
        return [handler._current_step + handler.step_increment + 1, handler._inferred_steps]

    def each_epoch(self, start: Bookmark | None = None) -> Epochs:
        handler = self._handler
        handler._initial_epoch = start.epoch if start else handler._initial_epoch
        for epoch, _ in handler.enumerate_epochs():
            if start and epoch == start.epoch:
                handler._initial_step, handler._inferred_steps = start.counters
            yield epoch, self._executions(handler)

    def _executions(self, passing: Any) -> Executions:
        with passing.catch_stop_iteration():
            for first in passing.steps():
                left = passing.inferred_steps and passing.inferred_steps - first
                yield Execution(first, passing.step_increment + 1, left)

    def open_validation(self) -> dict[str, Any]:
        if not self.validation_feed:
            steps = self._given["validation_steps"]
            settings = self._validation | {
                "steps_per_epoch": steps,
                "initial_epoch": 0,
                "epochs": 1,
            }
            self._validator, self.validation_feed = self._handler_for(settings)
        self._model._eval_data_handler = self._validator
        return self._queue

    def count_steps(self, steps: int) -> None:
        """TensorBoard's callback numbers a batch's summaries by this count."""
        self._model._train_counter.assign_add(steps)

    def count_the_end_of_data(self, variables: list[tf.Variable]) -> None:
        """Keras 2 finds that end by a step that fails, and its optimizers count that one too."""
        for variable in () if self._model.jit_compile else variables:
            if variable.name == "iteration:0":
                variable.assign_add(1)

    def close(self) -> None:
        self._model._eval_data_handler = None
        self._exits.close()
