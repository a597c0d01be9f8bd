"""Runs the model's own `evaluate` on a feed, with each batch shared out among the workers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tfx_convoy.training import keras_internals
from tfx_convoy.training.fit_internals import FitData, jax_test_function
from tfx_convoy.training.frontends.program.runners.cache import Runners
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.feed import Feed
from tfx_convoy.training.loop.hooks import TEST_HOOKS, Hooks
from tfx_convoy.training.model.callbacks import TEST_BATCH_HOOKS
from tfx_convoy.training.patching import replacing


class TestFunction:
    """Stands in for Keras's. Where no hook watches, one call does the work of several."""

    def __init__(
        self, session: Session, model: Any, steps: int | None, *, is_watched: bool
    ) -> None:
        model.make_test_function()
        self._session, self._model, self._stock = session, model, model.test_function
        self._is_watched, self._left = is_watched, steps if steps and steps > 0 else None
        self._ahead, self._logs = 0, dict[str, Any]()

    def __call__(self, feed: Feed) -> dict[str, Any]:
        wanted = int(self._model.steps_per_execution or 1)
        feed.has_batch_hooks = self._is_watched
        while self._ahead < wanted and (batches := feed.peek(wanted - self._ahead, self._left)):
            steps = min(batches.left, wanted - self._ahead) if self._is_watched else batches.left
            steps = self._test(feed, batches, steps)
            feed.advance(steps)
            self._ahead, self._left = self._ahead + steps, self._left and self._left - steps
        if not self._ahead:
            raise StopIteration
        self._ahead = max(0, self._ahead - wanted)
        return self._logs

    def _test(self, feed: Feed, batches: Any, steps: int) -> int:
        session, model = self._session, self._model
        if not feed.index:  # The metrics have just been reset.
            session.devices.refresh()
        with feed.between_reads():
            runner = Runners.of(model).get(session, model, batches, "test_step", self._stock)
        ran = runner.run(feed, batches, steps)
        session.agent.enter("evaluating")
        self._logs = ran.logs
        return ran.steps


class Validation:
    """That of a `fit`."""

    def __init__(self, session: Session, data: FitData, hooks: Hooks, steps: int | None) -> None:
        self._session, self._data, self._hooks, self._steps = session, data, hooks, steps
        self._model = hooks.state.model
        self._stock = keras_internals.library_of(self._model).callbacks

    def run_after(self, epoch: int) -> dict[str, Any]:
        """Return the logs that it adds to the epoch's, if it is due."""
        if not self._data.validates_after(epoch):
            return {}
        forwarder = self._stock.Callback()
        vars(forwarder).update({hook: functools.partial(self._on, hook) for hook in TEST_HOOKS})
        is_watched = self._hooks.uses(*TEST_BATCH_HOOKS)
        test = TestFunction(self._session, self._model, self._steps, is_watched=is_watched)
        with self._testing_by(test):
            return {f"val_{name}": value for name, value in self._data.validate(forwarder).items()}

    def pass_over(self, epoch: int) -> None:
        """Only read its data, which leaves a shuffle or a generator as a validation would."""

        def read(feed: Feed) -> dict[str, Any]:
            for _ in range(int(self._model.steps_per_execution or 1)):
                if not feed.peek(1, self._steps and self._steps - feed.index):
                    raise StopIteration
                feed.advance(1)
            return {}

        if self._data.validates_after(epoch):
            self._model.make_test_function()
            with self._testing_by(read):
                self._data.validate(self._stock.Callback())

    def _testing_by(self, test: Callable[[Feed], dict[str, Any]]) -> AbstractContextManager[None]:
        adapted = jax_test_function(self._model, test) if keras_internals.is_on_jax() else test
        return replacing(self._model, "test_function", adapted)

    def _on(self, hook: str, *arguments: Any, logs: Any = None) -> None:
        numbers = [each for each in arguments if isinstance(each, int)]
        logs = next((each for each in arguments if isinstance(each, dict)), logs)
        if self._hooks.uses(hook):
            self._hooks.call(hook, *numbers, logs or {})
        self._session.agent.enter("evaluating")
