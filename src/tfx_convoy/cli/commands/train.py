"""`tfx-convoy train`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.launcher import cluster_from
from tfx_convoy.config.clusters import LauncherName
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import (
    Checkpoints,
    Compression,
    Diagnostics,
    Distribution,
    RateScaling,
    Recovery,
    StrategyName,
)
from tfx_convoy.config.run_fn import RunFn, changed_settings, recipe_for
from tfx_convoy.config.spec import JobSpec, PinnedInput, find_data_files
from tfx_convoy.errors import InputError, require_extra
from tfx_convoy.system import mpi_launch

_FILES = "TFRecord files, GZIP or plain: a file, a folder or a quoted pattern. Repeatable."


def _default(settings: type[Checkpoints | Recovery], name: str) -> Any:
    return settings.model_fields[name].default


def train(
    context: Context,
    *,
    module: Annotated[
        Path, Option(metavar="FILE", help="The Python file with model_fn or run_fn.")
    ],
    train_files: Annotated[list[str], Option("--train", metavar="GLOB", help=_FILES)],
    eval_files: Annotated[
        list[str] | None, Option("--eval", metavar="GLOB", help="Files to evaluate on.")
    ] = None,
    label_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY", help="The label's feature. Repeat as OUTPUT=KEY for several outputs."
        ),
    ] = None,
    run_dir: Annotated[str, Option(metavar="DIR", help="A folder, s3:// or gs:// URL.")],
    steps: Annotated[int | None, Option(help="The step to train to.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data, in place of --steps.")] = None,
    global_batch_size: Annotated[
        int | None, Option(help="Examples in a step, over all workers.")
    ] = None,
    seed: Annotated[int, Option(help="Fixes initial weights, data order and dropout.")] = 0,
    workers: Annotated[
        int | None, Option(help="Worker processes. Default: 1, or mpirun's count.")
    ] = None,
    devices_per_worker: Annotated[
        int | None, Option(help="Default: the GPUs, shared out. Without any, logical CPUs.")
    ] = None,
    strategy: Annotated[
        StrategyName, Option(case_sensitive=False, help="auto picks one from the hardware.")
    ] = "auto",
    mesh: Annotated[
        str | None, Option(metavar="AXES", help="For keras-distribution, as in batch=2,model=2.")
    ] = None,
    deterministic_ops: Annotated[
        bool, Option(help="On GPUs, use the slower kernels that always give the same bits.")
    ] = False,
    compression: Annotated[
        Compression, Option(case_sensitive=False, help="For mpi: how gradients travel.")
    ] = "none",
    xla: Annotated[bool, Option(help="Compile the gradients of models that gain by it.")] = True,
    shared_memory: Annotated[
        bool, Option(help="For multi-worker on CPUs: exchange in memory, not over sockets.")
    ] = True,
    sample_weight_key: Annotated[
        str | None, Option(metavar="KEY", help="The feature that weighs each example.")
    ] = None,
    class_weight: Annotated[
        str | None, Option(metavar="JSON", help="""Training weights, as in '{"0": 1, "1": 5}'.""")
    ] = None,
    rate_scaling: Annotated[
        RateScaling,
        Option(case_sensitive=False, help="Scale the learning rate with the replica count."),
    ] = "none",
    warmup_steps: Annotated[int, Option(help="Raise the learning rate over this many steps.")] = 0,
    base_model: Annotated[
        str | None, Option(metavar="DIR", help="A SavedModel whose weights to start from.")
    ] = None,
    eval_every_steps: Annotated[
        int | None, Option(help="Also evaluate, and run callbacks, this often.")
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
    custom_config: Annotated[
        str, Option(metavar="JSON", help="An object that model_fn gets as context.custom_config.")
    ] = "{}",
    legacy_keras: Annotated[
        bool | None,
        Option(help="For run_fn: whether tf.keras is Keras 2. By default it is, as in TFX."),
    ] = None,
    checkpoint_every_steps: Annotated[
        int | None, Option(help="Default: chosen from the measured cost of a save.")
    ] = None,
    keep_checkpoints: Annotated[int, Option(help="How many of the newest to keep.")] = _default(
        Checkpoints, "keep"
    ),
    max_restarts: Annotated[
        int, Option(help="Restarts in a row with no new checkpoint between them.")
    ] = _default(Recovery, "max_restarts"),
    hang_timeout: Annotated[
        float, Option(metavar="SECONDS", help="Restart after this long without a step.")
    ] = _default(Recovery, "hang_timeout_seconds"),
    startup_timeout: Annotated[
        float, Option(metavar="SECONDS", help="How long workers wait for a late peer.")
    ] = _default(Recovery, "startup_timeout_seconds"),
    profile_steps: Annotated[
        str | None, Option(metavar="FIRST-LAST", help="Trace these steps, for TensorBoard.")
    ] = None,
    audit_steps: Annotated[
        str | None, Option(metavar="FIRST-LAST", help="Note their records, for tfx-convoy audit.")
    ] = None,
    private_network: Annotated[
        bool, Option(help="Hide the workers' ports from other hosts. They then have no network.")
    ] = True,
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
    settings = {
        "label_key": _labels(label_key) if label_key else None,
        "sample_weight_key": sample_weight_key,
        "global_batch_size": global_batch_size,
        "seed": seed,
        "class_weight": _json("--class-weight", class_weight, '{"0": 1, "1": 5}'),
        "rate_scaling": rate_scaling,
        "warmup_steps": warmup_steps,
        "eval_every_steps": eval_every_steps,
        "custom_config": _json("--custom-config", custom_config, '{"units": 64}'),
    }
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
        distribution=Distribution(
            workers=_workers(workers, strategy),
            compression=compression,
            xla=xla,
            shared_memory=shared_memory,
            devices_per_worker=devices_per_worker,
            strategy=strategy,
            mesh=_mesh(mesh),
            deterministic_ops=deterministic_ops,
            private_network=private_network,
        ),
        checkpoints=Checkpoints(every_steps=checkpoint_every_steps, keep=keep_checkpoints),
        recovery=Recovery(
            max_restarts=max_restarts,
            hang_timeout_seconds=hang_timeout,
            startup_timeout_seconds=startup_timeout,
        ),
        diagnostics=Diagnostics(
            profile_steps=_step_range("--profile-steps", profile_steps),
            audit_steps=_step_range("--audit-steps", audit_steps),
        ),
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


def _workers(asked: int | None, strategy: StrategyName) -> int:
    mpi_rank = mpi_launch.external_rank()
    if strategy != "mpi" or mpi_rank is None:
        return 1 if asked is None else asked
    if asked not in (None, mpi_rank.size):
        raise InputError(
            f"--workers is {asked}, but {mpi_rank.size} ranks were started; leave it out"
        )
    return mpi_rank.size


def _mesh(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    axes = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", part) for part in text.split(",")]
    sizes = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(sizes) < len(axes):
        raise InputError(f"--mesh is {text!r}; name each axis once, as in batch=2,model=2")
    return sizes


def _step_range(flag: str, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[-,:]\s*(\d+)\s*)?", text)):
        raise InputError(f"{flag} is {text!r}; give the first and the last step, as in 100-110")
    return int(match[1]), int(match[2] or match[1])


def _labels(keys: list[str]) -> str | dict[str, str]:
    if len(keys) == 1 and "=" not in keys[0]:
        return keys[0]
    pairs = [key.partition("=") for key in keys]
    labels = {output: feature or output for output, _, feature in pairs}
    if len(labels) < len(keys):
        raise InputError(f"--label-key names an output twice in {', '.join(keys)}; give each once")
    return labels


def _json(flag: str, text: str | None, example: str) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag} is not JSON ({error}); write it as '{example}'") from None
