"""The private parts of `fit` in Keras 3 and Keras 2. test_as_when_run_alone.py pins each."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.backend import config
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_slicing

from tfx_convoy.training import keras_internals


class Execution(NamedTuple):
    """Keras would make one call of its train function here."""

    batch: int
    steps: int
    iterator: Any
    steps_left: int | None
    """How many this iterator is asked for in this epoch from here on, if that is known."""


Executions = Generator[Execution, None, None]
"""Throw OutOfRangeError into it when the data has ended."""


class FitData:
    """Keras's own iterators over the arguments of `fit`, so that the batches are just the same."""

    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        model._assert_compile_called("fit")
        self._model, self._given = model, given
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
            distribute_strategy=self._model.distribute_strategy,
            steps_per_execution=self._model.steps_per_execution,
        )

    def each_epoch(self) -> Generator[tuple[int, Executions], None, None]:
        for epoch in range(self._model._initial_epoch or self._given["initial_epoch"], self.epochs):
            yield epoch, self._executions()

    def _executions(self) -> Executions:
        own = self._iterator
        with own.catch_stop_iteration():
            for first, last, iterator in own:
                ends = [own.num_batches - first] if (own.num_batches or 0) > 0 else []
                ends += (
                    [own._num_batches - own._steps_seen + 1] if ends and own._num_batches else []
                )
                yield Execution(first, last + 1 - first, iterator, min(ends, default=None))

    def validates_after(self, epoch: int) -> bool:
        return bool(
            self._validation and self._model._should_eval(epoch, self._given["validation_freq"])
        )

    def validate(self, callback: Any) -> dict[str, Any]:
        """Call the model's own `evaluate`, as `fit` does."""
        model, steps = self._model, self._given["validation_steps"]
        listed = keras_internals.library_of(model).callbacks.CallbackList([callback], model=model)
        given = (
            self._validation | self._cache_validation(steps) | {"steps": steps, "callbacks": listed}
        )
        return dict(model.evaluate(**given, return_dict=True, _use_cached_eval_dataset=True))

    def _cache_validation(self, steps: Any) -> dict[str, Any]:
        """Return any further arguments of `evaluate`."""
        if getattr(self._model, "_eval_epoch_iterator", None) is None:
            size = self._validation["batch_size"]
            self._model._eval_epoch_iterator = self._iterator_for(self._validation, size, steps)
        return {}

    def count_steps(self, steps: int) -> None:
        return

    def count_the_end_of_data(self, variables: list[tf.Variable]) -> None:
        return

    def close(self) -> None:
        self._model._eval_epoch_iterator = None


class Keras2FitData(FitData):
    def __init__(self, model: Any, given: dict[str, Any]) -> None:
        model._assert_compile_was_called()
        model._check_call_args("fit")
        self._model, self._given, self.epochs = model, given, given["epochs"]
        self._adapters = sys.modules["tf_keras.src.engine.data_adapter"]
        self._queue = {
            name: given[name] for name in ("max_queue_size", "workers", "use_multiprocessing")
        }
        training = self._split(self._adapters.train_validation_split, sys.modules["tf_keras"])
        self._exits = contextlib.ExitStack()
        engine = sys.modules["tf_keras.src.engine.training_utils"]
        self._exits.enter_context(engine.RespectCompiledTrainableState(model))
        names = "batch_size steps_per_epoch initial_epoch epochs shuffle class_weight".split()  # noqa: SIM905
        self._handler = self._handler_for(training | {name: given[name] for name in names})
        self.steps = self._handler.inferred_steps
        model._train_counter.assign(0)

    def _handler_for(self, settings: dict[str, Any]) -> Any:
        own = {"model": self._model, "steps_per_execution": self._model._steps_per_execution}
        return self._adapters.get_data_handler(**settings, **self._queue, **own)

    def each_epoch(self) -> Generator[tuple[int, Executions], None, None]:
        for epoch, iterator in self._handler.enumerate_epochs():
            yield epoch, self._executions_of(iterator)

    def _executions_of(self, iterator: Any) -> Executions:
        handler = self._handler
        with handler.catch_stop_iteration():
            for first in handler.steps():
                left = handler.inferred_steps and handler.inferred_steps - first
                yield Execution(first, handler.step_increment + 1, iterator, left)

    def _cache_validation(self, steps: Any) -> dict[str, Any]:
        if getattr(self._model, "_eval_data_handler", None) is None:
            settings = self._validation | {
                "steps_per_epoch": steps,
                "initial_epoch": 0,
                "epochs": 1,
            }
            self._model._eval_data_handler = self._handler_for(settings)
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
