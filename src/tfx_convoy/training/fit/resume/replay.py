"""A resume, from the restore at a fit's first batch until its loop is back at the saved position.

Meanwhile the loop reads its data with no step and no hook, which leaves any data as it was.
"""

from collections.abc import Callable
from typing import Any

from tfx_convoy.training.checkpoint.restore import restore_newest_good
from tfx_convoy.training.fit.resume.fingerprint import STEP, Parts, differing
from tfx_convoy.training.fit.resume.records import Records
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.hooks import Hooks
from tfx_convoy.training.model import plain_data


class AnotherFitError(Exception):
    """The checkpoint is that of another fit. The argument lists the parts that differ."""


class Replay:
    def __init__(
        self,
        session: Session,
        records: Records,
        hooks: Hooks,
        fingerprint: Parts,
        step_digest: Callable[[], str],
    ) -> None:
        def prepare(encoded: plain_data.Encoded) -> None:
            saved = plain_data.decode(encoded)
            if not (others := differing(saved["fingerprint"], fingerprint)):
                hooks.repeat_changes(saved["changes"])
                others = differing(saved["fingerprint"], {STEP: step_digest()})
            if others:
                raise AnotherFitError(others)
            session.agent.enter("restoring")

        self._agent = session.agent
        self._state, model = hooks.state, hooks.state.model
        session.agent.enter("restoring")
        self.checkpoint, encoded = restore_newest_good(
            self._state,
            session.workers,
            session.run,
            records.candidates,
            session.agent.notice,
            prepare,
            memory=session.memory,
            through_chief=session.job.reads_through_chief,
        )
        self.saved: dict[str, Any] = plain_data.decode(encoded)
        # On its way the loop resets the metrics, and may overwrite the weights with their average.
        self._values = [variable.value.read_value() for variable in self._state.variables]
        self._test_function, model.test_function = model.test_function, self._pass_over

    def has_reached(self, epoch: int, calls: int | None = None) -> bool:
        """Without `calls`, the end of that epoch."""
        return bool(
            epoch >= self.saved["epoch"] and (calls is None or calls >= self.saved["calls"])
        )

    def end(self) -> None:
        model, saved = self._state.model, self.saved
        for variable, value in zip(self._state.variables, self._values, strict=True):
            variable.assign(value)
        model.history.epoch, model.history.history = saved["epochs"], saved["history"]
        model.stop_training, model.test_function = saved["stop"], self._test_function

    def _pass_over(self, iterator: Any) -> dict[str, Any]:
        for _ in range(int(self._state.model.steps_per_execution)):
            with self._agent.reading():
                next(iterator)
        return {}
