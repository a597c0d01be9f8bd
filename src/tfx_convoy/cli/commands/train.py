"""`tfx-convoy train`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.launcher import cluster_from
from tfx_convoy.cli.flags.options import Given, run_options
from tfx_convoy.config.clusters import LauncherName
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import OPTION_GROUPS
from tfx_convoy.config.run_fn import RunFn, changed_settings, recipe_for
from tfx_convoy.config.spec import JobSpec, PinnedInput, find_data_files
from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.system import mpi_launch

_FILES = "TFRecord files, GZIP or plain: a file, a folder or a quoted pattern. Repeatable."


@first_from(run_options())
def train(
    given: Given,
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
    launcher: Annotated[
        LauncherName, Option(case_sensitive=False, help="Where the workers run.")
    ] = "local",
    launcher_file: Annotated[
        Path | None, Option(metavar="FILE", help="The launcher's settings, in TOML.")
    ] = None,
    launcher_settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One of them, as in resources.gpus=1."),
    ] = None,
    image: Annotated[
        str | None, Option(help="For kubernetes and vertex: the nodes' image.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be submitted.")] = False,
    detach: Annotated[
        bool, Option("--detach", help="Submit to a cluster, and return. Run again to follow.")
    ] = False,
) -> None:
    """Train a model and export it to DIR/model. The same command again resumes."""
    from tfx_convoy.cli.commands.external_rank import train_as_rank
    from tfx_convoy.supervisor.supervise import launcher_for, supervise

    if context.args:
        raise InputError(
            f"unexpected argument {context.args[0]}; if the shell expanded a pattern, "
            "quote it, as in --train 'data/train-*'"
        )
    if not run_dir:
        raise InputError("--run-dir is empty; name a folder")
    sources = read_module_file(module)
    settings = given["recipe"]
    _count_external_ranks(given["distribution"])
    recipe, run_fn = recipe_for(sources, settings, legacy_keras), None
    if recipe is None:
        require_extra("tfx", "tfx", purpose="a run_fn module")
        run_fn = RunFn(
            legacy_keras=legacy_keras is not False,
            custom_config=json.dumps(settings["custom_config"]),
            unused_settings=changed_settings(settings),
        )
    job = JobSpec(
        run_dir=storage.absolute(run_dir),
        module=sources,
        train_files=find_data_files("train", train_files),
        eval_files=find_data_files("eval", eval_files or []),
        schema_file=PinnedInput.of("schema", schema),
        transform_graph=PinnedInput.of("transform graph", transform_graph),
        base_model=PinnedInput.of("base model", base_model),
        recipe=recipe,
        run_fn=run_fn,
        steps=steps,
        epochs=epochs,
        eval_steps=eval_steps,
        **{name: group(**given[name]) for name, group in OPTION_GROUPS.items()},
        cluster=cluster_from(launcher, launcher_file, image, launcher_settings or []),
    )
    mpi_rank = mpi_launch.external_rank()
    if detach and not job.cluster:
        raise InputError("a run on this machine ends with its command; give --detach a --launcher")
    if dry_run:
        print(launcher_for(job).render(job))
    elif detach:
        print(*launcher_for(job).submit(job).news, sep="\n")
    elif job.has_external_ranks and mpi_rank and not job.cluster:
        train_as_rank(job, mpi_rank.rank, lambda: supervise(job))
    else:
        supervise(job)


def _count_external_ranks(distribution: dict[str, Any]) -> None:
    mpi_rank = mpi_launch.external_rank()
    if distribution["strategy"] == "mpi" and mpi_rank:
        asked = distribution.setdefault("workers", mpi_rank.size)
        if asked != mpi_rank.size:
            raise InputError(
                f"--workers is {asked}, but {mpi_rank.size} ranks were started; leave it out"
            )
