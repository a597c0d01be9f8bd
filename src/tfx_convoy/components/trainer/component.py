"""TFX's Trainer, with workers and recovery."""

import os
from collections.abc import Iterable
from typing import Any

from tfx import types
from tfx.components.trainer import component as stock
from tfx.components.trainer.executor import GenericExecutor
from tfx.components.util import udf_utils
from tfx.dsl.components.base import base_component, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import trainer_pb2
from tfx.types import standard_artifacts, standard_component_specs

from tfx_convoy.components.module_wheels import package_only_imports
from tfx_convoy.components.shared import OPTIONS_KEY, options_in
from tfx_convoy.components.trainer.arguments import (
    OWN_PARAMETERS,
    CustomConfig,
    check_one_of,
    check_training,
    encoded_config,
)
from tfx_convoy.components.trainer.executor import Executor
from tfx_convoy.components.trainer.options import TrainerOptions, listing_keywords
from tfx_convoy.config.jobs import in_tuner_format
from tfx_convoy.config.options import (
    Packing,
)
from tfx_convoy.errors import InputError


class TrainerSpec(standard_component_specs.TrainerSpec):  # type: ignore[misc]
    PARAMETERS = standard_component_specs.TrainerSpec.PARAMETERS | OWN_PARAMETERS


class Trainer(stock.Trainer):  # type: ignore[misc]
    """Trains a module's `model_fn`, or runs its `run_fn`. See components/trainer/README.md.

    Mistakes raise `InputError` here, before any component has run.
    """

    SPEC_CLASS = TrainerSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    @listing_keywords()
    def __init__(
        self,
        statistics: types.BaseChannel | None = None,
        examples: types.BaseChannel | None = None,
        transformed_examples: types.BaseChannel | None = None,
        transform_graph: types.BaseChannel | None = None,
        schema: types.BaseChannel | None = None,
        base_model: types.BaseChannel | None = None,
        hyperparameters: types.BaseChannel | dict[str, Any] | None = None,
        module_file: str | os.PathLike[str] | RuntimeParameter | None = None,
        run_fn: str | RuntimeParameter | None = None,
        train_args: trainer_pb2.TrainArgs | RuntimeParameter | None = None,
        eval_args: trainer_pb2.EvalArgs | RuntimeParameter | None = None,
        custom_config: CustomConfig = None,
        custom_executor_spec: executor_spec.ExecutorSpec | None = None,
        *,
        steps: int | RuntimeParameter | None = None,
        workers: int | RuntimeParameter | None = None,
        **arguments: Any,
    ) -> None:
        check_one_of("Trainer", examples=examples, transformed_examples=transformed_examples)
        check_one_of("Trainer", module_file=module_file, run_fn=run_fn)
        if custom_executor_spec and not _is_generic(custom_executor_spec):
            raise InputError(
                "this Trainer has its own executor, so it cannot use custom_executor_spec; "
                "remove that, or keep the stock Trainer"
            )
        examples = examples or transformed_examples
        train_args = train_args or trainer_pb2.TrainArgs()
        if isinstance(module_file, os.PathLike):
            module_file = os.fspath(module_file)
        options = TrainerOptions.from_arguments(arguments)
        if isinstance(hyperparameters, dict):
            options.recipe["hyperparameters"] = in_tuner_format(hyperparameters)
            hyperparameters = None
        check_training(
            options, module_file, examples, transform_graph, train_args, steps, custom_config
        )

        spec = TrainerSpec(
            examples=examples,
            transform_graph=transform_graph,
            schema=schema,
            statistics=statistics,
            base_model=base_model,
            hyperparameters=hyperparameters,
            module_file=module_file,
            train_args=train_args,
            eval_args=eval_args or trainer_pb2.EvalArgs(),
            run_fn=run_fn,
            steps=steps,
            workers=workers,
            custom_config=encoded_config(custom_config),
            model=types.Channel(type=standard_artifacts.Model),
            model_run=types.Channel(type=standard_artifacts.ModelRun),
            **{OPTIONS_KEY: options.model_dump_json()},
        )
        # The stock constructor can only build the stock spec.
        base_component.BaseComponent.__init__(self, spec=spec)
        if udf_utils.should_package_user_modules():
            udf_utils.add_user_module_dependency(self, "module_file", "module_path")
            package_only_imports(self)

    def with_beam_pipeline_args(self, beam_pipeline_args: Iterable[str]) -> "Trainer":
        """Pack the data on Beam, as `Packing(beam_args=...)` does."""
        options = options_in(self.exec_properties, TrainerOptions)
        packing = Packing(**dict(options.packing) | {"beam_args": list(beam_pipeline_args)})
        changed = options.model_copy(update={"packing": packing})
        self.exec_properties[OPTIONS_KEY] = changed.model_dump_json()
        return self


def _is_generic(spec: executor_spec.ExecutorSpec) -> bool:
    """Older pipelines name the executor that has since become the default."""
    return getattr(spec, "executor_class", None) is GenericExecutor
