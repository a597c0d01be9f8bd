"""Folds the workers' events into the run's status, and keeps the event log."""

import contextlib
import json
import time
from pathlib import Path

from tfx_convoy.agent.workers import Worker
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import ConvoyError, StoppedError
from tfx_convoy.run import events
from tfx_convoy.run.status import Restart, State, Status, WorkerStatus

_STATE_IN_PHASE: dict[events.Phase, State] = {
    "evaluating": "evaluating",
    "exporting": "exporting",
}
_ACTIVITY_IN_PHASE: dict[events.Phase, str] = {
    "training": "training",
    "saving": "saving",
    "evaluating": "evaluation",
    "exporting": "export",
    "done": "export",
}
# Of steps that no earlier attempt has reached. A fault that comes at one step never leaves so many.
_LASTING_SECONDS = 1.0


class StatusRecorder:
    def __init__(self, job: JobSpec, status: Status, event_log: str) -> None:
        self.status = status
        self._job = job
        self._event_log = Path(event_log)
        self._started = time.monotonic() - status.elapsed_seconds
        self._last_progress = time.monotonic()
        self._steady_examples = 0.0
        self._steady_seconds = 0.0
        self._warm = False
        self._has_restored = False
        self._highest_step = self._step_to_pass = 0
        self._furthest, self._new_seconds = 0, 0.0
        unrecovered = status.restart_log and status.restart_log[-1].recovery_seconds is None
        self._activity, self._since = "recovery" if unrecovered else "start-up", time.monotonic()

    @property
    def saved_step(self) -> int:
        return self.status.saved[-1].step if self.status.saved else 0

    @property
    def seconds_between_faults(self) -> float | None:
        restarts = self.status.restarts
        return self.status.elapsed_seconds / restarts if restarts else None

    def snapshot(self) -> Status:
        self.status.elapsed_seconds = time.monotonic() - self._started
        self._turn_to(self._activity)
        self.status.updated_at = time.time()
        return self.status.model_copy(deep=True)

    def begin_attempt(self, workers: list[Worker]) -> None:
        self._warm = False
        if len(self.status.rank_seconds) != len(workers):
            self.status.rank_seconds = [events.StepSeconds() for _ in workers]
        self._furthest, self._new_seconds = max(self._furthest, self.status.step), 0.0
        self.status.workers = [
            WorkerStatus(rank=w.rank, pid=w.pid, host=w.host, batch_size=None, phase=w.phase)
            for w in workers
        ]
        self._share_out(self._job.global_batch_size or self.status.global_batch_size or 0)
        self._log({"kind": "attempt", "pids": [worker.pid for worker in workers]})

    def update_workers(self, workers: list[Worker]) -> None:
        for shown, worker in zip(self.status.workers, workers, strict=True):
            shown.pid, shown.exit_code = worker.pid, worker.exit_code

    def record(self, rank: int, event: events.Event) -> None:
        status = self.status
        match event:
            case events.Heartbeat():
                return
            case events.PhaseChanged(phase=phase):
                status.workers[rank].phase = phase
                if rank == 0:
                    self._turn_to(_ACTIVITY_IN_PHASE.get(phase) or self._activity_between(phase))
                if rank == 0 and phase == "running":
                    self._program_runs()
                elif rank == 0 and phase in _STATE_IN_PHASE:
                    self._recovered()
                    status.state = _STATE_IN_PHASE[phase]
            case events.Timed(spent=spent):
                sums = {name: old + getattr(spent, name) for name, old in status.rank_seconds[rank]}
                status.rank_seconds[rank] = events.StepSeconds(**sums)
                return
            case events.Placed(placement=placement):
                status.placement = placement
            case events.Packed():
                status.faults_in_a_row = 0
            case events.Restored():
                self._restored(event)
            case events.Progress():
                self._progressed(event)
            case events.OwnLoop():
                status.loop = "own"
                self._program_runs()
            case events.Saved(kept=kept):
                status.saved = kept
                if event.step > self._step_to_pass:
                    status.faults_in_a_row = 0
            case events.SetAside():  # Or a fit that never resumes could be restarted for ever.
                status.saved, self._step_to_pass = [], self._highest_step
            case events.Evaluated(metrics=metrics):
                status.metrics = metrics
            case events.Measured(metrics=metrics):
                status.training_metrics = metrics
            case events.Notice(text=text):
                self.notice(text)
        self._log({"rank": rank, **event.model_dump(mode="json")})

    def notice(self, text: str) -> None:
        if text not in self.status.notices:
            self.status.notices.append(text)

    def restart(self, cause: str) -> None:
        self.status.restart_log.append(Restart(cause=cause, step=self.status.step))
        self.status.state = "recovering"
        self._turn_to("recovery")
        if not self.status.counts_steps:  # It reports no progress, and so has worked until now.
            self._last_progress = time.monotonic()
        self._log({"kind": "restart", "cause": cause})

    def end_with(self, error: ConvoyError) -> None:
        self.status.state = "stopped" if isinstance(error, StoppedError) else "failed"
        self.status.failure = events.Failure.of(error)

    def _turn_to(self, activity: str) -> None:
        now, seconds = time.monotonic(), self.status.seconds
        seconds[self._activity] = seconds.get(self._activity, 0) + now - self._since
        self._activity, self._since = activity, now

    def _activity_between(self, phase: events.Phase) -> str:
        """Once a module has trained, it builds only to evaluate. A program may for any fit."""
        is_building = phase in ("building", "compiling", "restoring")
        if not self._warm:
            return "start-up" if is_building and self._activity == "outside fit" else self._activity
        if is_building:
            is_module = self.status.loop == "model_fn"
            return "evaluation" if is_module or self._activity == "evaluation" else "start-up"
        return "callbacks" if phase == "callbacks" else self._activity

    def _program_runs(self) -> None:
        """One whose fit is driven has recovered only when it is back at its step."""
        if self._warm or not self.status.counts_steps:
            self._recovered()
            self._turn_to("training" if self.status.loop == "own" else "outside fit")
            self.status.state = "training"

    def _restored(self, event: events.Restored) -> None:
        status = self.status
        if event.step and not self._has_restored:
            self.notice(f"Resuming from step {event.step}.")
        self._has_restored = True
        status.loop = status.loop or "fit"
        lost_steps = max(0, status.step - event.step)
        if status.examples_per_second:
            lost_examples = lost_steps * (status.global_batch_size or 0)
            seconds = lost_examples / status.examples_per_second
            status.lost_seconds += seconds
            status.seconds["redone steps"] = status.seconds.get("redone steps", 0) + seconds
        for restart in status.restart_log:
            if restart.resumed_step is None:
                # A fault during a recovery loses nothing more than the fault before it.
                restart.resumed_step, restart.lost_steps, lost_steps = event.step, lost_steps, 0
        status.step, status.total_steps, status.saved = event.step, event.last_step, event.kept

    def _progressed(self, event: events.Progress) -> None:
        self._recovered()
        status = self.status
        status.state, status.step, status.loss = "training", event.step, event.loss
        self._highest_step = max(self._highest_step, event.step)
        if event.batch_size:
            status.total_steps = event.last_step
            status.global_batch_size = max(status.global_batch_size or 0, round(event.batch_size))
            self._share_out(status.global_batch_size)
        if self._warm and event.step > self._furthest and self._job.checkpoints.in_memory:
            self._new_seconds += event.seconds
            if self._new_seconds > _LASTING_SECONDS:
                status.faults_in_a_row = 0
        if self._warm:
            size = event.batch_size or self._job.training.global_batch_size
            self._steady_examples += event.steps * size
            self._steady_seconds += event.seconds
            status.examples_per_second = self._steady_examples / self._steady_seconds
        self._warm = True  # An attempt's first call includes compilation.

    def _share_out(self, rows: int) -> None:
        distribution, shown = self._job.distribution, self.status.workers
        count = distribution.workers if self._job.has_external_ranks else len(shown)
        placement = Placement(workers=count, shards=distribution.shards)
        slots = placement.slots(rows)
        for worker in shown:
            own = placement.replicas_of(worker.rank)
            worker.batch_size = slots[own[-1]].stop - slots[own[0]].start or None

    def _recovered(self) -> None:
        now = time.monotonic()
        log = self.status.restart_log
        if log and log[-1].recovery_seconds is None:
            log[-1].recovery_seconds = now - self._last_progress
            self.status.lost_seconds += now - self._last_progress
        self._last_progress = now

    def _log(self, fields: dict[str, object]) -> None:
        # A log that cannot be written must not hide the error that names the full disk.
        with contextlib.suppress(OSError):
            self._event_log.parent.mkdir(parents=True, exist_ok=True)
            with self._event_log.open("a") as log:
                print(json.dumps({"time": time.time(), **fields}), file=log)
