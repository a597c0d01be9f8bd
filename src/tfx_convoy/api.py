"""Offers `tfx-convoy train` as a Python function."""

import os
from collections.abc import Sequence
from typing import Any

from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.config.jobs import Given, field_flags, in_tuner_format, training_job
from tfx_convoy.errors import InputError
from tfx_convoy.run.inputs import files_for
from tfx_convoy.run.status import Status
from tfx_convoy.supervisor.supervise import supervise

Place = str | os.PathLike[str]


def train(
    module: Place,
    *,
    train: Place | Sequence[Place],
    run_dir: Place,
    eval: Place | Sequence[Place] = (),
    steps: int | None = None,
    epochs: int | None = None,
    eval_steps: int | None = None,
    schema: Place | None = None,
    transform_graph: Place | None = None,
    base_model: Place | None = None,
    hyperparameters: dict[str, Any] | None = None,
    legacy_keras: bool | None = None,
    launcher: AnyCluster | None = None,
    **options: Any,
) -> Status:
    """Train, export to `run_dir`/model, and return the final status. The same call again resumes.

    `options` are the command's other flags, such as `label_key`, `global_batch_size` and `workers`,
    with Python values. A failure raises a `tfx_convoy.errors.ConvoyError`.
    """
    job = training_job(
        _grouped(options),
        module=os.fspath(module),
        files=files_for(os.fspath(run_dir), {"train": _patterns(train), "eval": _patterns(eval)}),
        run_dir=os.fspath(run_dir),
        steps=steps,
        epochs=epochs,
        eval_steps=eval_steps,
        schema=os.fspath(schema) if schema else None,
        transform_graph=os.fspath(transform_graph) if transform_graph else None,
        base_model=os.fspath(base_model) if base_model else None,
        legacy_keras=legacy_keras,
        cluster=launcher,
    )
    if hyperparameters is not None:
        job = job.with_hyperparameters(in_tuner_format(hyperparameters))
    return supervise(job)


def _patterns(given: Place | Sequence[Place]) -> list[str]:
    return [
        os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]


def _grouped(options: dict[str, Any]) -> Given:
    flags = {flag.name: flag for flag in field_flags()}
    given: Given = {flag.group: {} for flag in flags.values()}
    for name, value in options.items():
        if name not in flags:
            raise InputError(f"train has no option {name}; it has {', '.join(sorted(flags))}")
        if value is not None:
            given[flags[name].group][flags[name].field_name] = value
    return given
