"""Runs the trials of one round, several at once, and records how each ends."""

import concurrent.futures
import contextlib
import math
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator

from tfx_convoy.config.options import Packing, split_evenly
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import (
    ConvoyError,
    InputError,
    StoppedError,
    StorageError,
    SupersededError,
    listed,
)
from tfx_convoy.run.search import CACHE, SEARCH, Score, Search, Trial
from tfx_convoy.run.status import Status
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import wording
from tfx_convoy.supervisor.supervise import Supervision

_NO_FAULT_OF_THE_TRIAL = (StoppedError, StorageError, SupersededError)


def job_of(search: Search, trial: Trial) -> JobSpec:
    """Return the job for its next round. That is the same run made longer, so it resumes."""
    job = search.job.with_hyperparameters(trial.hyperparameters)
    changes: dict[str, object] = {
        "run_dir": f"{job.run_dir}/{trial.folder}",
        "epochs" if job.epochs else "steps": search.lengths[len(trial.scores)],
    }
    if job.recipe and not job.packing.cache_dir:
        changes["packing"] = Packing(**dict(job.packing) | {"cache_dir": f"{job.run_dir}/{CACHE}"})
    return job.model_copy(update=changes)


class TrialRunner:
    def __init__(self, search: Search, folder: Store, say: Callable[[str], None]) -> None:
        self._search = search
        self._concealed_job = search.job.concealed()
        self._folder = folder
        self._say = say
        self._recording = threading.Lock()
        self._running: dict[int, Supervision] = {}
        self._said: set[str] = set()
        self._is_stopping = False
        self._spare_cores: queue.SimpleQueue[list[int]] = queue.SimpleQueue()

    def on_signal(self, number: int) -> None:
        self._is_stopping = True
        for supervision in list(self._running.values()):
            supervision.on_signal(number)

    def save(self) -> None:
        stored = self._search.model_copy(update={"job": self._concealed_job})
        self._folder.write(SEARCH, stored.to_bytes())

    def run(self, trials: list[Trial]) -> None:
        for trial in self._search.trials:
            trial.is_due = trial in trials
        self.save()
        at_once, cores = self._search.tuning.parallel, sorted(os.sched_getaffinity(0))
        # The shares are the same in every round, since a result may depend on the thread count.
        for share in split_evenly(len(cores) - len(cores) % at_once, at_once):
            self._spare_cores.put(cores[share.start : share.stop] or cores)
        with concurrent.futures.ThreadPoolExecutor(at_once, "convoy_trial") as pool:
            futures = [pool.submit(self._run_one, trial) for trial in trials]
            for future in concurrent.futures.as_completed(futures):
                if future.exception() and not self._is_stopping:
                    self.on_signal(signal.SIGTERM)
        self._spare_cores = queue.SimpleQueue()
        for error in (future.exception() for future in futures):
            if error and not isinstance(error, StoppedError):
                raise error
        if self._is_stopping:
            raise StoppedError(
                f"stopped the search in {self._folder.root}. Run the same command again to resume."
            )

    def _run_one(self, trial: Trial) -> None:
        self._running[trial.number] = supervision = Supervision(job_of(self._search, trial))
        supervision.is_stopping |= self._is_stopping
        last = Status(total_steps=None)

        def show(status: Status) -> None:
            nonlocal last
            last = status
            # A cluster's news, such as how to start the nodes, comes before any worker does.
            is_waiting = supervision.job.cluster and not status.workers
            for text in status.notices if is_waiting else status.warnings:
                self._say_once(trial, text)

        try:
            with self._own_cores():
                supervision.run(show, lambda text: self._say_once(trial, text))
        except ConvoyError as error:
            has_begun = last.state == "failed" and last.workers
            if isinstance(error, _NO_FAULT_OF_THE_TRIAL) or not has_begun:
                raise
            self._record(trial, last, str(error))
        else:
            self._record(trial, last, None)
        finally:
            del self._running[trial.number]

    @contextlib.contextmanager
    def _own_cores(self) -> Iterator[None]:
        """Set cores aside for this thread, and so for the processes that it starts."""
        os.sched_setaffinity(0, cores := self._spare_cores.get())
        try:
            yield
        finally:
            self._spare_cores.put(cores)

    def _record(self, trial: Trial, status: Status, error: str | None) -> None:
        name = self._search.tuning.objective
        value = None if error else _objective_in(status, name)
        with self._recording:
            if value is None or not math.isfinite(value):
                trial.error = error or f"its {name} is not finite"
            else:
                trial.scores.append(Score(step=status.step, value=value))
                trial.metrics = status.metrics
            trial.is_due = False
            self.save()
            self._say(wording.trial_line(trial, name))

    def _say_once(self, trial: Trial, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(f"Trial {trial.number}: {text}")


def _objective_in(status: Status, objective: str) -> float | None:
    name = objective if objective in status.metrics else objective.removeprefix("val_")
    if name not in status.metrics:
        raise InputError(
            f"the objective is {objective}, but the evaluation has {listed(status.metrics)}; "
            "name one of those, or add it to the metrics in model.compile"
        )
    if isinstance(value := status.metrics[name], list):
        raise InputError(f"the objective {objective} has several values; name a metric with one")
    return value
