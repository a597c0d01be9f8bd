"""Blesses a model only if TF Serving can run it."""

import os
from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import component_spec, standard_artifacts

from tfx_convoy import storage
from tfx_convoy.components.serving_check.executor import CheckOptions, Driver, Executor
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER, ChannelSpecs
from tfx_convoy.errors import InputError
from tfx_convoy.serving.options import Demands


class ServingCheckSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS = OPTIONS_PARAMETER
    INPUTS: ClassVar[ChannelSpecs] = {
        "model": component_spec.ChannelParameter(type=standard_artifacts.Model),
        "examples": component_spec.ChannelParameter(type=standard_artifacts.Examples),
    }
    OUTPUTS: ClassVar[ChannelSpecs] = {
        "blessing": component_spec.ChannelParameter(type=standard_artifacts.InfraBlessing)
    }


class ServingCheck(base_component.BaseComponent):  # type: ignore[misc]
    """See components/serving_check/README.md."""

    SPEC_CLASS = ServingCheckSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        *,
        model: types.BaseChannel,
        examples: types.BaseChannel,
        label_key: str | list[str] | None = None,
        split: str = "eval",
        serving_dir: str | os.PathLike[str] | None = None,
        demands: Demands | None = None,
    ) -> None:
        if getattr(examples, "output_key", None) == "transformed_examples":
            raise InputError(
                "ServingCheck sends what clients send, and these examples are transformed; "
                "pass ExampleGen's"
            )
        options = CheckOptions(
            label_keys=[label_key] if isinstance(label_key, str) else label_key or [],
            split=split,
            serving_dir=serving_dir and storage.absolute(os.fspath(serving_dir)),
            demands=demands or Demands(),
        )
        spec = ServingCheckSpec(
            model=model,
            examples=examples,
            blessing=types.Channel(type=standard_artifacts.InfraBlessing),
            **{OPTIONS_KEY: options.model_dump_json()},
        )
        super().__init__(spec=spec)
