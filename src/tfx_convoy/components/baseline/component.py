"""Finds the stable model where Pusher has put it, and so needs no ML Metadata."""

import os
from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import component_spec, standard_artifacts

from tfx_convoy import storage
from tfx_convoy.components.baseline.executor import Driver, Executor
from tfx_convoy.components.shared import ChannelSpecs


class BaselineSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS: ClassVar[dict[str, component_spec.ExecutionParameter]] = {
        "serving_dir": component_spec.ExecutionParameter(type=str)
    }
    INPUTS: ClassVar[ChannelSpecs] = {}
    OUTPUTS: ClassVar[ChannelSpecs] = {
        "model": component_spec.ChannelParameter(type=standard_artifacts.Model)
    }


class Baseline(base_component.BaseComponent):  # type: ignore[misc]
    """See components/baseline/README.md."""

    SPEC_CLASS = BaselineSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(self, serving_dir: str | os.PathLike[str]) -> None:
        model = types.Channel(type=standard_artifacts.Model)
        folder = storage.absolute(os.fspath(serving_dir))
        super().__init__(spec=BaselineSpec(serving_dir=folder, model=model))
