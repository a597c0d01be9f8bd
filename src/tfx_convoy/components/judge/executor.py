"""Writes the judgement of a canary as an artifact."""

import hashlib

from tfx import types
from tfx.dsl.components.base import base_executor
from tfx.types import artifact_utils

from tfx_convoy.components.shared import Artifacts, LookingDriver, Properties, options_in
from tfx_convoy.serving.judging.order import JudgeOptions
from tfx_convoy.serving.judging.trial import contenders, judge_canary
from tfx_convoy.serving.registry import Registry
from tfx_convoy.serving.rows import files_of_rows
from tfx_convoy.storage import Store
from tfx_convoy.supervisor import terminal


class CanaryJudgement(types.Artifact):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    TYPE_NAME = "CanaryJudgement"


class Driver(LookingDriver):
    """This class's path is stored in compiled pipelines, so it must not move."""

    def find(self, exec_properties: Properties) -> str:
        options = options_in(exec_properties, JudgeOptions)
        registry = Registry(options.serving_dir)
        files = [files_of_rows(url) for url in (options.requests, options.labels) if url]
        facts = contenders(registry), registry.history.moves[-1:], files
        return hashlib.sha256(repr(facts).encode()).hexdigest()


class Executor(base_executor.BaseExecutor):  # type: ignore[misc]
    """This class's path is stored in compiled pipelines, so it must not move."""

    def Do(  # noqa: N802
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: Properties
    ) -> None:
        say = terminal.console().print
        judgement = judge_canary(options_in(exec_properties, JudgeOptions), say)
        say("\n".join(judgement.lines()))
        output = artifact_utils.get_single_instance(output_dict["judgement"])
        Store(output.uri).write("judgement.json", judgement.to_bytes())
        output.set_string_custom_property("verdict", judgement.verdict)
