"""Declares the flags that `train` and `tune` share, and makes a job of them."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Context, Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.launcher import Submission, submission_flags
from tfx_convoy.cli.flags.options import run_options
from tfx_convoy.config.jobs import Given, training_job
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.run.inputs import files_for
from tfx_convoy.system import mpi_launch

_FILES = "TFRecord or Parquet files: a file, a folder or a quoted pattern. Repeatable."


class Training(NamedTuple):
    job: JobSpec
    submission: Submission


@first_from(submission_flags)
@first_from(run_options())
def training_flags(
    given: Given,
    submission: Submission,
    context: Context,
    *,
    module: Annotated[
        Path, Option(metavar="FILE", help="The Python file with model_fn or run_fn.")
    ],
    train_files: Annotated[list[str], Option("--train", metavar="GLOB", help=_FILES)],
    eval_files: Annotated[
        list[str] | None, Option("--eval", metavar="GLOB", help="Files to evaluate on.")
    ] = None,
    run_dir: Annotated[str, Option(metavar="DIR", help="A folder, s3:// or gs:// URL.")],
    steps: Annotated[int | None, Option(help="The step to train to.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data, in place of --steps.")] = None,
    base_model: Annotated[
        str | None, Option(metavar="DIR", help="A SavedModel whose weights to start from.")
    ] = None,
    eval_steps: Annotated[
        int | None, Option(help="Evaluate at most this many global batches. Default: every row.")
    ] = None,
    schema: Annotated[
        str | None, Option(metavar="FILE", help="A TFX schema, in place of feature_spec_fn.")
    ] = None,
    transform_graph: Annotated[
        str | None, Option(metavar="DIR", help="Transform's output, which made the data.")
    ] = None,
    legacy_keras: Annotated[
        bool | None,
        Option(help="For run_fn: whether tf.keras is Keras 2. By default it is, as in TFX."),
    ] = None,
) -> Training:
    if context.args:
        raise InputError(
            f"unexpected argument {context.args[0]}; if the shell expanded a pattern, "
            "quote it, as in --train 'data/train-*'"
        )
    _count_external_ranks(given["distribution"])
    job = training_job(
        given,
        module=module,
        files=files_for(run_dir, {"train": train_files, "eval": eval_files or []}),
        run_dir=run_dir,
        steps=steps,
        epochs=epochs,
        eval_steps=eval_steps,
        schema=schema,
        transform_graph=transform_graph,
        base_model=base_model,
        legacy_keras=legacy_keras,
        cluster=submission.cluster,
    )
    return Training(job, submission)


def _count_external_ranks(distribution: dict[str, Any]) -> None:
    mpi_rank = mpi_launch.external_rank()
    if distribution["strategy"] == "mpi" and mpi_rank:
        asked = distribution.setdefault("workers", mpi_rank.size)
        if asked != mpi_rank.size:
            raise InputError(
                f"--workers is {asked}, but {mpi_rank.size} ranks were started; leave it out"
            )
