"""An ExampleGen for CSV and Parquet files that checks them, and reads the newest spans as one."""

import os
from typing import ClassVar

from tfx import types
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.types import component_spec, standard_artifacts

from tfx_convoy import storage
from tfx_convoy.components.csv_spans.executor import Driver, Executor
from tfx_convoy.components.csv_spans.reading import DataOptions
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER, ChannelSpecs
from tfx_convoy.data.tables.options import CsvFormat, Spans
from tfx_convoy.data.tables.splits import EVAL_ONE_IN
from tfx_convoy.errors import InputError


class CsvSpansSpec(types.ComponentSpec):  # type: ignore[misc]
    PARAMETERS = OPTIONS_PARAMETER | {"input_base": component_spec.ExecutionParameter(type=str)}
    INPUTS: ClassVar[ChannelSpecs] = {}
    OUTPUTS: ClassVar[ChannelSpecs] = {
        "examples": component_spec.ChannelParameter(type=standard_artifacts.Examples)
    }


class CsvSpans(base_beam_component.BaseBeamComponent):  # type: ignore[misc]
    """See components/csv_spans/README.md."""

    SPEC_CLASS = CsvSpansSpec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        input_base: str | os.PathLike[str] | RuntimeParameter,
        *,
        spans: Spans | None = None,
        csv_format: CsvFormat | None = None,
        eval_one_in: int = EVAL_ONE_IN,
        split_key: str | None = None,
        test_split: bool = False,
        root: str | os.PathLike[str] | None = None,
        serving_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not spans and (root or serving_dir):
            raise InputError("CsvSpans has a use for a root and a serving_dir only with spans")
        options = DataOptions(
            spans=spans,
            csv_format=csv_format or CsvFormat(),
            eval_one_in=eval_one_in,
            split_key=split_key,
            test_split=test_split,
            pipeline_root=storage.absolute(os.fspath(root)) if root else None,
            serving_dir=storage.absolute(os.fspath(serving_dir)) if serving_dir else None,
        )
        spec = CsvSpansSpec(
            input_base=os.fspath(input_base) if isinstance(input_base, os.PathLike) else input_base,
            examples=types.Channel(type=standard_artifacts.Examples),
            **{OPTIONS_KEY: options.model_dump_json()},
        )
        super().__init__(spec=spec)
