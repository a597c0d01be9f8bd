"""Turns the options of `train`, as flags or as arguments, into a job."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic.fields import FieldInfo

from tfx_convoy import storage
from tfx_convoy.config.clusters import AnyCluster
from tfx_convoy.config.data_files import DataFile, Split
from tfx_convoy.config.deployment import check_beam_workers
from tfx_convoy.config.flags import Flag
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import OPTION_GROUPS, Recipe
from tfx_convoy.config.run_fn import RunFn, changed_settings, recipe_for
from tfx_convoy.config.spec import JobSpec, PinnedInput
from tfx_convoy.errors import InputError, require_extra

Given = dict[str, dict[str, Any]]
"""It has the fields for which there is a value, by group and under "recipe"."""


class FieldFlag(NamedTuple):
    group: str
    field_name: str
    field: FieldInfo
    form: Flag

    @property
    def name(self) -> str:
        return self.form.name or self.field_name

    @property
    def spelling(self) -> str:
        return f"--{self.name.replace('_', '-')}"


def field_flags() -> Iterator[FieldFlag]:
    for group, model in ({"recipe": Recipe} | OPTION_GROUPS).items():
        for name, field in model.model_fields.items():
            if field.description:
                form = next((each for each in field.metadata if isinstance(each, Flag)), Flag())
                yield FieldFlag(group, name, field, form)


def common_fields(run_dir: str, given: Given, cluster: AnyCluster | None) -> dict[str, Any]:
    """Return those that every kind of job has."""
    if not run_dir:
        raise InputError("--run-dir is empty; name a folder")
    groups = {name: group(**given.get(name, {})) for name, group in OPTION_GROUPS.items()}
    check_beam_workers(given.get("packing", {}).get("beam_args") or ())
    return {"run_dir": storage.absolute(run_dir), "cluster": cluster, **groups}


def training_job(
    given: Given,
    *,
    module: str | Path,
    files: dict[Split, list[DataFile]],
    run_dir: str,
    steps: int | None,
    epochs: int | None,
    eval_steps: int | None,
    schema: str | None,
    transform_graph: str | None,
    base_model: str | None,
    legacy_keras: bool | None,
    cluster: AnyCluster | None,
) -> JobSpec:
    sources, settings = read_module_file(module), given["recipe"]
    recipe, run_fn = recipe_for(sources, settings, legacy_keras), None
    if recipe is None:
        require_extra("tfx", "tfx", purpose="a run_fn module")
        run_fn = RunFn(
            legacy_keras=legacy_keras is not False,
            custom_config=json.dumps(settings.get("custom_config", {})),
            seed=settings.get("seed", 0),
            unused_settings=changed_settings(settings),
        )
    return JobSpec(
        module=sources,
        train_files=files["train"],
        eval_files=files["eval"],
        schema_file=PinnedInput.of("schema", schema),
        transform_graph=PinnedInput.of("transform graph", transform_graph),
        base_model=PinnedInput.of("base model", base_model),
        recipe=recipe,
        run_fn=run_fn,
        steps=steps,
        epochs=epochs,
        eval_steps=eval_steps,
        **common_fields(run_dir, given, cluster),
    )


def read_hyperparameters(url: str) -> dict[str, Any]:
    try:
        found = json.loads(storage.Store(url).read(""))
    except storage.MissingFileError:
        raise InputError(f"the hyperparameters {url} do not exist; check the path") from None
    except ValueError as error:
        raise InputError(f"{url} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f'{url} holds no object; write it as in {{"units": 64}}')
    return in_tuner_format(found)


def in_tuner_format(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Plain values get an empty search space, so that a module reads both kinds alike."""
    is_whole = isinstance(hyperparameters.get("values"), dict)
    return hyperparameters if is_whole else {"space": [], "values": hyperparameters}
