"""Notes what a run has worked on, so that the next can tell whether anything is new."""

from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import component_spec, standard_artifacts

from tfx_convoy.components.logbook.executor import Executor, LogbookOptions
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER, ChannelSpecs


class LogbookSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS = OPTIONS_PARAMETER | {
        "input_base": component_spec.ExecutionParameter(type=str),
        "steps": component_spec.ExecutionParameter(type=int, optional=True),
    }
    INPUTS: ClassVar[ChannelSpecs] = {
        "examples": component_spec.ChannelParameter(type=standard_artifacts.Examples),
        "pushed_model": component_spec.ChannelParameter(type=standard_artifacts.PushedModel),
    }
    OUTPUTS: ClassVar[ChannelSpecs] = {}


class Logbook(base_component.BaseComponent):  # type: ignore[misc]
    """Runs last. `tfx-convoy run` and a compiled pipeline read its entry before they start."""

    SPEC_CLASS = LogbookSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    def __init__(self, options: LogbookOptions, **arguments: object) -> None:
        super().__init__(spec=LogbookSpec(**arguments, **{OPTIONS_KEY: options.model_dump_json()}))
