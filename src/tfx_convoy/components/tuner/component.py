"""TFX's Tuner, with trials that are the Trainer's runs."""

import os
from typing import Any

from tfx import types
from tfx.components.tuner import component as stock
from tfx.components.util import udf_utils
from tfx.dsl.components.base import base_component, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import trainer_pb2, tuner_pb2
from tfx.types import component_spec, standard_artifacts, standard_component_specs

from tfx_convoy import storage
from tfx_convoy.components.module_wheels import package_only_imports
from tfx_convoy.components.shared import OPTIONS_KEY
from tfx_convoy.components.trainer.arguments import (
    OWN_PARAMETERS,
    CustomConfig,
    check_one_of,
    check_training,
    encoded_config,
)
from tfx_convoy.components.trainer.options import TrainerOptions, keywords, listing_keywords
from tfx_convoy.components.tuner.executor import TUNING_KEY, Executor, TunerOptions
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.run_fn import top_level_names
from tfx_convoy.config.tuning import Direction, Tuning
from tfx_convoy.errors import InputError, listed
from tfx_convoy.tuning.search import check_has_space


class TunerSpec(standard_component_specs.TunerSpec):  # type: ignore[misc]
    PARAMETERS = (
        standard_component_specs.TunerSpec.PARAMETERS
        | OWN_PARAMETERS
        | {TUNING_KEY: component_spec.ExecutionParameter(type=str)}
    )


class Tuner(stock.Tuner):  # type: ignore[misc]
    """Searches a module's `hyperparameters_fn`, or runs its `tuner_fn`.

    See components/tuner/README.md. Mistakes raise `InputError` here, before any component has run.
    """

    SPEC_CLASS = TunerSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    @listing_keywords()
    def __init__(
        self,
        examples: types.BaseChannel,
        schema: types.BaseChannel | None = None,
        transform_graph: types.BaseChannel | None = None,
        base_model: types.BaseChannel | None = None,
        module_file: str | os.PathLike[str] | RuntimeParameter | None = None,
        tuner_fn: str | None = None,
        train_args: trainer_pb2.TrainArgs | RuntimeParameter | None = None,
        eval_args: trainer_pb2.EvalArgs | RuntimeParameter | None = None,
        tune_args: tuner_pb2.TuneArgs | None = None,
        custom_config: CustomConfig = None,
        *,
        trials: int | None = None,
        objective: str | None = None,
        direction: Direction | None = None,
        parallel: int | None = None,
        rounds: int | None = None,
        steps: int | RuntimeParameter | None = None,
        workers: int | RuntimeParameter | None = None,
        **arguments: Any,
    ) -> None:
        check_one_of("Tuner", module_file=module_file, tuner_fn=tuner_fn)
        if isinstance(module_file, os.PathLike):
            module_file = os.fspath(module_file)
        module = None
        if isinstance(module_file, str) and storage.is_local(module_file):
            module = read_module_file(module_file)
        train_args = train_args or trainer_pb2.TrainArgs()
        options = TrainerOptions.from_arguments(arguments)
        if parallel and tune_args:
            raise InputError("the Tuner is given parallel and tune_args; leave one out")
        at_once = tune_args.num_parallel_trials if tune_args else parallel
        given = {"trials": trials, "objective": objective, "direction": direction, "rounds": rounds}
        given = {name: value for name, value in given.items() if value is not None}
        given |= (
            {} if at_once in (None, 1) or (tune_args and not at_once) else {"parallel": at_once}
        )

        may_be_stock = not module or bool({"tuner_fn", "*"} & top_level_names(module))
        tuning = None
        if tuner_fn or (may_be_stock and trials is None):
            _refuse_for_tuner_fn(given | arguments | {"steps": steps, "workers": workers})
        else:
            if module:
                check_has_space(module)
            tuning = Tuning(**given)
            check_training(
                options, module_file, examples, transform_graph, train_args, steps, custom_config
            )

        spec = TunerSpec(
            examples=examples,
            schema=schema,
            transform_graph=transform_graph,
            base_model=base_model,
            module_file=module_file,
            tuner_fn=tuner_fn,
            train_args=train_args,
            eval_args=eval_args or trainer_pb2.EvalArgs(),
            steps=steps,
            workers=workers,
            custom_config=encoded_config(custom_config),
            best_hyperparameters=types.Channel(type=standard_artifacts.HyperParameters),
            tuner_results=types.Channel(type=standard_artifacts.TunerResults),
            **{
                OPTIONS_KEY: options.model_dump_json(),
                TUNING_KEY: TunerOptions(tuning=tuning).model_dump_json(),
            },
        )
        # The stock constructor can only build the stock spec.
        base_component.BaseComponent.__init__(self, spec=spec)
        if udf_utils.should_package_user_modules():
            udf_utils.add_user_module_dependency(self, "module_file", "module_path")
            package_only_imports(self)


def _refuse_for_tuner_fn(given: dict[str, object]) -> None:
    defaults = {name: each.default for name, each in keywords().items()}
    unused = [name for name, value in given.items() if value not in (None, defaults.get(name))]
    if unused := [name for name in unused if name != "run_storage"]:
        raise InputError(
            f"a tuner_fn makes its own search, which would ignore {listed(unused)}; leave that "
            "out, or give the module a hyperparameters_fn, and the Tuner trials and an objective"
        )
