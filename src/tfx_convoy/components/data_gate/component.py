"""Holds a run whose new spans the served model does not fit."""

from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import component_spec, standard_artifacts

from tfx_convoy.components.data_gate.executor import Executor, FitOptions
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER, ChannelSpecs
from tfx_convoy.config.options import Problem
from tfx_convoy.gate.options import Target


class DataGateSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS = OPTIONS_PARAMETER
    INPUTS: ClassVar[ChannelSpecs] = {
        "examples": component_spec.ChannelParameter(type=standard_artifacts.Examples),
        "baseline_model": component_spec.ChannelParameter(
            type=standard_artifacts.Model, optional=True
        ),
    }
    OUTPUTS: ClassVar[ChannelSpecs] = {
        "base_model": component_spec.ChannelParameter(type=standard_artifacts.Model)
    }


class DataGate(base_component.BaseComponent):  # type: ignore[misc]
    """See components/data_gate/README.md."""

    SPEC_CLASS = DataGateSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    def __init__(
        self,
        examples: types.BaseChannel,
        baseline_model: types.BaseChannel,
        *,
        task: Problem | None,
        label_key: str,
        sample_weight_key: str | None = None,
    ) -> None:
        target = task and Target(
            task=task, label_key=label_key, sample_weight_key=sample_weight_key
        )
        spec = DataGateSpec(
            examples=examples,
            baseline_model=baseline_model,
            base_model=types.Channel(type=standard_artifacts.Model),
            **{OPTIONS_KEY: FitOptions(target=target).model_dump_json()},
        )
        super().__init__(spec=spec)
