"""TFX's Evaluator, for a `baseline_model` that comes from Baseline, and with the model gate."""

import tensorflow_model_analysis as tfma
from tfx import types
from tfx.components.evaluator import component as stock
from tfx.dsl.components.base import executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.proto import evaluator_pb2
from tfx.types import component_spec, standard_component_specs

from tfx_convoy.components.evaluator.executor import Executor
from tfx_convoy.components.evaluator.gating import GateOptions
from tfx_convoy.components.shared import OPTIONS_KEY
from tfx_convoy.config.options import Problem
from tfx_convoy.errors import InputError
from tfx_convoy.gate.options import Gate, Target


class EvaluatorSpec(standard_component_specs.EvaluatorSpec):  # type: ignore[misc]
    PARAMETERS = standard_component_specs.EvaluatorSpec.PARAMETERS | {
        OPTIONS_KEY: component_spec.ExecutionParameter(type=str, optional=True)
    }


class Evaluator(stock.Evaluator):  # type: ignore[misc]
    """See components/evaluator/README.md."""

    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(
        self,
        examples: types.BaseChannel,
        model: types.BaseChannel | None = None,
        baseline_model: types.BaseChannel | None = None,
        feature_slicing_spec: evaluator_pb2.FeatureSlicingSpec | RuntimeParameter | None = None,
        fairness_indicator_thresholds: list[float] | RuntimeParameter | None = None,
        example_splits: list[str] | None = None,
        eval_config: tfma.EvalConfig | None = None,
        schema: types.BaseChannel | None = None,
        module_file: str | None = None,
        module_path: str | None = None,
        *,
        gate: Gate | None = None,
        task: Problem | None = None,
    ) -> None:
        super().__init__(
            examples,
            model,
            baseline_model,
            feature_slicing_spec,
            fairness_indicator_thresholds,
            example_splits,
            eval_config,
            schema,
            module_file,
            module_path,
        )
        if (gate is None) != (task is None):
            raise InputError("Evaluator's gate needs a task, and its task is for a gate; give both")
        if not (gate and task):
            return
        specs = [each for each in getattr(eval_config, "model_specs", ()) if not each.is_baseline]
        if len(specs) != 1 or not specs[0].label_key or model is None:
            raise InputError("a gate needs a model, and an eval_config with one label_key")
        weight_key = specs[0].example_weight_key or None
        target = Target(task=task, label_key=specs[0].label_key, sample_weight_key=weight_key)
        # The stock constructor can only build the stock spec.
        self.spec.PARAMETERS = EvaluatorSpec.PARAMETERS
        self.exec_properties[OPTIONS_KEY] = GateOptions(gate=gate, target=target).model_dump_json()
