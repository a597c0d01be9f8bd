"""A search from its first trial to its best model. The same search again resumes."""

import json

from tfx_convoy import storage
from tfx_convoy.config.module_sources import ModuleSources
from tfx_convoy.config.run_fn import top_level_names
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.config.tuning import Tuning
from tfx_convoy.errors import ConvoyError, InputError, StoppedError, require_extra
from tfx_convoy.run import deletion, identity, rundir
from tfx_convoy.run.build import Build
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import BEST, SEARCH, TRIALS, Search, Trial, read_search
from tfx_convoy.storage import Store, lock
from tfx_convoy.supervisor import terminal, wording
from tfx_convoy.supervisor.supervise import catching_stop_signals
from tfx_convoy.tuning.trials import TrialRunner


def check_has_space(module: ModuleSources) -> None:
    if not {"hyperparameters_fn", "*"} & top_level_names(module):
        raise InputError(
            f"{module.folder}/{module.main} has no hyperparameters_fn(hp); declare the search "
            "space there. A tuner_fn runs in a pipeline, with a Tuner that is given no trials."
        )


def plan(job: JobSpec, tuning: Tuning) -> Search:
    """Return the search with its trials drawn. Nothing is written."""
    require_extra("tune", "keras_tuner", purpose="a search")
    check_has_space(job.module)
    if not job.eval_files:
        raise InputError("trials are compared by their evaluation; give --eval")
    if job.has_external_ranks:
        raise InputError("a search starts its trials by itself; run it without mpirun or srun")
    if job.run_fn and (tuning.rounds or 1) > 1:
        raise InputError("a run_fn cannot be made longer; leave out the rounds, or use a model_fn")
    full = job.epochs or job.steps
    lengths = tuning.lengths(full) if job.recipe and full else [full]

    from tfx_convoy.tuning import oracle, space

    with space.declared_by(job.module) as declare:
        trials = oracle.draw_trials(declare, tuning.trials, (job.recipe or job.program).seed)
    return Search(job=job, tuning=tuning, lengths=list(lengths), trials=trials)


def tune(job: JobSpec, tuning: Tuning) -> Search:
    """Return the finished search, or raise the `ConvoyError` that ended it."""
    planned, root, say = plan(job, tuning), job.run_dir, terminal.console().print
    _check_unused(Store(root))
    busy = InputError(f"another search is under way in {root}; wait for it, or stop it")
    with lock.locked(f"{root}/{storage.HIDDEN}/lock", root, busy) as folder:
        search = _resumed(folder, planned)
        say(wording.search_plan(search))
        if done := sum(bool(trial.scores or trial.error) for trial in search.trials):
            say(f"Resuming: {done} of them have a result already.")
        runner = TrialRunner(search, folder, say)
        try:
            with catching_stop_signals(runner.on_signal):
                _run_rounds(search, runner)
            _publish(_winner(search), folder)
            search.state = "finished"
        except ConvoyError as error:
            search.state = "stopped" if isinstance(error, StoppedError) else "failed"
            raise
        finally:
            runner.save()
    say(wording.search_summary(search))
    return search


def _run_rounds(search: Search, runner: TrialRunner) -> None:
    from tfx_convoy.tuning import oracle

    while due := oracle.due_trials(search):
        runner.run(due)


def _check_unused(folder: Store) -> None:
    if folder.is_local and folder.exists("") and not folder.is_folder(""):
        raise InputError(f"the run directory {folder.root} is a file; name a folder")
    replaced = {rundir.JOB, rundir.MODEL, rundir.KERAS_FILE, BEST, TRIALS}
    if not folder.exists(SEARCH) and (taken := replaced & {*folder.children("")}):
        raise InputError(
            f"{folder.root} is not a search's directory, and has a {min(taken)}; "
            "name a new or empty folder"
        )


def _resumed(folder: Store, planned: Search) -> Search:
    """A search that has no score yet has nothing to lose, and gives way to a changed one."""
    if not (before := read_search(folder)):
        return planned
    has_scores = any(trial.scores for trial in before.trials)
    changes = _differences(folder, before, planned)
    if changes and has_scores:
        raise InputError(
            "\n  ".join([f"{folder.root} holds a search that was made differently:", *changes])
            + "\nGo back to the earlier values, or use a new run directory."
        )
    for trial in before.trials if changes else ():
        if not folder.is_linked(trial.folder):
            deletion.delete_run(RunDirectory(folder.url(trial.folder)))
    if changes or all(trial.error for trial in before.trials):
        return planned
    return planned.model_copy(update={"trials": before.trials})


def _differences(folder: Store, old: Search, new: Search) -> list[str]:
    def settings(search: Search) -> dict[str, object]:
        ranking = {"objective": search.tuning.objective, "direction": search.tuning.sign}
        sizes = {"trials": search.tuning.trials, "rounds": len(search.lengths)}
        return ranking | sizes | rundir.asked_for(search.job)

    was, now = settings(old), settings(new)
    found = [f"{name}: was {was[name]}, now {now[name]}" for name in was if was[name] != now[name]]
    packed = max(old.trials, key=lambda trial: len(trial.scores))
    run = RunDirectory(folder.url(packed.folder))
    if build := run.read_document(rundir.BUILD, Build, replaceable=True):
        found += [f"{path}, which the module reads, has changed" for path in build.changed_files()]
    return found + identity.differences(run, old.job, new.job)


def _winner(search: Search) -> Trial:
    if (best := search.ranking()[0]).error:
        raise ConvoyError(
            f"all {len(search.trials)} trials have failed. The first: {search.trials[0].error}"
        )
    return best


def _publish(best: Trial, folder: Store) -> None:
    """The file of hyperparameters comes last, and so says that the model is whole."""
    if folder.exists(BEST):
        return
    rundir.publish_model(folder, f"{best.folder}/{rundir.MODEL}", folder, rundir.MODEL)
    if folder.exists(keras_file := f"{best.folder}/{rundir.KERAS_FILE}"):
        folder.copy_from(folder, keras_file, rundir.KERAS_FILE)
    folder.write(BEST, json.dumps(best.hyperparameters, indent=1).encode())
