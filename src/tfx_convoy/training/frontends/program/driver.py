"""Runs a script or a `run_fn` on one worker, and takes over each `fit` that it calls."""

import contextlib
import inspect
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import wrapt
from numpy.typing import NDArray

from tfx_convoy.config.options import Checkpoints
from tfx_convoy.errors import InputError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Result
from tfx_convoy.run.status import WARNING
from tfx_convoy.training import function_internals, keras_internals
from tfx_convoy.training.collectives import mpi
from tfx_convoy.training.export.programs import servable_exports
from tfx_convoy.training.frontends.program import backend, evaluation, seeding
from tfx_convoy.training.frontends.program.session import Session
from tfx_convoy.training.frontends.program.stand_ins import meshes, strategies, tpus
from tfx_convoy.training.frontends.program.task import FitTask
from tfx_convoy.training.patching import wrapping
from tfx_convoy.training.process import cluster, hardware
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.joining import join

_END, _FIT = 0, 1
"""A worker says one of these when it meets the others, or a greater number for what it infers."""


def run_program(
    assignment: Assignment,
    agent: AgentClient,
    module: ModuleType,
    program: Callable[[], None],
    unused_settings: list[str],
) -> Result:
    job = assignment.job
    is_driven = job.distribution.share_fit and not assignment.has_own_strategy
    settings: dict[str, Any] = {}
    if not is_driven:
        settings |= {"xla": not job.distribution.xla}
        settings |= {
            "checkpoints": job.checkpoints != Checkpoints(),
            "seed": bool(job.program.seed),
        }
        settings |= {"shards": job.distribution.shards, "compression": job.distribution.wire_type}
        settings |= {"shared_memory": not job.distribution.shared_memory, **dict(job.diagnostics)}
    if unused := unused_settings + [name for name, is_set in settings.items() if is_set]:
        agent.notice(
            f"The program decides for itself, so these have no effect: {', '.join(unused)}."
        )
    os.environ.pop("TF_CONFIG", None)
    result = Result(step=0, metrics={}, asked_for=rundir.asked_for(job), files={})
    with servable_exports(), backend.checking_choice(job.module.paths):
        if is_driven:
            session = _Driver(assignment, agent, module).run(program)
            result.step, result.metrics = session.step, session.metrics
        else:
            _leave_to_itself(assignment, agent, program)
    return result


def _leave_to_itself(
    assignment: Assignment, agent: AgentClient, program: Callable[[], None]
) -> None:
    job = assignment.job
    agent.placed(hardware.claim_devices(assignment, agent.notice))
    if job.distribution.chosen_strategy in ("multi-worker", "mpi"):
        cluster.set_tf_config(assignment)
    agent.catch_stop_signals()
    how = "distributes its own training" if assignment.has_own_strategy else "runs as it is"
    _tell_of_own_loop(agent, f"The program {how}", 1)
    agent.enter("running")
    joined: list[object] = []

    def join_workers(own: Callable[..., None], strategy: object, *args: Any, **kwargs: Any) -> None:
        own(strategy, *args, **kwargs)
        joined.append(strategy)

    with wrapping(tf.distribute.MultiWorkerMirroredStrategy, "__init__", join_workers):
        program()
    if not joined and job.distribution.workers > 1:
        _tell_of_own_loop(
            agent, "The program makes no MultiWorkerMirroredStrategy", job.distribution.workers
        )


def _tell_of_own_loop(agent: AgentClient, fact: str, repeating_workers: int) -> None:
    agent.send(events.OwnLoop())
    if repeating_workers > 1:
        agent.notice(
            f"{WARNING}{fact}, so each of the {repeating_workers} workers only repeats the same "
            "work, and the run cannot resume it. Train with Keras's fit, which takes a train_step "
            "of your own, or use one worker."
        )
    else:
        agent.notice(f"{fact}, so the run counts no steps, and resumes only what it saves itself.")


class _Driver:
    def __init__(self, assignment: Assignment, agent: AgentClient, module: ModuleType) -> None:
        agent.enter("joining")
        world = mpi.join(assignment) if assignment.job.distribution.strategy == "mpi" else None
        cores = len(os.sched_getaffinity(0))
        self._session = Session(assignment, agent, module, *join(assignment, agent, world), cores)
        self._patches = contextlib.ExitStack()
        self._is_in_fit = self._has_own_loop = False

    def run(self, program: Callable[[], None]) -> Session:
        session, patches = self._session, self._patches
        patches.enter_context(seeding.seeded(session.job.program.seed))
        patches.enter_context(strategies.installed(session))
        if keras_internals.is_on_jax():
            patches.enter_context(meshes.installed(session.agent.notice))
        if session.job.distribution.strategy == "tpu":
            patches.enter_context(tpus.installed(session.devices.placement))
        patches.enter_context(hardware.compiling_as_asked(session.job, session.devices.placement))
        patches.enter_context(session.saves.of_tensorflow())
        patches.enter_context(session.files.managing())
        patches.enter_context(session.folders.managing())
        patches.enter_context(session.datasets.recording())
        patches.enter_context(function_internals.noting_python_calls(session.agent.count_input))
        self._take_over(keras)
        wrapt.register_post_import_hook(self._take_over, "tf_keras")
        session.agent.enter("running")
        try:
            program()
        except Exception as error:
            # It may have missed a file that only the chief writes.
            if self._is_in_fit or session.is_chief or not session.fits or self._roll_call()[0]:
                raise
            traceback.print_exc()
            session.agent.notice(
                f"After the last fit, rank {session.workers.rank} raised {type(error).__name__}. "
                "Rank 0's results stand; tfx_convoy.is_chief() keeps the others from such code."
            )
            return session
        if self._roll_call()[0]:
            raise InputError(
                f"rank 0 calls fit where rank {session.workers.rank} has ended; "
                "call fit on every worker, also where tfx_convoy.is_chief() is false"
            )
        if session.fits:
            session.begin_counting()
        else:
            self._own_loop("calls no Keras fit", trains=False)
        return session

    def _roll_call(self, *, fits: bool = False) -> list[bool]:
        """Tell for each worker whether it has come to a fit, and not to its end."""
        while (errands := self._meet(_FIT if fits else _END)[:, 0]).max() > _FIT:
            pass  # Some evaluate or predict by themselves first.
        self._session.files.settle(self._session.workers)
        return [*map(bool, errands)]

    def _meet(self, errand: int, details: int = 0) -> NDArray[np.int64]:
        self._session.agent.enter("waiting")
        return self._session.workers.all_gather(np.array([errand, details]))

    def _is_called_by_all(self, place: int, details: int) -> bool:
        """The others wait while the chief infers on another line, since it may come here next."""
        while _FIT < (errands := self._meet(_FIT + 1 + place, details))[0, 0] != _FIT + 1 + place:
            pass
        self._session.agent.enter("running")
        return bool((errands == errands[0]).all())

    def _infer(self, method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """Run `evaluate` or `predict`. One that only some workers call is not shared out."""
        session, name = self._session, method.__name__
        is_main = threading.current_thread() is threading.main_thread()
        is_alone = session.workers.size == 1 and not (session.devices.mesh and name == "evaluate")
        is_alone |= keras_internals.is_on_jax()
        if self._is_in_fit or self._has_own_loop or not is_main or is_alone:
            return method(model, *args, **kwargs)
        call = inspect.signature(method).bind(model, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if evaluation.is_worth_sharing(name, model, given) and self._is_called_by_all(
            *evaluation.signature(session, name, model, given)
        ):
            with self._in_step(), evaluation.shared(session, name, model, given["steps"]):
                return method(model, *args, **kwargs)
        return method(model, *args, **kwargs)

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        """An error may leave the workers out of step, so the program must not catch it."""
        session = self._session
        self._is_in_fit = session.datasets.is_in_fit = True
        try:
            yield
        except Exception as error:
            session.fail(error)
        self._is_in_fit = session.datasets.is_in_fit = False
        session.agent.enter("running")

    def _take_over(self, library: ModuleType) -> None:
        self._patches.enter_context(wrapping(library.Model, "fit", self._fit))
        for name in ("evaluate", "predict"):
            self._patches.enter_context(wrapping(library.Model, name, self._infer))
        self._patches.enter_context(self._session.saves.of_keras(library))
        for kind, name in keras_internals.update_methods(library):
            self._patches.enter_context(wrapping(kind, name, self._update))

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_in_fit:
            self._own_loop("trains in a loop of its own")
        return update(*args, **kwargs)

    def _own_loop(self, fact: str, *, trains: bool = True) -> None:
        session = self._session
        if session.devices.mesh and trains:
            session.fail(session.off_the_mesh(fact))
        if session.is_chief and not self._has_own_loop:
            _tell_of_own_loop(session.agent, f"The program {fact}", session.workers.size)
        self._has_own_loop = True

    def _fit(self, fit: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if threading.current_thread() is not threading.main_thread():
            self._own_loop("calls fit on a thread of its own")
        elif getattr(model, "run_eagerly", False):
            self._own_loop("runs fit eagerly")
        elif not self._is_in_fit:  # as it is for a callback that trains a probe
            if not (roll := self._roll_call(fits=True))[0]:
                session.leave()  # the program is the chief's, which has ended
            if not all(roll):
                threading.Event().wait()  # until that worker's error ends the attempt
            with self._in_step():
                return FitTask(session, fit, model, args, kwargs).train()
        return fit(model, *args, **kwargs)
