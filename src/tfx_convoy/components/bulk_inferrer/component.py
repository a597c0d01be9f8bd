"""TFX's BulkInferrer, which also scores CSV and Parquet files."""

import os
from collections.abc import Sequence

from tfx import types
from tfx.components.bulk_inferrer import component as stock
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import bulk_inferrer_pb2
from tfx.types import component_spec, standard_artifacts, standard_component_specs

from tfx_convoy import storage
from tfx_convoy.components.bulk_inferrer.executor import Driver, Executor, ScoringOptions
from tfx_convoy.components.shared import OPTIONS_KEY, OPTIONS_PARAMETER
from tfx_convoy.components.trainer.arguments import check_one_of
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.serving.batch.output import Format

_STOCK = standard_component_specs.BulkInferrerSpec


class BulkInferrerSpec(_STOCK):  # type: ignore[misc, valid-type]
    PARAMETERS = (
        _STOCK.PARAMETERS
        | OPTIONS_PARAMETER
        | {"data": component_spec.ExecutionParameter(type=str, optional=True)}
    )
    INPUTS = _STOCK.INPUTS | {
        "examples": component_spec.ChannelParameter(type=standard_artifacts.Examples, optional=True)
    }


class BulkInferrer(stock.BulkInferrer):  # type: ignore[misc]
    """See components/bulk_inferrer/README.md."""

    SPEC_CLASS = BulkInferrerSpec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)
    DRIVER_CLASS = Driver

    def __init__(
        self,
        examples: types.BaseChannel | None = None,
        model: types.BaseChannel | None = None,
        model_blessing: types.BaseChannel | None = None,
        data_spec: bulk_inferrer_pb2.DataSpec | None = None,
        model_spec: bulk_inferrer_pb2.ModelSpec | None = None,
        output_example_spec: bulk_inferrer_pb2.OutputExampleSpec | None = None,
        *,
        data: str | os.PathLike[str] | RuntimeParameter | None = None,
        keys: Sequence[str] = (),
        output_format: Format | None = None,
        csv_format: CsvFormat | None = None,
    ) -> None:
        check_one_of("BulkInferrer", examples=examples, data=data)
        if model is None:
            raise InputError("the BulkInferrer needs a model; give a Trainer's, or a Baseline's")
        if data and (data_spec or output_example_spec):
            raise InputError("data_spec and output_example_spec are for examples; leave them out")
        if examples and (keys or output_format or csv_format):
            raise InputError(
                "keys, output_format and csv_format are for files; give data, or keep the "
                "examples' features with output_example_spec"
            )
        options = ScoringOptions(
            keys=[keys] if isinstance(keys, str) else list(keys),
            output_format=output_format or "parquet",
            csv_format=csv_format or CsvFormat(),
        )
        result = types.Channel(type=standard_artifacts.InferenceResult)
        as_examples = types.Channel(type=standard_artifacts.Examples)
        spec = BulkInferrerSpec(
            examples=examples,
            model=model,
            model_blessing=model_blessing,
            data=storage.absolute(os.fspath(data)) if isinstance(data, str | os.PathLike) else data,
            data_spec=data_spec or bulk_inferrer_pb2.DataSpec(),
            model_spec=model_spec or bulk_inferrer_pb2.ModelSpec(),
            output_example_spec=output_example_spec,
            inference_result=None if output_example_spec else result,
            output_examples=as_examples if output_example_spec else None,
            **{OPTIONS_KEY: options.model_dump_json()},
        )
        # The stock constructor can only build the stock spec.
        base_beam_component.BaseBeamComponent.__init__(self, spec=spec)
