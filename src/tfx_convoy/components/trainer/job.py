"""Turns the artifacts and options of a Trainer or a Tuner into a job."""

import json
import posixpath

from tfx import types
from tfx.components.statistics_gen import stats_artifact_utils
from tfx.components.trainer import fn_args_utils
from tfx.components.util import udf_utils
from tfx.types import artifact_utils
from tfx.utils import io_utils

from tfx_convoy import storage
from tfx_convoy.components.shared import (
    Artifacts,
    Properties,
    stored_url,
)
from tfx_convoy.components.trainer.options import TrainerOptions
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.config.module_sources import (
    ModuleSources,
    read_importable_module,
    read_module_file,
    read_module_wheel,
)
from tfx_convoy.config.options import OPTION_GROUPS, Distribution, Packing
from tfx_convoy.config.run_fn import RunFn, changed_settings, recipe_for
from tfx_convoy.config.spec import JobSpec, PinnedInput

_CACHE = "cache"


def runs_root(options: TrainerOptions, output: types.Artifact) -> str:
    # An output's URI is <pipeline root>/<component>/<key>/<execution>.
    beside_outputs = posixpath.dirname(posixpath.dirname(output.uri.rstrip("/")))
    return options.run_storage.root or f"{beside_outputs}/runs"


def job_of(
    input_dict: Artifacts, exec_properties: Properties, options: TrainerOptions, root: str
) -> JobSpec:
    """Its run directory is `root`, until the caller has named one inside that."""
    arguments = fn_args_utils.get_common_fn_args(input_dict, exec_properties)
    hyperparameters = options.recipe.get("hyperparameters")
    if tuned := input_dict.get("hyperparameters"):
        file = io_utils.get_only_uri_in_dir(artifact_utils.get_single_uri(tuned))
        hyperparameters = json.loads(io_utils.read_string_file(file))
    late = {"custom_config": arguments.custom_config or {}, "hyperparameters": hyperparameters}
    module_name, _, function = (exec_properties.get("run_fn") or "").rpartition(".")
    module = read_importable_module(module_name) if function else module_of(exec_properties)
    recipe = None if function else recipe_for(module, options.recipe | late, options.legacy_keras)
    run_fn = None
    patterns = {"train": arguments.train_files, "eval": arguments.eval_files}
    if recipe is None:
        run_fn = RunFn(
            name=function or "run_fn",
            legacy_keras=options.legacy_keras is not False,
            custom_config=exec_properties.get("custom_config", "null"),
            hyperparameters=hyperparameters,
            patterns={
                split: [stored_url(p, input_dict) if options.launcher else p for p in some]
                for split, some in patterns.items()
            },
            examples_properties=[_custom_properties(each) for each in input_dict["examples"]],
            num_examples=_count_examples(input_dict.get("statistics")),
            seed=options.recipe.get("seed") or 0,
            unused_settings=changed_settings(options.recipe),
        )
    # As folders rather than patterns, since a pipeline root may have brackets in its name.
    train, evaluation = (
        [stored_url(pattern.removesuffix("/*"), input_dict) for pattern in some]
        for some in patterns.values()
    )

    def pinned(kind: str, path: str | None) -> PinnedInput | None:
        # A run_fn reads these with TensorFlow, which knows no s3://.
        return PinnedInput.of(kind, path and (path if is_in_pod else stored_url(path, input_dict)))

    is_in_pod = run_fn and not options.launcher
    groups = {name: getattr(options, name) for name in OPTION_GROUPS}
    if (workers := exec_properties.get("workers")) is not None:
        groups["distribution"] = Distribution(**dict(options.distribution) | {"workers": workers})
    if recipe and not options.packing.cache_dir:
        groups["packing"] = Packing(**dict(options.packing) | {"cache_dir": f"{root}/{_CACHE}"})
    steps = exec_properties.get("steps")
    return JobSpec(
        run_dir=storage.absolute(root),
        module=module,
        train_files=find_data_files("train", train),
        eval_files=find_data_files("eval", evaluation),
        schema_file=pinned("schema", arguments.schema_path),
        transform_graph=pinned("transform graph", arguments.transform_graph_path),
        recipe=recipe,
        run_fn=run_fn,
        base_model=pinned("base model", arguments.base_model),
        steps=arguments.train_steps if steps is None else steps,
        epochs=options.epochs,
        eval_steps=arguments.eval_steps,
        **groups,
        cluster=options.launcher,
    )


def module_of(exec_properties: Properties) -> ModuleSources:
    if packaged := exec_properties.get("module_path"):
        name, (wheel,) = udf_utils.decode_user_module_key(packaged)
        return read_module_wheel(name, wheel)
    return read_module_file(io_utils.ensure_local(exec_properties["module_file"]))


def _custom_properties(artifact: types.Artifact) -> dict[str, str | int]:
    values = artifact.mlmd_artifact.custom_properties
    kinds = {name: value.WhichOneof("value") for name, value in values.items()}
    wanted = ("string_value", "int_value")
    return {name: getattr(values[name], kind) for name, kind in kinds.items() if kind in wanted}


def _count_examples(statistics: list[types.Artifact] | None) -> dict[str, int] | None:
    if not statistics:
        return None
    artifact = artifact_utils.get_single_instance(statistics)
    return {
        split: stats_artifact_utils.load_statistics(artifact, split)
        .proto()
        .datasets[0]
        .num_examples
        for split in artifact_utils.decode_split_names(artifact.split_names)
    }
