"""Judges a canary by logged requests, as `tfx-convoy judge` does."""

import os
from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import component_spec

from tfx_convoy import storage
from tfx_convoy.components.judge.executor import CanaryJudgement, Driver, Executor
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER, ChannelSpecs
from tfx_convoy.config.options import Problem
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.gate.options import TOLERANCE
from tfx_convoy.serving.judging.order import JudgeOptions
from tfx_convoy.serving.options import Server


class JudgeSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS = OPTIONS_PARAMETER
    INPUTS: ClassVar[ChannelSpecs] = {}
    OUTPUTS: ClassVar[ChannelSpecs] = {
        "judgement": component_spec.ChannelParameter(type=CanaryJudgement)
    }


class Judge(base_component.BaseComponent):  # type: ignore[misc]
    """See components/judge/README.md."""

    SPEC_CLASS = JudgeSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        serving_dir: str | os.PathLike[str],
        rows: str | os.PathLike[str],
        *,
        label_key: str | None = None,
        labels: str | os.PathLike[str] | None = None,
        key: str | None = None,
        task: Problem | None = None,
        tolerance: float = TOLERANCE,
        csv_format: CsvFormat | None = None,
        apply: bool = False,
        server: Server | None = None,
    ) -> None:
        options = JudgeOptions(
            serving_dir=storage.absolute(os.fspath(serving_dir)),
            requests=storage.absolute(os.fspath(rows)),
            label_key=label_key,
            labels=storage.absolute(os.fspath(labels)) if labels else None,
            key=key,
            task=task,
            tolerance=tolerance,
            csv_format=csv_format or CsvFormat(),
            apply=apply,
            server=server,
        )
        judgement = types.Channel(type=CanaryJudgement)
        super().__init__(
            spec=JudgeSpec(judgement=judgement, **{OPTIONS_KEY: options.model_dump_json()})
        )
