"""Tells the agent how a `fit` is getting on, a few times a second."""

import math
import time
from typing import Any

from tfx_convoy.run import events
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.fit.batches import Batch
from tfx_convoy.training.fit.session import Session
from tfx_convoy.training.fit.steps import Stepped
from tfx_convoy.training.split.tracing import loss_in, numbers_in
from tfx_convoy.training.step.evaluation import plain
from tfx_convoy.training.step.state import as_logs

_REPORT_SECONDS = 0.2


class Progress:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._logs: dict[str, Any] = {}
        self._is_warm = False
        self._clear()

    def _clear(self) -> None:
        self._steps = self._rows = 0
        self._spent = events.StepSeconds()
        self._due_at = time.monotonic() + _REPORT_SECONDS

    def restart_clock(self) -> None:
        if self._session.monitor:
            self._session.monitor.restart_clock()

    def before_step(self) -> None:
        if monitor := self._session.monitor:
            monitor.profiler.before(self._session.step)

    def audit(self, batch: Batch, epoch: int) -> None:
        session, log = self._session, self._session.audit
        if log and log.steps[0] <= session.step <= log.steps[1]:
            ids, name = batch.row_checksums(), f"fit {session.fits + 1}, epoch {epoch + 1}"
            slots = session.devices.placement.slots(len(ids))
            for replica in session.devices.own_replicas:
                log.note(session.step, replica, ids[slots[replica]], name)

    def after_step(self, stepped: Stepped, waited: float, seconds: float) -> None:
        self._logs, self._steps, self._rows = (
            stepped.logs,
            self._steps + 1,
            self._rows + stepped.rows,
        )
        if monitor := self._session.monitor:
            monitor.profiler.after(self._session.step)
        if stepped.is_first:
            self.restart_clock()
        else:
            self._spent.input += waited
            self._spent.exchange += stepped.exchange_seconds
            self._spent.compute += max(0, seconds - stepped.exchange_seconds)
        if not self._is_warm or time.monotonic() > self._due_at:
            self._is_warm = True
            self.report()

    def report(self) -> None:
        session = self._session
        if self._steps:
            session.agent.send(events.Timed(spent=self._spent))
        if self._steps and session.monitor:
            loss, size = float(loss_in(self._logs)), self._rows / self._steps
            session.monitor.trained(session.step, self._steps, loss, lambda _: None, size)
            if not math.isfinite(loss):
                session.agent.notice(
                    f"{WARNING}The loss has become NaN or infinite. As under plain Keras, the "
                    "program goes on, unless it has a TerminateOnNaN callback."
                )
        self._clear()

    def end_epoch(self, logs: dict[str, Any]) -> None:
        session, (training, validation) = self._session, parted(logs)
        if session.monitor:
            session.monitor.measured(session.step, training)
            if validation:
                session.monitor.evaluated(session.step, validation)


def parted(logs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An epoch's metrics of training, and those of validation."""
    metrics = {name: plain(value) for name, value in as_logs(numbers_in(logs)).items()}
    validation = {name[4:]: value for name, value in metrics.items() if name.startswith("val_")}
    return {name: v for name, v in metrics.items() if not name.startswith("val_")}, validation
