"""Checks the arguments that the Trainer and the Tuner share, before any component has run."""

import os
from typing import Any, TypeAlias

from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import trainer_pb2
from tfx.types import BaseChannel, component_spec
from tfx.utils import json_utils

from tfx_convoy import storage
from tfx_convoy.components.shared import OPTIONS_PARAMETER
from tfx_convoy.components.trainer.options import TrainerOptions
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import Recipe, check_batch_split, check_length
from tfx_convoy.config.run_fn import recipe_for
from tfx_convoy.errors import InputError

CustomConfig: TypeAlias = dict[str, Any] | RuntimeParameter | None

OWN_PARAMETERS = OPTIONS_PARAMETER | {
    name: component_spec.ExecutionParameter(type=int, optional=True)
    for name in ("steps", "workers")
}


def check_one_of(component: str, **arguments: object) -> None:
    if sum(map(bool, arguments.values())) != 1:
        raise InputError(f"the {component} needs exactly one of {' and '.join(arguments)}")


def encoded_config(custom_config: CustomConfig) -> str | RuntimeParameter:
    """A runtime parameter stays as it is."""
    is_plain = custom_config is None or isinstance(custom_config, dict)
    return json_utils.dumps(custom_config) if is_plain else custom_config


def check_training(
    options: TrainerOptions,
    module_file: str | os.PathLike[str] | RuntimeParameter | None,
    examples: BaseChannel | None,
    transform_graph: BaseChannel | None,
    train_args: trainer_pb2.TrainArgs | RuntimeParameter | None,
    steps: int | RuntimeParameter | None,
    custom_config: CustomConfig,
) -> None:
    if steps is not None and getattr(train_args, "num_steps", None):
        raise InputError("both steps and train_args.num_steps are given; leave one out")
    if options.launcher:
        options.launcher.check_fit(options.distribution)
    known_config = custom_config if isinstance(custom_config, dict) else {}
    settings = options.recipe | {"custom_config": known_config}
    if isinstance(module_file, str) and storage.is_local(module_file):
        recipe = recipe_for(read_module_file(module_file), settings, options.legacy_keras)
    else:
        recipe = Recipe(**settings) if module_file and settings["label_key"] else None
    if not recipe:
        return
    check_batch_split(recipe.global_batch_size, options.distribution)
    if isinstance(train_args, trainer_pb2.TrainArgs):
        check_length(train_args.num_steps or steps, options.epochs)
    if transform_graph is not None and getattr(examples, "output_key", None) == "examples":
        raise InputError(
            "with a transform_graph the Trainer needs transformed examples, and these are "
            "raw; pass examples=transform.outputs['transformed_examples']"
        )
