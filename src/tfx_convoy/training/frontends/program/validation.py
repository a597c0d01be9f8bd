"""A fit's validation: the model's own `evaluate`, with each batch shared out among the workers."""

import functools
from typing import Any

from tfx_convoy.training import keras_internals
from tfx_convoy.training.fit_internals import FitData
from tfx_convoy.training.frontends.program.runner import Runners
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.inputs.batches import Batches, Wishes
from tfx_convoy.training.loop.hooks import TEST_HOOKS, Hooks
from tfx_convoy.training.patching import replacing


class Validation:
    def __init__(self, session: Session, data: FitData, hooks: Hooks) -> None:
        self.batches = Batches(session.workers, session.agent)
        self._session, self._data, self._hooks = session, data, hooks
        self._model = hooks.state.model
        self._stock = keras_internals.library_of(self._model).callbacks

    def run_after(self, epoch: int) -> dict[str, Any]:
        """Return the logs that it adds to the epoch's, if it is due."""
        if not self._data.validates_after(epoch):
            return {}
        forwarder = self._stock.Callback()
        vars(forwarder).update({hook: functools.partial(self._on, hook) for hook in TEST_HOOKS})
        self._model.make_test_function()
        with replacing(
            self._model, "test_function", functools.partial(self._test, self._model.test_function)
        ):
            return {f"val_{name}": value for name, value in self._data.validate(forwarder).items()}

    def pass_over(self, epoch: int) -> None:
        """Only read its data, which leaves a shuffle or a generator as a validation would."""

        def read(iterator: Any) -> dict[str, Any]:
            for _ in range(int(self._model.steps_per_execution or 1)):
                with self._session.agent.reading():
                    next(iterator)
            return {}

        if self._data.validates_after(epoch):
            with replacing(self._model, "test_function", read):
                self._data.validate(self._stock.Callback())

    def _on(self, hook: str, *arguments: Any, logs: Any = None) -> None:
        numbers = [each for each in arguments if isinstance(each, int)]
        logs = next((each for each in arguments if isinstance(each, dict)), logs)
        if self._hooks.uses(hook):
            self._hooks.call(hook, *numbers, logs or {})
        if numbers == [0] and hook == "on_test_batch_begin":
            self._hooks.push_state()  # The metrics have just been reset.
        self._session.agent.enter("evaluating")

    def _test(self, stock: Any, iterator: Any) -> dict[str, Any]:
        logs, model = None, self._model
        for _ in range(int(model.steps_per_execution or 1)):
            if batch := self.batches.next(iterator, Wishes())[0]:
                runner = Runners.of(model).get(self._session, model, batch, "test_step", stock)
                logs = runner.run(batch, iterator, 1).logs
        if logs is None:
            raise StopIteration
        return logs
