"""`tfx-convoy train` trains a model module, and `tune` searches its hyperparameters."""

from typing import Annotated

from typer import Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import quietly
from tfx_convoy.cli.flags.training import Training, training_flags
from tfx_convoy.config.jobs import read_hyperparameters
from tfx_convoy.config.tuning import Direction, Tuning
from tfx_convoy.errors import InputError
from tfx_convoy.run.search import BEST
from tfx_convoy.system import mpi_launch


@first_from(training_flags)
def train(
    training: Training,
    *,
    hyperparameters: Annotated[
        str | None, Option(metavar="FILE", help=f"The {BEST} that tune has written.")
    ] = None,
) -> None:
    """Train a model and export it to DIR/model. The same command again resumes."""
    from tfx_convoy.cli.commands.external_rank import train_as_rank
    from tfx_convoy.supervisor.supervise import supervise

    job, submission = training
    if hyperparameters:
        job = job.with_hyperparameters(read_hyperparameters(hyperparameters))
    mpi_rank = mpi_launch.external_rank()
    if job.has_external_ranks and mpi_rank and not (job.cluster or submission.is_dry_run):
        train_as_rank(job, mpi_rank.rank, lambda: supervise(job))
    else:
        submission.submit(job)


@first_from(training_flags)
def tune(
    training: Training,
    *,
    trials: Annotated[int, Option(help="How many sets of hyperparameters to try.")],
    objective: Annotated[str, Option(metavar="METRIC", help="Of the evaluation, such as loss.")],
    direction: Annotated[
        Direction | None, Option(case_sensitive=False, help="Default: from the metric's name.")
    ] = None,
    parallel: Annotated[int, Option(help="Trials at once, each with --workers workers.")] = 1,
    rounds: Annotated[
        int | None, Option(help="The best third go on after each. Default: up to 3.")
    ] = None,
) -> None:
    """Search for hyperparameters, and export the best model. The same command again resumes."""
    from tfx_convoy.supervisor.supervise import launcher_for
    from tfx_convoy.tuning import search
    from tfx_convoy.tuning.trials import job_of

    job, submission = training
    if submission.is_detached:
        raise InputError("this command starts each round of the search; leave out --detach")
    tuning = Tuning(
        trials=trials, objective=objective, direction=direction, parallel=parallel, rounds=rounds
    )
    with quietly() as say:
        if submission.is_dry_run:
            planned = search.plan(job, tuning)
            say(launcher_for(job).render(job_of(planned, planned.trials[0])))
        else:
            search.tune(job, tuning)
            say(f"The model is in {job.run_dir}/model, and its values in {job.run_dir}/{BEST}.")
